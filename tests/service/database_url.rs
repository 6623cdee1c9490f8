//! Connection URLs mean what they mean to libpq, or are refused with the parameter's name.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rcgen::{CertificateParams, DistinguishedName, DnType, DnValue, Issuer, KeyPair};
use service::db::url::parse_url;
use service::secret::Secret;
use sqlx::ConnectOptions;
use tempfile::TempDir;
use xtask::local::Postgres;
use xtask::programs::POSTGRES;

use crate::harness::*;

const CONNECTED: &str = "ok      database";

/// A server with the database `shop`, where the role `app` must authenticate.
struct TestServer {
    postgres: Postgres,
    home_directory: TempDir,
}

impl TestServer {
    /// `rule` is the line of `pg_hba.conf` for `app`.
    async fn start(settings: &[&str], rule: &str, password: &str) -> Result<Self> {
        let mut postgres = Postgres::temporary(settings).await?;
        let mut connection = postgres.connect().await?;
        for sql in [&format!("CREATE USER app PASSWORD '{password}'"), "CREATE DATABASE shop"] {
            sqlx::raw_sql(sqlx::AssertSqlSafe(sql)).execute(&mut connection).await?;
        }
        drop(connection);
        let rules = format!("host all postgres all trust\n{rule}\n");
        fs::write(postgres.folder.join("data/pg_hba.conf"), rules)?;
        postgres.restart_with_environment(Vec::new()).await?;
        Ok(Self { postgres, home_directory: tempfile::tempdir()? })
    }

    async fn start_without_tls(password: &str) -> Result<Self> {
        Self::start(&[], "host all app all scram-sha-256", password).await
    }

    /// Restarts the server with TLS, and with `client_ca` as the issuer of client certificates.
    async fn enable_tls(&mut self, certificate: &[u8], key: &[u8], client_ca: &[u8]) -> Result<()> {
        let data = self.postgres.folder.join("data");
        // The key must be private to the server's user, as this file is.
        fs::rename(data.join("pg_ident.conf"), data.join("server.key"))?;
        fs::write(data.join("server.key"), key)?;
        fs::write(data.join("server.crt"), certificate)?;
        fs::write(data.join("client-ca.crt"), client_ca)?;
        fs::write(data.join("postgresql.auto.conf"), "ssl = on\nssl_ca_file = 'client-ca.crt'")?;
        self.postgres.restart_with_environment(Vec::new()).await
    }

    fn get_url(&self, query: &str) -> String {
        format!("postgres://app:secret@127.0.0.1:{}/shop?{query}", self.postgres.port)
    }

    /// Runs `check` with the `NAME=VALUE` pairs in `variables`, and expects `expected` in its output.
    async fn assert_check(&self, url: &str, variables: &[&str], expected: &str) -> Result<()> {
        let mut launch = Launch::new(BINARY, url, "http://127.0.0.1:1")
            .with("HOME", self.home_directory.path().display());
        for (name, value) in variables.iter().filter_map(|variable| variable.split_once('=')) {
            launch = launch.with(name, value);
        }
        let result = run(&launch, "check").await?;
        let output = result.stdout + &result.stderr;
        assert!(output.contains(expected), "{url} {variables:?}: expected {expected:?}: {output}");
        assert!(!output.contains("secret@"), "{output}");
        Ok(())
    }
}

/// Starts a server that requires TLS and a password, and returns its self-signed certificate.
async fn start_tls_server() -> Result<(TestServer, Certificate)> {
    let mut server = TestServer::start(&[], "hostssl all app all scram-sha-256", "secret").await?;
    let certificate = Certificate::new()?;
    let pem = fs::read(certificate.path("cert"))?;
    server.enable_tls(&pem, &fs::read(certificate.path("key"))?, &pem).await?;
    Ok((server, certificate))
}

fn write_file(path: &Path, content: impl AsRef<[u8]>, mode: u32) -> Result<String> {
    fs::create_dir_all(path.parent().unwrap())?;
    fs::write(path, content)?;
    fs::set_permissions(path, Permissions::from_mode(mode))?;
    Ok(path.display().to_string())
}

#[track_caller]
fn get_parse_error(url: &str) -> String {
    format!("{:#}", parse_url(url).expect_err(url))
}

/// Returns what errors and logs can show of `url`.
fn get_printable_text(url: &str) -> String {
    let secret: Secret = serde_json::from_value(json!(url)).unwrap();
    match parse_url(url) {
        Ok(options) => {
            let address = (options.get_host(), options.get_port());
            let names = (options.get_username(), options.get_database());
            format!("{secret:?} {address:?} {names:?}")
        }
        Err(error) => format!("{secret:?} {error:#}"),
    }
}

#[tokio::test]
async fn unix_socket_directory_connects_without_tls() -> Result<()> {
    let parent = tempfile::tempdir()?;
    let directory = parent.path().join("project:region:db").display().to_string();
    fs::create_dir(&directory)?;
    let setting = format!("unix_socket_directories={directory}");
    let server = TestServer::start(&[&setting], "local all app scram-sha-256", "secret").await?;
    let port = format!("PGPORT={}", server.postgres.port);
    let encoded = utf8_percent_encode(&directory, NON_ALPHANUMERIC);
    for url in [
        format!("postgres://app:secret@/shop?host={directory}"),
        format!("postgres://app:secret@/shop?host={directory}&sslmode=require"),
        format!("postgres://app:secret@{encoded}/shop"),
    ] {
        server.assert_check(&url, &[&port], CONNECTED).await?;
    }
    Ok(())
}

#[tokio::test]
async fn urls_open_the_same_session_as_psql() -> Result<()> {
    const SESSION: &str = "SELECT concat_ws('|', current_user, current_database(),
        current_setting('application_name'), current_setting('search_path'))";
    let server = TestServer::start_without_tls("a+b#c?d:é").await?;
    for url in [
        "postgres://app:a+b#c?d:é@127.0.0.1:PORT/shop?application_name=a+b#c",
        "postgresql://%61pp:a%2Bb%23c%3Fd%3A%C3%A9@127.0.0.1:PORT/sh%6Fp?%61pplication_name=a%20b&",
        "postgres:///?host=127.0.0.1&port=PORT&user=app&password=a+b#c?d:é&dbname=shop\
         &application_name=a@b/c",
        "postgres://other:other@127.0.0.1:1/other?port=PORT&user=postgres&dbname=&application_name=",
        "postgres://postgres@[::1]:PORT?hostaddr=127.0.0.1&application_name=a&application_name=b",
        "postgres://postgres@:PORT/shop?hostaddr=127.0.0.1&application_name=a\
         &options=-cwork_mem%3Dinvalid&options=-c%20search_path%3Da,%5C%20b",
        "postgres://postgres@127.0.0.1:PORT/?ssl=true&sslmode=allow&application_name=a\
         &connect_timeout=10&keepalives=1&keepalives_idle=30&target_session_attrs=read-write\
         &channel_binding=prefer&gssencmode=disable&client_encoding=utf8&sslcrl=",
    ] {
        let url = url.replace("PORT", &server.postgres.port.to_string());
        let mut psql = tokio::process::Command::new(POSTGRES.path()?.with_file_name("psql"));
        let expected = psql.args(["-XAtw", "-c", SESSION, &url]).output().await?;
        assert!(expected.status.success(), "{url}: {expected:?}");
        let mut connection = parse_url(&url)?.connect().await?;
        let actual: String = sqlx::query_scalar(SESSION).fetch_one(&mut connection).await?;
        assert_eq!(actual, String::from_utf8(expected.stdout)?.trim_end(), "{url}");
    }
    Ok(())
}

#[tokio::test]
async fn tls_request_never_falls_back_to_plaintext() -> Result<()> {
    let server = TestServer::start_without_tls("secret").await?;
    for (query, variable, expected) in [
        ("", "", CONNECTED),
        ("sslmod=verify-full", "", "DATABASE_URL: `sslmod` is not a libpq parameter"),
        ("ssl=true", "", "server does not support TLS"),
        ("sslmode=disable&ssl=true", "", "server does not support TLS"),
        ("sslrootcert=system", "", "server does not support TLS"),
        ("", "PGSSLMODE=require", "server does not support TLS"),
        ("", "PGSSLMODE=verify_full", "`PGSSLMODE` must be"),
        ("", "PGREQUIRESSL=1", "`PGREQUIRESSL` must be"),
        ("", "PGCHANNELBINDING=require", "`PGCHANNELBINDING` must be"),
        ("sslmode=disable", "PGSSLMODE=require", CONNECTED),
    ] {
        server.assert_check(&server.get_url(query), &[variable], expected).await?;
    }
    Ok(())
}

#[tokio::test]
async fn environment_and_passfile_supply_missing_parameters() -> Result<()> {
    let server = TestServer::start_without_tls(r"a:b\c").await?;
    let port = server.postgres.port;
    let port_variable = format!("PGPORT={port}");
    let variables =
        ["PGHOST=127.0.0.1", &port_variable, "PGUSER=app", "PGDATABASE=shop", r"PGPASSWORD=a:b\c"];
    server.assert_check("postgres://", &variables, CONNECTED).await?;

    let url = format!("postgres://app@127.0.0.1:{port}/shop");
    let lines = format!("malformed\n*:*:other:*:wrong\n127.0.0.1:{port}:*:app:a\\:b\\\\c\n");
    let home = server.home_directory.path();
    let private = write_file(&home.join("private"), &lines, 0o600)?;
    let public = write_file(&home.join(".pgpass"), &lines, 0o644)?;
    for (query, variable, expected) in [
        ("", "", "password authentication failed"),
        (&format!("passfile={private}"), "", CONNECTED),
        ("", &format!("PGPASSFILE={private}"), CONNECTED),
        ("", &format!("PGPASSFILE={public}"), "`PGPASSFILE` must be a file with mode 0600"),
        ("", "PGHOSTADDR=invalid", "`PGHOSTADDR` must be one IP address"),
        ("", "PGSERVICE=shop", "`PGSERVICE` is not supported"),
        ("hostaddr=", "PGHOSTADDR=127.0.0.1", "unset `PGHOSTADDR`"),
        ("options=-e", "PGOPTIONS=-e", "`options` cannot override `PGOPTIONS`"),
    ] {
        server.assert_check(&format!("{url}?{query}"), &[variable], expected).await?;
    }
    write_file(&home.join(".pgpass"), &lines, 0o600)?;
    server.assert_check(&url, &[], CONNECTED).await
}

#[tokio::test]
async fn sslrootcert_is_verified_in_every_mode_that_requires_tls() -> Result<()> {
    let (server, certificate) = start_tls_server().await?;
    let other_certificate = Certificate::new()?;
    let (trusted, other) = (certificate.path("cert"), other_certificate.path("cert"));
    // The system's trust store has the server's certificate, and must not be consulted.
    let system_store = format!("SSL_CERT_FILE={trusted}");
    for mode in ["require", "verify-ca", "verify-full"] {
        for (path, expected) in [(&trusted, CONNECTED), (&other, "invalid peer certificate")] {
            let url = server.get_url(&format!("sslmode={mode}&sslrootcert={path}"));
            server.assert_check(&url, &[&system_store], expected).await?;
            let url = server.get_url(&format!("sslmode={mode}"));
            server.assert_check(&url, &[&format!("PGSSLROOTCERT={path}")], expected).await?;
        }
    }

    let wrong_name = format!("host=db.example&hostaddr=127.0.0.1&sslrootcert={trusted}");
    for (query, variable, expected) in [
        ("sslmode=allow", "", CONNECTED),
        ("sslmode=require", "", CONNECTED),
        (&format!("sslmode=verify-ca&{wrong_name}"), "", CONNECTED),
        (&format!("sslmode=verify-full&{wrong_name}"), "", "not valid for name"),
        ("sslrootcert=system", &system_store, CONNECTED),
        ("sslrootcert=system", &format!("SSL_CERT_FILE={other}"), "invalid peer certificate"),
    ] {
        server.assert_check(&server.get_url(query), &[variable], expected).await?;
    }

    let defaults = server.home_directory.path().join(".postgresql");
    let url = server.get_url("sslmode=require");
    write_file(&defaults.join("root.crt"), fs::read(other)?, 0o644)?;
    server.assert_check(&url, &[], "invalid peer certificate").await?;
    write_file(&defaults.join("root.crl"), "", 0o644)?;
    server.assert_check(&url, &[], "`sslcrl` is not supported").await
}

/// No public CA signs a test certificate, so this one only names a public CA as its issuer. The
/// error is `BadSignature` if that CA is in the trust store, and `UnknownIssuer` if it is not.
#[tokio::test]
async fn public_cas_are_trusted_only_without_sslrootcert() -> Result<()> {
    let mut issuer = CertificateParams::default();
    issuer.distinguished_name = DistinguishedName::new();
    for (field, text) in [
        (DnType::CountryName, "US"),
        (DnType::OrganizationName, "Internet Security Research Group"),
        (DnType::CommonName, "ISRG Root X2"),
    ] {
        issuer.distinguished_name.push(field, DnValue::PrintableString(text.try_into()?));
    }
    let issuer = Issuer::new(issuer, KeyPair::generate_for(&rcgen::PKCS_ECDSA_P384_SHA384)?);
    let key = KeyPair::generate()?;
    let pem = CertificateParams::new(["127.0.0.1".to_owned()])?.signed_by(&key, &issuer)?.pem();
    let mut server = TestServer::start_without_tls("secret").await?;
    server.enable_tls(pem.as_bytes(), key.serialize_pem().as_bytes(), pem.as_bytes()).await?;

    server.assert_check(&server.get_url("sslmode=verify-full"), &[], "BadSignature").await?;
    let private_ca = Certificate::new()?;
    for mode in ["require", "verify-ca", "verify-full"] {
        let query = format!("sslmode={mode}&sslrootcert={}", private_ca.path("cert"));
        server.assert_check(&server.get_url(&query), &[], "UnknownIssuer").await?;
    }
    Ok(())
}

#[tokio::test]
async fn client_certificate_is_sent() -> Result<()> {
    let rule = "hostssl all app all trust clientcert=verify-ca";
    let mut server = TestServer::start(&[], rule, "secret").await?;
    let certificate = Certificate::new()?;
    let (path, key_path) = (certificate.path("cert"), certificate.path("key"));
    let pem = fs::read(&path)?;
    server.enable_tls(&pem, &fs::read(&key_path)?, &pem).await?;
    server.assert_check(&server.get_url(""), &[], "requires a valid client certificate").await?;
    let url = server.get_url(&format!("sslcert={path}&sslkey={key_path}"));
    server.assert_check(&url, &[], CONNECTED).await
}

/// See `patches/webpki-roots/lib.rs`.
#[test]
fn only_sqlx_depends_on_the_empty_webpki_roots() -> Result<()> {
    let lock_file = fs::read_to_string("Cargo.lock")?;
    let dependents: Vec<_> = (lock_file.split("[[package]]"))
        .filter(|package| package.contains("\n \"webpki-roots"))
        .filter_map(|package| package.split('"').nth(1))
        .filter(|&name| name != env!("CARGO_PKG_NAME"))
        .collect();
    assert_eq!(dependents, ["sqlx-core"], "a crate that uses webpki-roots trusts no CA");
    Ok(())
}

#[test]
fn unsupported_parameters_are_refused_by_name() {
    for query in [
        "ssl-mode=require",
        "statement-cache-capacity=0",
        "options[search_path]=a",
        "options=-csearch_path=a",
        "ssl=false",
        "ssl=true",
        "sslmode",
        "sslmode=",
        "sslmode=REQUIRE",
        "sslrootcert=missing.pem",
        "sslcert=Cargo.toml",
        "sslkey=Cargo.toml",
        "sslcrl=Cargo.toml",
        "sslnegotiation=direct",
        "sslsni=0",
        "ssl_min_protocol_version=TLSv1.3",
        "channel_binding=require",
        "gssencmode=require",
        "require_auth=scram-sha-256",
        "target_session_attrs=standby",
        "client_encoding=LATIN1",
        "replication=database",
        "host=a,b",
        "host=@abstract",
        "port=0",
        "port=1,2",
        "dbname=%00",
        "dbname=%ff",
        "dbname=100%",
        "dbname=a b",
    ] {
        let name = query.split('=').next().unwrap();
        let url = format!("postgres://app@db.example/shop?sslmode=verify-full&{query}");
        assert_has(get_parse_error(&url), &format!("`{name}`"));
    }
    for (url, expected) in [
        ("postgres://a:1,b:2/shop", "`host` must be one server"),
        ("postgres://[::1]x/shop", "`port`"),
        ("postgres://db.example?sslmode=verify-ca", "requires `sslrootcert`"),
        ("postgres://db.example?sslrootcert=Cargo.toml", "`sslrootcert` requires sslmode"),
        (
            "postgres://db.example?sslrootcert=system&sslmode=require",
            "`sslmode` must be verify-full",
        ),
        ("host=db.example dbname=shop", "postgres://USER"),
    ] {
        assert_has(get_parse_error(url), expected);
    }
}

#[test]
fn misplaced_passwords_are_refused_and_never_printed() {
    for url in [
        "postgres://app:hunter2/shop",
        "postgres://app:x?hunter2=x",
        "postgres://app:12/hunter2@db.example/shop",
        "postgres://app:x@hunter2@db.example/shop",
        "postgres://app:x@hunter2/x@db.example/shop",
        "postgres://app:x@x?hunter2=x@db.example/shop",
        "postgres://app:hunter2%@db.example/shop",
        "postgres://app%3Ahunter2@db.example/shop",
        "postgres://app%3Ahunter2%40db.example/shop",
        "postgres://db.example&password=hunter2",
        "postgres://db.example/shop&password=hunter2",
        "postgres://db.example:5432?password=x@hunter2",
        "postgres://db.example/shop?password=x&hunter2=x",
        "postgres://db.example/shop?password=x&sslmode=hunter2",
        "postgres://db.example/shop?password:hunter2=",
    ] {
        assert!(parse_url(url).is_err(), "{url}");
        let text = get_printable_text(url);
        assert!(!text.contains("hunter2"), "{url}: {text}");
    }
}

#[test]
fn random_passwords_round_trip_if_encoded_and_are_never_printed() -> Result<()> {
    const TOKENS: &[&str] = &[
        "hunter2", "hunter2", "31337", "@", "/", "?", "#", ":", "&", "=", ",", "%", "%40", "+",
        " ", "[", "]", "\\", "é",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..5000 {
        let token_count = random.usize(1..8);
        let password: String = (0..token_count).map(|_| *random.choice(TOKENS).unwrap()).collect();
        let encoded = utf8_percent_encode(&password, NON_ALPHANUMERIC).to_string();
        for template in [
            "postgres://app:PASSWORD@db.example:6432/shop?sslmode=require",
            "postgres://app:PASSWORD@/shop?host=db.example",
            "postgres://db.example/shop?user=app&password=PASSWORD",
        ] {
            let options = parse_url(&template.replace("PASSWORD", &encoded))?;
            assert_eq!(options.to_url_lossy().password(), Some(encoded.as_str()));

            let url = template.replace("PASSWORD", &password);
            let text = get_printable_text(&url);
            assert!(!text.contains("hunter2") && !text.contains("31337"), "{url}: {text}");
        }
    }
    Ok(())
}
