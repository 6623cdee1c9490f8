//! Settings that must never be printed.

use std::fmt;

use serde::{Deserialize, Serialize, Serializer};

/// Text that prints and serializes as `***`, or as just the scheme and host if it is a URL.
#[derive(Clone, Deserialize)]
#[serde(transparent)]
pub struct Secret(String);

impl Secret {
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match url::Url::parse(&self.0).ok().filter(has_printable_host) {
            Some(url) => {
                let host = &url[url::Position::BeforeHost..url::Position::AfterPort];
                write!(f, "{}://{host}/***", url.scheme())
            }
            None => f.write_str("***"),
        }
    }
}

/// Whether the host and port are free of credentials. An `@` after the host indicates a password
/// with an unencoded `/`, `?` or `#`, whose start is parsed as the host. A host with `%`, `&` or `=`
/// can contain encoded credentials, or parameters that lack their `?`.
fn has_printable_host(url: &url::Url) -> bool {
    let is_host_character = |c: char| c.is_ascii_alphanumeric() || "-._[:]".contains(c);
    url.host_str().is_some_and(|host| host.chars().all(is_host_character))
        && !url[url::Position::BeforePath..].contains('@')
}

impl Serialize for Secret {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{self:?}"))
    }
}
