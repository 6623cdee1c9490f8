//! Which headers and claims are accepted. Providers' claims follow their documentation.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jsonwebtoken::Algorithm::{ES256, HS512};
use jsonwebtoken::get_current_timestamp;
use xtask::local::{AUDIENCE, HMAC_SECRET};

use super::{Signer, assert_refused, get_status, merge_fields};
use crate::harness::*;

async fn start_service() -> Result<(Service, Signer)> {
    Ok((example("misbehaving")?.start().await?, Signer::from_secret(HMAC_SECRET)?))
}

#[tokio::test]
async fn every_claim_is_checked_and_the_log_says_which_failed() -> Result<()> {
    let (service, signer) = start_service().await?;
    let good = signer.sign(json!({}));
    assert_eq!(get_status(&service, &good).await, 200);
    let unsigned = BASE64_URL_SAFE_NO_PAD.encode(r#"{"alg":"none"}"#);
    let now = get_current_timestamp();
    for (token, cause) in [
        (signer.sign(json!({"exp": now - 120})), "Expired"),
        (signer.sign(json!({"exp": null})), "exp"),
        (signer.sign(json!({"nbf": now + 120})), "Immature"),
        (signer.sign(json!({"iss": "https://other.example"})), "Issuer"),
        (signer.sign(json!({"aud": "other"})), "Audience"),
        (signer.sign(json!({"aud": null})), "aud"),
        (signer.sign(json!({"aud": []})), "Audience"),
        (signer.sign(json!({"aud": 7})), "aud"),
        (signer.sign(json!({"sub": " "})), "`sub`"),
        (signer.sign(json!({"sub": "a\u{0}b"})), "`sub`"),
        (Signer::from_secret(&"x".repeat(32))?.sign(json!({})), "Signature"),
        (Signer::generate("k", ES256)?.sign(json!({})), "not accepted"),
        (signer.with_header(|header| header.alg = HS512).sign(json!({})), "not accepted"),
        (format!("{unsigned}.{}.", good.split('.').nth(1).unwrap()), "none"),
        ("opaque-0123456789".to_owned(), "not a supported JWT"),
    ] {
        assert_refused(&service, &token, cause).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_new_route_needs_a_token_reads_its_claims_and_can_require_a_scope() -> Result<()> {
    let (service, signer) = start_service().await?;
    assert_eq!(get(service.addr, "/admin").await?.status, 401);
    assert_eq!(get_status(&service, &signer.sign(json!({"scope": "administrator"}))).await, 403);
    let bearer = signer.sign(json!({"scope": null, "scp": ["admin"]}));
    let request = wire::request("GET /admin", &[&format!("Authorization: Bearer {bearer}")], "");
    assert_eq!(wire::call(service.addr, &request).await?.json(), "a@example.com");

    let signed = run(&Launch::new(BINARY, "", ""), "token --scope admin").await?.stdout;
    assert_eq!(get_status(&service, signed.trim()).await, 200);
    Ok(())
}

#[tokio::test]
async fn header_typ_must_be_absent_or_an_access_token_type() -> Result<()> {
    let (service, signer) = start_service().await?;
    let sign = |typ: Option<&str>| {
        signer.with_header(|header| header.typ = typ.map(str::to_owned)).sign(json!({}))
    };
    assert_eq!(get_status(&service, &sign(None)).await, 200);
    let okta = "application/okta-internal-at+jwt";
    for typ in ["JWT", "jwt", "JOSE", "at+jwt", "at+JWT", "Application/AT+JWT", okta] {
        assert_eq!(get_status(&service, &sign(Some(typ))).await, 200, "{typ}");
    }
    for typ in ["logout+jwt", "application/secevent+jwt", "dpop+jwt", "id_token+jwt", "oat+jwt"] {
        assert_refused(&service, &sign(Some(typ)), &format!("header `typ` is {typ}")).await?;
    }
    Ok(())
}

#[tokio::test]
async fn claims_that_mark_another_token_type_are_refused() -> Result<()> {
    let (service, signer) = start_service().await?;
    for (name, value) in [
        ("typ", json!("ID")),
        ("typ", json!("Refresh")),
        ("typ", json!("Offline")),
        ("typ", json!("Logout")),
        ("typ", json!("reset-credentials")),
        ("typ", json!("DPoP")),
        ("typ", json!(["ID"])),
        ("token_use", json!("id")),
        ("type", json!("refresh")),
        ("token_type", json!("Refresh")),
        ("tokenName", json!("id_token")),
        ("events", json!({"http://schemas.openid.net/event/backchannel-logout": {}})),
        ("c_hash", json!("LDktKdoQak3Pk0cnXxCltA")),
        ("cnf", json!({"jkt": "thumbprint"})),
        ("cnf", json!({"x5t#S256": "thumbprint"})),
    ] {
        assert_refused(&service, &signer.sign(json!({name: value})), &format!("`{name}`")).await?;
    }
    Ok(())
}

#[tokio::test]
async fn access_tokens_with_similar_claims_are_accepted() -> Result<()> {
    let (service, signer) = start_service().await?;
    for (issuer, claims) in [
        ("Keycloak", json!({"typ": "Bearer", "azp": "web", "sid": "1", "nonce": "1"})),
        ("Auth0", json!({"azp": "web", "gty": "client-credentials", "permissions": []})),
        ("Okta", json!({"ver": 1, "cid": "web", "scope": null, "scp": ["admin"]})),
        ("Dex", json!({"at_hash": "77QmUPtjPfzWtF2AnpK9RQ", "nonce": "1"})),
        ("custom", json!({"token_use": "access_token", "token_type": "Bearer", "type": "staff"})),
        ("custom", json!({"events": {"concert": "host"}, "tid": "tenant-1", "ver": "1.0"})),
    ] {
        assert_eq!(get_status(&service, &signer.sign(claims)).await, 200, "{issuer}");
    }
    Ok(())
}

#[tokio::test]
async fn cognito_client_id_replaces_only_a_missing_audience() -> Result<()> {
    let (service, signer) = start_service().await?;
    let claims = json!({"token_use": "access", "client_id": AUDIENCE});
    let sign = |audience: Value, changes| {
        let mut claims = merge_fields(claims.clone(), changes);
        claims["aud"] = audience;
        signer.sign(claims)
    };
    assert_eq!(get_status(&service, &sign(Value::Null, json!({}))).await, 200);
    assert_eq!(
        get_status(&service, &sign(json!(AUDIENCE), json!({"client_id": "web"}))).await,
        200
    );
    for (audience, changes, cause) in [
        (Value::Null, json!({"client_id": "other"}), "`client_id`"),
        (Value::Null, json!({"client_id": null}), "`client_id`"),
        (Value::Null, json!({"token_use": null}), "`aud` is missing"),
        (Value::Null, json!({"token_use": "id"}), "`token_use`"),
        (json!("other"), json!({}), "Audience"),
    ] {
        assert_refused(&service, &sign(audience, changes), cause).await?;
    }
    Ok(())
}

#[tokio::test]
async fn entra_roles_grant_scopes_in_access_tokens_only() -> Result<()> {
    let issuer = "https://login.example/tenant-1/v2.0";
    let service = example("misbehaving")?.with("APP_AUTH__ISSUER", issuer).start().await?;
    let signer = Signer::from_secret(HMAC_SECRET)?;
    let sign = |changes| {
        let claims = json!({"iss": issuer, "tid": "tenant-1", "ver": "2.0", "roles": ["admin"]});
        let mut claims = merge_fields(claims, changes);
        claims["scope"] = Value::Null;
        signer.sign(claims)
    };
    for (changes, expected_status) in [
        (json!({"azp": "daemon"}), 200),
        (json!({"appid": "daemon", "ver": "1.0"}), 200),
        (json!({"azp": "web", "scp": "read admin", "roles": null}), 200),
        (json!({"azp": "daemon", "roles": ["administrator"]}), 403),
        (json!({"azp": "daemon", "roles": "former admin"}), 403),
    ] {
        assert_eq!(
            get_status(&service, &sign(changes.clone())).await,
            expected_status,
            "{changes}"
        );
    }
    assert_refused(&service, &sign(json!({})), "is an ID token").await
}
