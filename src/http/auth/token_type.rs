//! Refuses tokens that are marked as something other than a bearer access token.
//!
//! A provider signs its ID, logout and access tokens with the same key, and often for the same
//! audience. Most access tokens have no type marker, so a token without one is accepted.

use anyhow::{bail, ensure};
use jsonwebtoken::Header;
use serde_json::Value;

use super::Caller;

/// The accepted values of the header `typ`, and of the claims `typ` (Keycloak) and `token_use`
/// (Cognito).
const ACCESS_TYPES: [&str; 7] =
    ["jwt", "jose", "at+jwt", "okta-internal-at+jwt", "bearer", "access", "access_token"];

/// Claims that hold the token's type for some issuers and unrelated data for others. Only the
/// values in `NON_ACCESS_TYPES` are refused.
const AMBIGUOUS_TYPE_CLAIMS: [&str; 3] = ["type", "token_type", "tokenName"];
const NON_ACCESS_TYPES: [&str; 4] = ["id", "id_token", "refresh", "refresh_token"];

/// `nonce` and `at_hash` are not used as markers: Keycloak's access tokens can have the first, and
/// Dex's have both.
pub fn require_access_token(header: &Header, caller: &Caller) -> anyhow::Result<()> {
    if let Some(value) = &header.typ {
        ensure!(
            contains_type(&ACCESS_TYPES, value),
            "not an access token: header `typ` is {value}"
        );
    }
    // RFC 9449 and RFC 8705: such a token is valid only with a proof of possession of its key.
    ensure!(
        caller.claim("cnf").is_null(),
        "not a bearer token: claim `cnf` binds it to a DPoP key or a client certificate"
    );
    for name in ["typ", "token_use"] {
        match caller.claim(name) {
            Value::Null => {}
            Value::String(value) if contains_type(&ACCESS_TYPES, value) => {}
            value => bail!("not an access token: claim `{name}` is {value}"),
        }
    }
    for name in AMBIGUOUS_TYPE_CLAIMS {
        if let Value::String(value) = caller.claim(name)
            && contains_type(&NON_ACCESS_TYPES, value)
        {
            bail!("not an access token: claim `{name}` is {value:?}");
        }
    }
    // RFC 8417: in a logout token or another security event token, `events` has URIs as keys.
    if let Value::Object(events) = caller.claim("events")
        && let Some(uri) = events.keys().find(|key| key.contains(':'))
    {
        bail!("not an access token: claim `events` has {uri}");
    }
    ensure!(caller.claim("c_hash").is_null(), "not an access token: only ID tokens have `c_hash`");
    ensure!(
        !is_entra_id_token(caller),
        "not an access token: an Entra token without `azp`, `appid` or `scp` is an ID token"
    );
    Ok(())
}

/// Compares as RFC 7515 does for `typ`: case-insensitively, and with `application/` optional.
fn contains_type(types: &[&str], value: &str) -> bool {
    let value = value.to_ascii_lowercase();
    types.contains(&value.strip_prefix("application/").unwrap_or(&value))
}

/// Entra's ID tokens have no type marker. If one app registration is both the client and the API,
/// they also have the `aud` and `roles` of its access tokens, but they never name the client.
fn is_entra_id_token(caller: &Caller) -> bool {
    let issuer = caller.claim("iss").as_str().unwrap_or_default();
    let is_from_entra = matches!(caller.claim("ver").as_str(), Some("1.0" | "2.0"))
        && caller.claim("tid").as_str().is_some_and(|tenant_id| issuer.contains(tenant_id));
    is_from_entra && ["azp", "appid", "scp"].iter().all(|name| caller.claim(name).is_null())
}
