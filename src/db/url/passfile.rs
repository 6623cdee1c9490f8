//! The password file, `~/.pgpass` by default.

use std::os::unix::fs::PermissionsExt;
use std::{fs, mem};

use anyhow::ensure;
use sqlx::postgres::PgConnectOptions;

use super::DEFAULT_SOCKET_DIRECTORY;
use super::parameters::{Parameter, Parameters};

/// Returns the password of the first `HOST:PORT:DATABASE:USER:PASSWORD` line that matches.
pub fn read_passfile(
    options: &PgConnectOptions,
    parameters: &Parameters,
) -> anyhow::Result<Option<String>> {
    let Some(path) = parameters.find_file("passfile", ".pgpass")? else { return Ok(None) };
    let is_private = fs::metadata(&path).is_ok_and(|file| file.permissions().mode() & 0o077 == 0);
    if let Some(Parameter { source, .. }) = parameters.get("passfile") {
        ensure!(is_private, "`{source}` must be a file with mode 0600 or stricter");
    }
    // libpq also skips a default file that is not private or not readable.
    let (true, Ok(content)) = (is_private, fs::read(path)) else { return Ok(None) };

    let host = match options.get_host() {
        DEFAULT_SOCKET_DIRECTORY => "localhost",
        host => host,
    };
    let port = options.get_port().to_string();
    let key = [host, &port, options.get_database().unwrap_or_default(), options.get_username()];
    Ok(String::from_utf8_lossy(&content).lines().map(split_passfile_line).find_map(|fields| {
        let is_match = fields.iter().zip(key).all(|(field, value)| field == "*" || field == value);
        fields.into_iter().nth(key.len()).filter(|_| is_match)
    }))
}

fn split_passfile_line(line: &str) -> Vec<String> {
    let mut fields = Vec::new();
    let mut field = String::new();
    let mut characters = line.chars();
    while let Some(character) = characters.next() {
        match character {
            ':' => fields.push(mem::take(&mut field)),
            '\\' => field.push(characters.next().unwrap_or('\\')),
            _ => field.push(character),
        }
    }
    fields.push(field);
    fields
}
