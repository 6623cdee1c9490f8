//! An empty replacement for `webpki-roots`.
//!
//! sqlx starts every trust store from `TLS_SERVER_ROOTS` and can only add to it, so any public CA
//! could vouch for a server that `sslrootcert` restricts to one CA. With this crate, sqlx trusts
//! only what `src/db/url/tls.rs` passes to it.
//!
//! Any other dependency that uses `webpki-roots` would trust no CA. Enable its feature for the
//! system's roots instead, as reqwest and async-nats do.

pub const TLS_SERVER_ROOTS: &[rustls_pki_types::TrustAnchor<'static>] = &[];
