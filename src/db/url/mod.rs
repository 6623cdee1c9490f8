//! Connection URLs. A URL means what it means to libpq, or is refused with the parameter's name.
//!
//! sqlx's own parser ignores unknown parameters and follows the URL rules of browsers, so this
//! module has libpq's grammar. No error contains a value: any value can be part of a password
//! that was not percent-encoded.

mod keywords;
mod parameters;
mod passfile;
mod tls;

use std::net::{IpAddr, Ipv6Addr};

use anyhow::{Context, ensure};
use parameters::{Parameter, Parameters, parse_port};
use passfile::read_passfile;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use sqlx::postgres::PgConnectOptions;
use tls::apply_tls;

pub const URL_FORMAT: &str =
    "postgres://USER:PASSWORD@HOST:PORT/DATABASE, each part percent-encoded";
const DEFAULT_PORT: u16 = 5432;
const DEFAULT_SOCKET_DIRECTORY: &str =
    if cfg!(target_os = "linux") { "/var/run/postgresql" } else { "/tmp" };

/// Parses `url`, with defaults from the `PG*` environment variables and libpq's files in the home
/// directory. It does not log. sqlx reads the certificate files at the result's first connection.
pub fn parse_url(url: &str) -> anyhow::Result<PgConnectOptions> {
    let mut parameters = Parameters::parse(url.trim())?;
    parameters.add_environment()?;
    parameters.check_support()?;

    let mut options = create_options(parameters.get("options"))?;
    options = apply_address(options, &parameters)?;
    if let Some(user) = parameters.get("user") {
        options = options.username(&user.value);
    }
    let database = parameters.get_value("dbname").unwrap_or(options.get_username()).to_owned();
    options = options.database(&database);
    let password = match parameters.get_value("password") {
        Some(password) => password.to_owned(),
        None => read_passfile(&options, &parameters)?.unwrap_or_default(),
    };
    options = options.password(&password);
    let name = parameters.0.get("application_name").or(parameters.get("fallback_application_name"));
    if let Some(name) = name {
        options = options.application_name(&name.value);
    }
    apply_tls(options, &parameters)
}

fn create_options(server_options: Option<&Parameter>) -> anyhow::Result<PgConnectOptions> {
    let Some(Parameter { source: "options", value }) = server_options else {
        // sqlx reads PGOPTIONS itself.
        return Ok(PgConnectOptions::new_without_pgpass());
    };
    // Only sqlx's URL parser takes `options` verbatim. The empty password stops it from reading
    // `.pgpass`, whose malformed lines it logs.
    let encoded = utf8_percent_encode(value, NON_ALPHANUMERIC);
    Ok(format!("postgres://?password=&options={encoded}").parse()?)
}

fn apply_address(
    mut options: PgConnectOptions,
    parameters: &Parameters,
) -> anyhow::Result<PgConnectOptions> {
    let mut host = DEFAULT_SOCKET_DIRECTORY;
    if let Some(Parameter { source, value }) = parameters.get("host") {
        ensure!(!value.contains(','), "`{source}` must be one server, not a list");
        let is_name = value.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        ensure!(
            is_name || value.starts_with('/') || value.parse::<Ipv6Addr>().is_ok(),
            "`{source}` must be a host name, an IP address or a socket directory's absolute path"
        );
        host = value;
    }
    if let Some(Parameter { source, value }) = parameters.get("hostaddr") {
        let address: IpAddr =
            value.parse().with_context(|| format!("`{source}` must be one IP address"))?;
        options = options.hostaddr(address);
        // `hostaddr` selects TCP, but sqlx prefers a socket directory.
        if host.starts_with('/') {
            host = value;
        }
    }
    let port = parameters.get("port").map_or(Ok(DEFAULT_PORT), parse_port)?;
    Ok(options.host(host).port(port))
}
