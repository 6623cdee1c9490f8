//! The TLS parameters. TLS is never weaker than libpq would make it.

use std::sync::LazyLock;

use anyhow::{Context, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use sqlx::postgres::{PgConnectOptions, PgSslMode};

use super::parameters::{Parameter, Parameters};

fn parse_ssl_mode(parameters: &Parameters) -> anyhow::Result<PgSslMode> {
    let uses_system_roots = parameters.get_value("sslrootcert") == Some("system");
    // Unlike other parameters, an empty `sslmode` is an error.
    let Some(Parameter { source, value }) = parameters.0.get("sslmode") else {
        return Ok(if uses_system_roots { PgSslMode::VerifyFull } else { PgSslMode::Prefer });
    };
    ensure!(
        !uses_system_roots || value == "verify-full",
        "`{source}` must be verify-full with sslrootcert=system"
    );
    Ok(match value.as_str() {
        "disable" => PgSslMode::Disable,
        // sqlx's `Allow` never uses TLS, even if the server requires it.
        "allow" | "prefer" => PgSslMode::Prefer,
        "require" => PgSslMode::Require,
        "verify-ca" => PgSslMode::VerifyCa,
        "verify-full" => PgSslMode::VerifyFull,
        _ => bail!("`{source}` must be disable, allow, prefer, require, verify-ca or verify-full"),
    })
}

pub fn apply_tls(
    mut options: PgConnectOptions,
    parameters: &Parameters,
) -> anyhow::Result<PgConnectOptions> {
    let mode = parse_ssl_mode(parameters)?;
    // libpq never uses TLS on a Unix socket.
    if matches!(mode, PgSslMode::Disable) || options.get_host().starts_with('/') {
        return Ok(options.ssl_mode(PgSslMode::Disable));
    }
    options = options.ssl_mode(mode);

    if let Some(certificate) = parameters.find_file("sslcert", ".postgresql/postgresql.crt")? {
        let key = parameters.find_file("sslkey", ".postgresql/postgresql.key")?;
        let key = key.context("`sslcert` requires `sslkey`")?;
        options = options.ssl_client_cert(certificate).ssl_client_key(key);
    } else if let Some(Parameter { source, .. }) = parameters.get("sslkey") {
        bail!("`{source}` requires `sslcert`");
    }

    if let PgSslMode::Prefer = mode {
        if let Some(Parameter { source, .. }) = parameters.get("sslrootcert") {
            bail!("`{source}` requires sslmode=require, verify-ca or verify-full");
        }
        return Ok(options);
    }
    apply_trust_store(options, parameters)
}

fn apply_trust_store(
    options: PgConnectOptions,
    parameters: &Parameters,
) -> anyhow::Result<PgConnectOptions> {
    static PUBLIC_ROOTS: LazyLock<Vec<u8>> =
        LazyLock::new(|| encode_pem(webpki_root_certs::TLS_SERVER_ROOT_CERTS));
    static SYSTEM_ROOTS: LazyLock<Vec<u8>> =
        LazyLock::new(|| encode_pem(&rustls_native_certs::load_native_certs().certs));

    let mode = options.get_ssl_mode();
    let options = if parameters.get_value("sslrootcert") == Some("system") {
        ensure!(!SYSTEM_ROOTS.is_empty(), "`sslrootcert` is `system`, which has no certificates");
        options.ssl_root_cert_from_pem(SYSTEM_ROOTS.clone())
    } else if let Some(path) = parameters.find_file("sslrootcert", ".postgresql/root.crt")? {
        ensure!(
            parameters.find_file("sslcrl", ".postgresql/root.crl")?.is_none(),
            "`sslcrl` is not supported: remove its default file, ~/.postgresql/root.crl"
        );
        // With a CA, libpq's `require` verifies the certificate, and sqlx's does not.
        let mode = if let PgSslMode::Require = mode { PgSslMode::VerifyCa } else { mode };
        options.ssl_mode(mode).ssl_root_cert(path)
    } else {
        return match mode {
            PgSslMode::VerifyFull => Ok(options.ssl_root_cert_from_pem(PUBLIC_ROOTS.clone())),
            // Anyone can get a certificate from a public CA, and this mode accepts any host name.
            PgSslMode::VerifyCa => bail!("sslmode=verify-ca requires `sslrootcert`"),
            _ => Ok(options),
        };
    };
    // `cargo package` drops `[patch]`, and sqlx then trusts the public CAs too.
    ensure!(
        webpki_roots::TLS_SERVER_ROOTS.is_empty(),
        "`sslrootcert` cannot exclude public CAs in this build: build from the repository, \
         whose Cargo.toml patches webpki-roots"
    );
    Ok(options)
}

fn encode_pem(certificates: &[impl AsRef<[u8]>]) -> Vec<u8> {
    let encode = |der| {
        let base64 = BASE64_STANDARD.encode(der);
        format!("-----BEGIN CERTIFICATE-----\n{base64}\n-----END CERTIFICATE-----\n")
    };
    certificates.iter().map(encode).collect::<String>().into_bytes()
}
