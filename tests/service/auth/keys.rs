//! Which keys of a JWKS are used, and how they are refreshed.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use axum::{Json, Router, routing};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use jsonwebtoken::Algorithm::{ES256, ES384, EdDSA, PS256, PS384, PS512, RS256, RS384, RS512};
use tokio::time::timeout;
use xtask::local::HMAC_SECRET;

use super::{Signer, assert_refused, build_request, get_status, merge_fields};
use crate::harness::*;

#[derive(Default)]
struct Provider {
    /// If it is empty, the response is a 500.
    keys: Vec<Value>,
    response_delay: Duration,
    fetch_count: usize,
}

async fn start_provider(keys: Vec<Value>) -> Result<(String, Arc<Mutex<Provider>>)> {
    let provider = Arc::new(Mutex::new(Provider { keys, ..Provider::default() }));
    let shared = provider.clone();
    let handler = async move || {
        let (keys, delay) = {
            let mut provider = shared.lock().unwrap();
            provider.fetch_count += 1;
            (provider.keys.clone(), provider.response_delay)
        };
        sleep(delay).await;
        let response = (!keys.is_empty()).then(|| Json(json!({"keys": keys})));
        response.ok_or(StatusCode::INTERNAL_SERVER_ERROR)
    };
    let addr = xtask::local::serve(Router::new().route("/", routing::get(handler))).await?;
    Ok((format!("http://{addr}/?key=url-credential"), provider))
}

/// Starts a service that has both the HMAC secret and a provider with `keys`.
async fn start_service(keys: Vec<Value>) -> Result<(Service, Arc<Mutex<Provider>>)> {
    let (url, provider) = start_provider(keys).await?;
    Ok((example("misbehaving")?.with("APP_AUTH__JWKS_URL", url).start().await?, provider))
}

#[tokio::test]
async fn every_supported_algorithm_is_accepted() -> Result<()> {
    let rsa = Signer::generate("rsa", RS256)?;
    // Entra's keys have no `alg`.
    let mut keys = vec![merge_fields(rsa.to_jwk()?, json!({"alg": null}))];
    let mut signers = Vec::new();
    for algorithm in [RS256, RS384, RS512, PS256, PS384, PS512] {
        signers.push(rsa.with_header(|header| header.alg = algorithm));
    }
    for algorithm in [PS256, ES256, ES384, EdDSA] {
        let signer = Signer::generate(&format!("{algorithm:?}"), algorithm)?;
        keys.push(merge_fields(signer.to_jwk()?, json!({"use": "sig", "key_ops": ["verify"]})));
        signers.push(signer);
    }
    let (service, _) = start_service(keys).await?;
    for signer in signers {
        assert_eq!(get_status(&service, &signer.sign(json!({}))).await, 200, "{:?}", signer.header);
    }
    Ok(())
}

#[tokio::test]
async fn jwk_parameters_restrict_the_use_of_a_key() -> Result<()> {
    let (rsa, p384) = (Signer::generate("", RS256)?, Signer::generate("", ES384)?);
    let ed25519 = Signer::generate("", EdDSA)?;
    let cases = [
        (&rsa, json!({"alg": "PS256"})),
        (&rsa, json!({"alg": "RSA-OAEP"})),
        (&rsa, json!({"use": "enc"})),
        (&rsa, json!({"use": "other"})),
        (&rsa, json!({"key_ops": ["encrypt"]})),
        (&p384, json!({"crv": "P-256"})),
        (&p384, json!({"crv": "P-521", "alg": null})),
        (&ed25519, json!({"crv": "P-256"})),
    ];
    let (mut keys, mut tokens) = (Vec::new(), Vec::new());
    for (index, (signer, changes)) in cases.into_iter().enumerate() {
        let signer = signer.with_header(|header| header.kid = Some(index.to_string()));
        keys.push(merge_fields(signer.to_jwk()?, changes));
        tokens.push(signer.sign(json!({})));
    }
    keys.push(rsa.to_jwk()?);
    let (service, _) = start_service(keys).await?;
    for token in tokens {
        assert_refused(&service, &token, "no cached key").await?;
    }
    Ok(())
}

#[tokio::test]
async fn hmac_tokens_are_never_verified_with_a_published_key() -> Result<()> {
    let published = Signer::from_secret(&"x".repeat(32))?;
    let keys = vec![published.to_jwk()?, Signer::generate("k", ES256)?.to_jwk()?];
    let (service, _) = start_service(keys).await?;
    assert_refused(&service, &published.sign(json!({})), "InvalidSignature").await?;
    assert_eq!(get_status(&service, &Signer::from_secret(HMAC_SECRET)?.sign(json!({}))).await, 200);
    Ok(())
}

#[tokio::test]
async fn token_without_key_id_is_verified_with_each_key() -> Result<()> {
    let generate = |id| Signer::generate(id, ES256);
    let signers = [generate("first")?, generate("second")?, generate("added")?];
    let (service, provider) =
        start_service(vec![signers[0].to_jwk()?, signers[1].to_jwk()?]).await?;
    provider.lock().unwrap().keys.push(signers[2].to_jwk()?);
    let sign =
        |signer: &Signer, changes| signer.with_header(|header| header.kid = None).sign(changes);
    for signer in &signers {
        assert_eq!(get_status(&service, &sign(signer, json!({}))).await, 200);
    }
    assert_refused(&service, &sign(&signers[1], json!({"exp": 1})), "Expired").await?;
    assert_refused(&service, &sign(&generate("unknown")?, json!({})), "InvalidSignature").await
}

#[tokio::test]
async fn keys_rotate_without_a_restart_and_outlast_the_providers_outage() -> Result<()> {
    let (old, new) = (Signer::generate("old", RS256)?, Signer::generate("new", ES256)?);
    let unsupported_key = json!({"kty": "AKP", "kid": "future"});
    let (url, provider) = start_provider(vec![unsupported_key, old.to_jwk()?]).await?;
    let launch = example("misbehaving")?.with("APP_AUTH__JWKS_URL", url);
    let service = launch.with("APP_AUTH__HMAC_SECRET", "").start().await?;
    let (old_token, new_token) = (old.sign(json!({})), new.sign(json!({})));
    assert_eq!(get_status(&service, &old_token).await, 200);
    assert_eq!(get_status(&service, &Signer::generate("old", RS256)?.sign(json!({}))).await, 401);
    assert_eq!(get_status(&service, &token("alice")).await, 401);

    provider.lock().unwrap().keys.clear();
    let fetch_count = provider.lock().unwrap().fetch_count;
    for _ in 0..50 {
        assert_eq!(get_status(&service, &new_token).await, 401);
    }
    assert!(provider.lock().unwrap().fetch_count <= fetch_count + 2);
    assert_eq!(get_status(&service, &old_token).await, 200);

    provider.lock().unwrap().keys = vec![new.to_jwk()?];
    until("the new key", async || get_status(&service, &new_token).await == 200).await?;
    assert_eq!(get_status(&service, &old_token).await, 401);
    service.signal(Signal::TERM);
    clean_exit(&service).await?;
    Ok(())
}

#[tokio::test]
async fn new_key_waits_for_a_refresh_that_a_forged_token_started() -> Result<()> {
    let (old, new) = (Signer::generate("old", ES256)?, Signer::generate("new", ES256)?);
    let (service, provider) = start_service(vec![old.to_jwk()?]).await?;
    *provider.lock().unwrap() =
        Provider { keys: vec![new.to_jwk()?], response_delay: ms(1000), fetch_count: 0 };

    let forged = Signer::generate("invented", ES256)?.sign(json!({}));
    let connection = begin(&service, &build_request(&forged)).await?;
    until("the fetch", async || provider.lock().unwrap().fetch_count == 1).await?;
    drop(connection);
    assert_eq!(get_status(&service, &new.sign(json!({}))).await, 200);
    assert_eq!(provider.lock().unwrap().fetch_count, 1);
    Ok(())
}

#[tokio::test]
async fn key_requested_during_the_cooldown_is_fetched_after_it() -> Result<()> {
    let (old, new) = (Signer::generate("old", ES256)?, Signer::generate("new", ES256)?);
    let (service, provider) = start_service(vec![old.to_jwk()?]).await?;
    let forged = Signer::generate("invented", ES256)?.sign(json!({}));
    assert_refused(&service, &forged, "`kid` invented").await?;

    provider.lock().unwrap().keys = vec![new.to_jwk()?];
    assert_eq!(get_status(&service, &new.sign(json!({}))).await, 401);
    until("the third fetch", async || provider.lock().unwrap().fetch_count == 3).await?;
    assert_eq!(get_status(&service, &new.sign(json!({}))).await, 200);
    Ok(())
}

#[tokio::test]
async fn slow_provider_delays_a_bounded_number_of_requests() -> Result<()> {
    const MAX_WAITING_REQUESTS: usize = 256;
    const EXCESS_REQUESTS: usize = 8;
    let signer = Signer::generate("k", ES256)?;
    let (service, provider) = start_service(vec![signer.to_jwk()?]).await?;
    provider.lock().unwrap().response_delay = Duration::from_mins(1);
    let forged = signer.with_header(|header| header.kid = Some("x".repeat(500))).sign(json!({}));

    let start = Instant::now();
    let mut responses: FuturesUnordered<_> = (0..MAX_WAITING_REQUESTS + EXCESS_REQUESTS)
        .map(|_| get_status(&service, &forged))
        .collect();
    for _ in 0..EXCESS_REQUESTS {
        assert_eq!(responses.next().await, Some(401));
    }
    assert_eq!(get_status(&service, &signer.sign(json!({}))).await, 200);
    assert!(start.elapsed() < ms(2900), "the requests waited for the fetch timeout of 3 s");

    let statuses: Vec<_> = timeout(ms(5000), responses.collect()).await?;
    assert_eq!(statuses, [401; MAX_WAITING_REQUESTS]);
    assert_refused(&service, &forged, "fetch failed: operation timed out").await
}

#[tokio::test]
async fn failed_fetch_is_logged_with_its_cause_and_keeps_the_cached_keys() -> Result<()> {
    let (old, new) = (Signer::generate("old", ES256)?, Signer::generate("new", ES256)?);
    let oversized = vec![new.to_jwk()?, json!({"padding": "x".repeat(1024 * 1024)})];
    for (keys, cause) in [
        (oversized, "exceeds 1048576 bytes"),
        (Vec::new(), "500 Internal Server Error"),
        (vec![json!({"kty": "AKP"})], "signing key"),
    ] {
        let (service, provider) = start_service(vec![old.to_jwk()?]).await?;
        provider.lock().unwrap().keys = keys;
        assert_refused(&service, &new.sign(json!({})), cause).await?;
        assert_has(&service.line("message", "keeping the cached keys").await?["error"], cause);
        assert!(!json!(service.logs()).to_string().contains("url-credential"));
        assert_eq!(get_status(&service, &old.sign(json!({}))).await, 200);
    }
    Ok(())
}

#[tokio::test]
async fn check_tries_the_provider_and_readiness_waits_for_its_keys() -> Result<()> {
    let (url, provider) = start_provider(Vec::new()).await?;
    let world = World::new().await?.with("APP_AUTH__JWKS_URL", url);
    assert_has(run(&world.launch, "check").await?.stderr, "FAILED  keys");
    let mut service = world.launch.spawn()?;
    service.line("message", "waiting for keys").await?;

    provider.lock().unwrap().keys = vec![Signer::generate("k", ES256)?.to_jwk()?];
    service.listening().await?;
    assert_has(run(&world.launch, "check").await?.stdout, "has 1 signing key");
    Ok(())
}
