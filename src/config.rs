//! Settings: defaults, then an optional TOML file, then the environment.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use config::{Config, ConfigError, Environment, File, FileFormat};
use serde::{Deserialize, Serialize};

use crate::shutdown::Phase;
use crate::{broker, db, http, shutdown};

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub http: http::Settings,
    pub admin: http::admin::Settings,
    pub auth: http::auth::Settings,
    pub database: db::Settings,
    pub broker: broker::Settings,
    pub shutdown: shutdown::Settings,
}

pub type Variables = BTreeMap<String, String>;

impl Settings {
    /// Reads the settings without validating them, since most commands need only some.
    pub fn load(file: Option<&Path>, variables: &Variables) -> anyhow::Result<Self> {
        let mut sources = Config::builder();
        if let Some(path) = file {
            sources = sources.add_source(File::from_str(&read_text(path)?, FileFormat::Toml));
        }
        let environment = Environment::default().separator("__").source(Some(ours(variables)?));
        let merged = sources.add_source(environment).build().map_err(|error| {
            // Between its first and last lines it quotes the file, which may hold a secret.
            let error = error.to_string();
            let lines: Vec<_> = error.lines().filter(|line| !line.contains(" |")).collect();
            anyhow!("the settings file: {}", lines.join(": "))
        })?;
        let mut settings: Self = serde_path_to_error::deserialize(merged).map_err(|error| {
            let path = error.path().to_string();
            let problem = match error.into_inner() {
                ConfigError::At { error, .. } => *error,
                error => error,
            };
            let is_duration = problem.to_string().contains("a duration");
            let hint = if is_duration { " such as `500ms` or `5s`" } else { "" };
            anyhow!("{} (`{path}` in a file): {problem}{hint}", variable(&path))
        })?;
        if let Some(url) = &mut settings.database.url {
            let names = ["DATABASE_URL_FILE", "APP_DATABASE__URL_FILE"];
            let paths = names.into_iter().filter_map(|name| Some(variables.get(name)?.trim()));
            url.file = paths.filter(|path| !path.is_empty()).map(Into::into).next();
        }
        Ok(settings)
    }

    /// Everything that serving needs. Reports each part's first fault, so one run shows them all.
    pub fn validate(&self) -> anyhow::Result<()> {
        let parts = [
            self.database.validate(),
            self.auth.validate(),
            self.broker.validate(),
            self.http.validate(),
            self.shutdown.budgets().map(drop),
        ];
        let faults: Vec<_> =
            parts.into_iter().filter_map(|part| Some(format!("{:#}", part.err()?))).collect();
        ensure!(faults.is_empty(), "{}", faults.join("\n"));
        let clash = self.http.addr == self.admin.addr && self.http.addr.port() != 0;
        ensure!(!clash, "APP_HTTP__ADDR and APP_ADMIN__ADDR must differ");
        Ok(())
    }

    /// What is allowed, and probably not meant.
    pub fn warnings(&self, variables: &Variables) -> Vec<String> {
        let mut warnings = near_misses(variables);
        let http::Settings { request_timeout, body_timeout, .. } = self.http;
        // After a slow body, a handler still gets half of `request_timeout`.
        let timeout = request_timeout.max(body_timeout.saturating_add(request_timeout / 2));
        if let Ok(drain) = self.shutdown.budgets().map(|budgets| budgets.of(Phase::Drain))
            && drain < timeout
        {
            warnings.push(format!(
                "APP_HTTP__REQUEST_TIMEOUT and APP_HTTP__BODY_TIMEOUT allow {timeout:?}, which is \
                 longer than the drain budget ({drain:?}), so a deploy can cancel a slow request"
            ));
        }
        warnings
    }

    /// Each setting's variable and value, with secrets hidden.
    pub fn variables(&self) -> Vec<(String, serde_json::Value)> {
        let sections: BTreeMap<String, BTreeMap<String, serde_json::Value>> =
            serde_json::to_value(self)
                .and_then(serde_json::from_value)
                .expect("sections of values");
        let named = sections.into_iter().flat_map(|(section, values)| {
            values
                .into_iter()
                .map(move |(key, value)| (variable(&format!("{section}.{key}")), value))
        });
        named.collect()
    }
}

fn variable(path: &str) -> String {
    match path {
        "database.url" => "DATABASE_URL".to_owned(),
        _ => format!("APP_{}", path.replace('.', "__").to_uppercase()),
    }
}

/// Our variables as `SECTION__KEY`, with `_FILE` ones read. An empty one counts as unset.
fn ours(variables: &Variables) -> anyhow::Result<config::Map<String, String>> {
    let mut found = config::Map::new();
    for (name, value) in variables {
        let full = match name.as_str() {
            "DATABASE_URL" | "DATABASE_URL_FILE" => format!("APP_{}", name.replacen('_', "__", 1)),
            _ => name.clone(),
        };
        // Kubernetes injects others, such as APP_SERVICE_HOST for a Service named `app`.
        let Some(key) = full.strip_prefix("APP_").filter(|key| key.contains("__")) else {
            continue;
        };
        let (key, value) = match (key.strip_suffix("_FILE"), value.trim()) {
            (_, "") => continue,
            (Some(key), path) => (key, read_text(Path::new(path)).context(name.clone())?),
            (None, value) => (key, value.to_owned()),
        };
        let earlier = found.insert(key.to_owned(), value.trim().to_owned());
        ensure!(earlier.is_none(), "{name} sets what another variable does: keep one");
    }
    Ok(found)
}

fn read_text(path: &Path) -> anyhow::Result<String> {
    let text = fs::read_to_string(path).with_context(|| format!("reading {}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// Variables that differ from one of ours only in case or underscores.
pub fn near_misses(variables: &Variables) -> Vec<String> {
    let letters = |name: &str| {
        let name = name.to_uppercase().replace('_', "");
        name.trim_start_matches("APP").trim_end_matches("FILE").to_owned()
    };
    let known = Settings::default().variables();
    let is_read = |name: &str| name.starts_with("APP_") && name.contains("__");
    let suspects =
        variables.keys().filter(|name| name.to_uppercase().starts_with("APP") && !is_read(name));
    let warning = |name: &String| {
        let (meant, _) = known.iter().find(|(known, _)| letters(known) == letters(name))?;
        Some(format!("{name} is ignored; did you mean {meant}?"))
    };
    suspects.filter_map(warning).collect()
}
