//! libpq's keywords, and what the service does with each.

use Support::{Applied, Ignored, Only, Refused};

pub enum Support {
    Applied,
    /// Any value is harmless.
    Ignored,
    /// These values describe what the service does anyway. Others are refused.
    Only(&'static [&'static str]),
    /// With advice for the error message.
    Refused(&'static str),
}

const USE_PASSWORD: Support = Refused("use a password or a client certificate");
const USE_SHORT_LIFETIMES: Support = Refused("use short-lived server certificates");

/// Every keyword of libpq 18, and the environment variable that is its default.
pub const KEYWORDS: &[(&str, Option<&str>, Support)] = &[
    ("host", Some("PGHOST"), Applied),
    ("hostaddr", Some("PGHOSTADDR"), Applied),
    ("port", Some("PGPORT"), Applied),
    ("dbname", Some("PGDATABASE"), Applied),
    ("user", Some("PGUSER"), Applied),
    ("password", Some("PGPASSWORD"), Applied),
    ("passfile", Some("PGPASSFILE"), Applied),
    ("options", Some("PGOPTIONS"), Applied),
    ("application_name", Some("PGAPPNAME"), Applied),
    ("fallback_application_name", None, Applied),
    ("sslmode", Some("PGSSLMODE"), Applied),
    ("sslrootcert", Some("PGSSLROOTCERT"), Applied),
    ("sslcert", Some("PGSSLCERT"), Applied),
    ("sslkey", Some("PGSSLKEY"), Applied),
    // The service has its own connect timeout, and detects dead connections with pings.
    ("connect_timeout", Some("PGCONNECT_TIMEOUT"), Ignored),
    ("keepalives", None, Ignored),
    ("keepalives_idle", None, Ignored),
    ("keepalives_interval", None, Ignored),
    ("keepalives_count", None, Ignored),
    ("tcp_user_timeout", None, Ignored),
    // Postgres 14 and later never compress, and sqlx never uses GSSAPI.
    ("sslcompression", Some("PGSSLCOMPRESSION"), Ignored),
    ("krbsrvname", Some("PGKRBSRVNAME"), Ignored),
    ("gsslib", Some("PGGSSLIB"), Ignored),
    ("gssdelegation", Some("PGGSSDELEGATION"), Ignored),
    // The service refuses a standby when it connects.
    ("target_session_attrs", Some("PGTARGETSESSIONATTRS"), Only(&["any", "primary", "read-write"])),
    ("load_balance_hosts", Some("PGLOADBALANCEHOSTS"), Only(&["disable"])),
    ("client_encoding", Some("PGCLIENTENCODING"), Only(&["UTF8", "UTF-8", "auto"])),
    ("replication", None, Only(&["0", "false", "no", "off"])),
    ("min_protocol_version", Some("PGMINPROTOCOLVERSION"), Only(&["3.0"])),
    ("max_protocol_version", Some("PGMAXPROTOCOLVERSION"), Only(&["3.0", "3.2", "latest"])),
    ("channel_binding", Some("PGCHANNELBINDING"), Only(&["disable", "prefer"])),
    ("gssencmode", Some("PGGSSENCMODE"), Only(&["disable", "prefer"])),
    ("requiressl", Some("PGREQUIRESSL"), Only(&["0"])),
    ("sslnegotiation", Some("PGSSLNEGOTIATION"), Only(&["postgres"])),
    ("sslcertmode", Some("PGSSLCERTMODE"), Only(&["allow"])),
    ("sslsni", Some("PGSSLSNI"), Only(&["1"])),
    (
        "ssl_min_protocol_version",
        Some("PGSSLMINPROTOCOLVERSION"),
        Only(&["TLSv1", "TLSv1.1", "TLSv1.2"]),
    ),
    ("ssl_max_protocol_version", Some("PGSSLMAXPROTOCOLVERSION"), Only(&["TLSv1.3"])),
    ("sslcrl", Some("PGSSLCRL"), USE_SHORT_LIFETIMES),
    ("sslcrldir", Some("PGSSLCRLDIR"), USE_SHORT_LIFETIMES),
    ("sslpassword", None, Refused("give sslkey an unencrypted key")),
    ("sslkeylogfile", None, Refused("TLS keys cannot be logged")),
    ("require_auth", Some("PGREQUIREAUTH"), Refused("use sslmode=verify-full")),
    ("requirepeer", Some("PGREQUIREPEER"), Refused("restrict access to the socket directory")),
    ("service", Some("PGSERVICE"), Refused("put the service file's parameters in the URL")),
    ("scram_client_key", None, USE_PASSWORD),
    ("scram_server_key", None, USE_PASSWORD),
    ("oauth_issuer", None, USE_PASSWORD),
    ("oauth_client_id", None, USE_PASSWORD),
    ("oauth_client_secret", None, USE_PASSWORD),
    ("oauth_scope", None, USE_PASSWORD),
];

pub fn find_keyword(name: &str) -> Option<&'static str> {
    KEYWORDS.iter().map(|&(keyword, ..)| keyword).find(|&keyword| keyword == name)
}
