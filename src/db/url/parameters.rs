//! The parameters of a URL in libpq's grammar, and their defaults from the environment.

use std::collections::HashMap;
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, bail, ensure};
use percent_encoding::percent_decode_str;

use super::URL_FORMAT;
use super::keywords::Support::{Applied, Ignored, Only, Refused};
use super::keywords::{KEYWORDS, find_keyword};

pub struct Parameter {
    /// The keyword or environment variable that the value came from.
    pub source: &'static str,
    pub value: String,
}

/// By keyword. The last of repeated keywords applies, and an empty value hides the environment's.
#[derive(Default)]
pub struct Parameters(pub HashMap<&'static str, Parameter>);

impl Parameters {
    pub fn parse(url: &str) -> anyhow::Result<Self> {
        let rest = (url.strip_prefix("postgres://").or(url.strip_prefix("postgresql://")))
            .with_context(|| format!("expected {URL_FORMAT}"))?;
        // Credentials end at the first `@`, unless a `/` precedes it. They can contain `?` and `#`.
        let (credentials, rest) = (rest.split_once('@'))
            .filter(|(credentials, _)| !credentials.contains('/'))
            .unwrap_or(("", rest));
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (address, database) = rest.split_once('/').unwrap_or((rest, ""));
        let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));

        // libpq accepts these three mistakes. They turn part of a password into a host, database
        // or user name, which connection errors print.
        ensure!(
            !rest.contains('@'),
            "`host` or `dbname` contains `@`: in a password, write `@` as %40 and `/` as %2F"
        );
        ensure!(!database.contains('='), "`dbname` contains `=`: start the parameters with `?`");
        let is_query =
            |text: &str| text.split_once('=').is_some_and(|(name, _)| find_keyword(name).is_some());
        ensure!(
            !credentials.split(['?', '&']).skip(1).any(is_query),
            "`user` or `password` contains parameters: in a parameter's value, write `@` as %40"
        );

        ensure!(!address.contains(','), "`host` must be one server, not a list");
        let (host, port) = match address.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            Some((host, "")) if !host.is_empty() => (host, ""),
            Some((host, port)) if !host.is_empty() && port.starts_with(':') => (host, &port[1..]),
            _ => address.split_once(':').unwrap_or((address, "")),
        };
        let mut parameters = Self::default();
        for (keyword, encoded) in [
            ("user", user),
            ("password", password),
            ("host", host),
            ("port", port),
            ("dbname", database),
        ] {
            if !encoded.is_empty() {
                parameters.insert_encoded(keyword, encoded)?;
            }
        }
        ensure!(
            !parameters.get_value("user").is_some_and(|user| user.contains(':')),
            "`user` contains %3A: do not encode the `:` before the password, or use `?user=`"
        );
        // Before the query: without `@HOST`, a password is parsed as the port and the query.
        parameters.get("port").map(parse_port).transpose()?;
        parameters.add_query(query)?;
        Ok(parameters)
    }

    fn add_query(&mut self, query: &str) -> anyhow::Result<()> {
        let pairs: Vec<_> = query.split_terminator('&').collect();
        let mut follows_password = false;
        for (index, pair) in pairs.iter().enumerate() {
            let position = index + 1;
            let (name, encoded) = pair.split_once('=').unwrap_or((pair, ""));
            let name = decode(name).unwrap_or_default();
            if name == "ssl" {
                ensure!(encoded == "true", "`ssl` must be `true`: use `sslmode` for other modes");
                ensure!(
                    !self.get_value("sslmode").is_some_and(|mode| mode.starts_with("verify")),
                    "`ssl` would override `sslmode` with `require`: remove `ssl`"
                );
                self.insert_encoded("sslmode", "require")?;
            } else if let Some(keyword) = find_keyword(&name) {
                ensure!(
                    pair.matches('=').count() == 1,
                    "`{keyword}` must be followed by one `=`: in its value, write `=` as %3D"
                );
                self.insert_encoded(keyword, encoded)?;
                follows_password |= keyword.ends_with("password") || keyword.ends_with("secret");
            } else {
                let is_name = |c: char| c.is_ascii_alphanumeric() || "_-.[]".contains(c);
                let precedes_host = pairs[index..].iter().any(|pair| pair.contains('@'));
                let is_pair = pair.contains('=') && name.chars().all(is_name);
                ensure!(
                    is_pair && !follows_password && !precedes_host,
                    "parameter {position} is unknown (not shown: it can be part of a password)"
                );
                bail!("`{name}` is not a libpq parameter");
            }
        }
        Ok(())
    }

    fn insert_encoded(&mut self, keyword: &'static str, encoded: &str) -> anyhow::Result<()> {
        let value = decode(encoded).with_context(|| {
            format!("`{keyword}` must be percent-encoded UTF-8: write `%` as %25, a space as %20")
        })?;
        self.0.insert(keyword, Parameter { source: keyword, value });
        Ok(())
    }

    pub fn add_environment(&mut self) -> anyhow::Result<()> {
        for &(keyword, variable, _) in KEYWORDS {
            let Some(source) = variable else { continue };
            let Some(value) = env::var_os(source) else { continue };
            let value =
                value.into_string().ok().with_context(|| format!("`{source}` must be UTF-8"))?;
            self.0.entry(keyword).or_insert(Parameter { source, value });
            // sqlx reads these variables itself, and has no way to unset them.
            match keyword {
                "hostaddr" | "user" | "sslcert" | "sslkey" => ensure!(
                    self.get(keyword).is_some(),
                    "`{keyword}` cannot be empty while `{source}` is set: unset `{source}`"
                ),
                "options" => ensure!(
                    self.0[keyword].source == source,
                    "`{keyword}` cannot override `{source}`: set only one of them"
                ),
                _ => {}
            }
        }
        Ok(())
    }

    pub fn check_support(&self) -> anyhow::Result<()> {
        for (keyword, _, support) in KEYWORDS {
            let Some(Parameter { source, value }) = self.get(keyword) else { continue };
            match support {
                Applied | Ignored => {}
                Only(values) if values.iter().any(|v| v.eq_ignore_ascii_case(value)) => {}
                // Providers put `channel_binding=require` in their URLs.
                Only(_) if *keyword == "channel_binding" => bail!(
                    "`{source}` must be disable or prefer, because sqlx has no channel binding: \
                     remove it, and authenticate the server with sslmode=verify-full"
                ),
                Only(values) => bail!("`{source}` must be unset or one of: {}", values.join(", ")),
                Refused(advice) => bail!("`{source}` is not supported: remove it; {advice}"),
            }
        }
        Ok(())
    }

    /// Returns `None` for an empty value too, which selects the built-in default.
    pub fn get(&self, keyword: &str) -> Option<&Parameter> {
        self.0.get(keyword).filter(|parameter| !parameter.value.is_empty())
    }

    pub fn get_value(&self, keyword: &str) -> Option<&str> {
        self.get(keyword).map(|parameter| parameter.value.as_str())
    }

    /// Returns the file that `keyword` names, which must be readable, or else `default_path` if
    /// that exists.
    pub fn find_file(&self, keyword: &str, default_path: &str) -> anyhow::Result<Option<PathBuf>> {
        let Some(Parameter { source, value }) = self.get(keyword) else {
            let path = env::home_dir().map(|home| home.join(default_path));
            return Ok(path.filter(|path| path.exists()));
        };
        fs::read(value).with_context(|| format!("`{source}` must be a readable file"))?;
        Ok(Some(value.into()))
    }
}

/// Returns `None` for a malformed escape, unencoded whitespace, a NUL, or invalid UTF-8.
fn decode(encoded: &str) -> Option<String> {
    let starts_with_hex =
        |text: &str| text.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
    let decoded = percent_decode_str(encoded).decode_utf8().ok()?;
    let is_valid = encoded.split('%').skip(1).all(starts_with_hex)
        && !encoded.contains(|c: char| c.is_ascii_whitespace())
        && !decoded.contains('\0');
    is_valid.then(|| decoded.into_owned())
}

pub fn parse_port(Parameter { source, value }: &Parameter) -> anyhow::Result<u16> {
    let port = value.parse().map(NonZeroU16::get).ok();
    port.with_context(|| format!("`{source}` must be one number between 1 and 65535"))
}
