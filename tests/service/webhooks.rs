//! What Standard Webhooks asks of a sender.

use std::sync::{Arc, Mutex};

use aws_lc_rs::hmac;
use axum::Router;
use axum::http::{HeaderMap, Method, StatusCode};
use base64::prelude::{BASE64_STANDARD, Engine};

use crate::brokers::emit;
use crate::harness::*;

/// A receiver that records each POST, and gives every request the same response.
#[derive(Clone)]
struct Endpoint {
    status: Arc<Mutex<StatusCode>>,
    requests: Arc<Mutex<Vec<(HeaderMap, String)>>>,
}

impl Endpoint {
    /// Every response has `Retry-After: 3600`.
    async fn start(status: StatusCode) -> Result<(World, Self)> {
        let endpoint = Self { status: Arc::new(status.into()), requests: Arc::default() };
        let state = endpoint.clone();
        let respond = async move |method: Method, headers: HeaderMap, body: String| {
            state.requests.lock().unwrap().extend((method == "POST").then_some((headers, body)));
            (*state.status.lock().unwrap(), [("retry-after", "3600")])
        };
        let addr = xtask::local::serve(Router::new().fallback(respond)).await?;
        Ok((World::new().await?.with("APP_BROKER__URL", format!("http://{addr}")), endpoint))
    }

    fn set_status(&self, status: StatusCode) {
        *self.status.lock().unwrap() = status;
    }

    fn count_requests(&self) -> usize {
        self.requests.lock().unwrap().len()
    }
}

#[tokio::test]
async fn request_has_a_user_agent_and_one_signature_for_each_secret() -> Result<()> {
    let (world, endpoint) = Endpoint::start(StatusCode::OK).await?;
    let keys = [[1; 24], [2; 24]];
    let secrets = keys.map(|key| format!("whsec_{}", BASE64_STANDARD.encode(key))).join(",\r\n");
    let _service = world.launch_with("APP_BROKER__WEBHOOK_SECRET", secrets).start().await?;
    emit(&world, "a", 1).await?;
    world.until_count("outbox", 0).await?;

    let (headers, body) = endpoint.requests.lock().unwrap().remove(0);
    let get_header = |name: &str| headers[name].to_str().unwrap();
    let content =
        format!("{}.{}.{body}", get_header("webhook-id"), get_header("webhook-timestamp"));
    let signatures = keys.map(|key| {
        let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), content.as_bytes());
        format!("v1,{}", BASE64_STANDARD.encode(signature))
    });
    assert_eq!(get_header("webhook-signature"), signatures.join(" "));
    assert_eq!(get_header("user-agent"), format!("{}/{}", xtask::NAME, env!("CARGO_PKG_VERSION")));
    Ok(())
}

#[tokio::test]
async fn bad_request_for_every_event_parks_nothing() -> Result<()> {
    let (world, endpoint) = Endpoint::start(StatusCode::BAD_REQUEST).await?;
    let _service = world.start().await?;
    world.insert_events("n", 10).await?;
    until("several attempts for each event", async || endpoint.count_requests() >= 40).await?;
    assert_eq!(world.count("outbox_deferred_keys WHERE failing_seconds = 0").await, 10);
    endpoint.set_status(StatusCode::OK);
    world.until_count("outbox", 0).await
}

#[tokio::test]
async fn retry_after_pauses_all_events_across_a_restart_until_an_operator_retries() -> Result<()> {
    let (world, endpoint) = Endpoint::start(StatusCode::TOO_MANY_REQUESTS).await?;
    let first = world.start().await?;
    emit(&world, "a", 1).await?;
    until("the pause", async || metric(&first, "outbox_paused").await == Some(1.0)).await?;
    world.insert_events("n", 9).await?;
    assert_eq!(first.stop().await?.report["outbox_pending"], 10);
    let second = world.start().await?;
    until("the pause", async || metric(&second, "outbox_paused").await == Some(1.0)).await?;
    assert_has(run(&world.launch, "check").await?.stdout, "paused: the webhook answered 429");
    assert_eq!(endpoint.count_requests(), 1);

    endpoint.set_status(StatusCode::OK);
    run(&world.launch, "outbox retry --all").await?;
    world.until_count("outbox", 0).await
}

#[tokio::test]
async fn gone_is_logged_fails_the_check_and_discards_nothing() -> Result<()> {
    let (world, endpoint) = Endpoint::start(StatusCode::GONE).await?;
    let service = world.start().await?;
    emit(&world, "a", 1).await?;
    assert_has(&service.line("message", "delivery failed").await?["error"], "410 Gone");
    let output = run(&world.launch, "check").await?;
    assert_has(output.stderr, "FAILED  broker: the webhook answered 410 Gone");
    endpoint.set_status(StatusCode::OK);
    world.until_count("outbox", 0).await?;
    assert_eq!(endpoint.count_requests(), 2);
    Ok(())
}
