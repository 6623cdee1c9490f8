//! An identity provider's public keys, cached so that tokens can be verified during its outage.
//!
//! One background task refreshes the keys, so fetches never overlap and a refresh that is requested
//! during the cooldown is not lost. A request that a cached key verifies never waits.

use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use backon::{ConstantBuilder, Retryable};
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Header, Validation};
use serde::Deserialize;
use tokio::sync::{Notify, Semaphore, watch};
use tokio::time::{sleep, timeout};

use super::Claims;
use super::jwk::SigningKey;
use crate::secret::Secret;
use crate::shutdown::Shutdown;

/// How long a key that the provider has removed may still be accepted.
const REFRESH_PERIOD: Duration = Duration::from_mins(5);
/// The minimum time between two refreshes, however many requests ask for one.
const COOLDOWN: Duration = Duration::from_secs(5);
const FETCH_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_JWKS_BYTES: usize = 1024 * 1024;
/// Requests that wait for a refresh are unauthenticated, and `APP_HTTP__MAX_REQUESTS` does not
/// count them yet.
const MAX_WAITING_REQUESTS: usize = 256;

pub struct Provider {
    url: Secret,
    client: reqwest::Client,
    keys: RwLock<Arc<[SigningKey]>>,
    /// Wakes the refresh task. A notification during `COOLDOWN` takes effect when that ends.
    refresh_requested: Notify,
    /// Written by the refresh task only.
    refresh_state: watch::Sender<RefreshState>,
    /// A request holds one permit while it waits for a refresh.
    waiting_requests: Semaphore,
}

#[derive(Default)]
struct RefreshState {
    in_cooldown: bool,
    /// The root cause, if the last refresh failed.
    last_error: Option<String>,
}

impl Provider {
    pub(super) fn new(url: Secret) -> anyhow::Result<Self> {
        Ok(Self {
            url,
            client: reqwest::Client::builder().timeout(FETCH_TIMEOUT).build()?,
            keys: RwLock::default(),
            refresh_requested: Notify::new(),
            refresh_state: watch::Sender::default(),
            waiting_requests: Semaphore::new(MAX_WAITING_REQUESTS),
        })
    }

    /// Fetches the keys, with up to 10 retries 2 s apart, and then starts the refresh task.
    pub async fn start(self: &Arc<Self>, shutdown: &Shutdown) -> anyhow::Result<()> {
        (|| self.fetch())
            .retry(ConstantBuilder::new().with_delay(Duration::from_secs(2)).with_max_times(10))
            .notify(|error, _| tracing::warn!(error = format!("{error:#}"), "waiting for keys"))
            .await?;
        shutdown.background("key refresh", self.clone().run_refresh_loop());
        Ok(())
    }

    async fn run_refresh_loop(self: Arc<Self>) -> anyhow::Result<()> {
        loop {
            _ = timeout(REFRESH_PERIOD - COOLDOWN, self.refresh_requested.notified()).await;
            let result = self.fetch().await.inspect_err(|error| {
                tracing::warn!(error = format!("{error:#}"), "keeping the cached keys");
            });
            let last_error = result.err().map(|error| error.root_cause().to_string());
            self.refresh_state.send_replace(RefreshState { in_cooldown: true, last_error });
            sleep(COOLDOWN).await;
            self.refresh_state.send_modify(|state| state.in_cooldown = false);
        }
    }

    /// Replaces the cached keys, and returns their number. A failure leaves them as they are.
    pub async fn fetch(&self) -> anyhow::Result<usize> {
        let keys = self.download_keys().await.context("fetching keys from APP_AUTH__JWKS_URL")?;
        let key_count = keys.len();
        *self.keys.write().unwrap_or_else(PoisonError::into_inner) = keys;
        Ok(key_count)
    }

    async fn download_keys(&self) -> anyhow::Result<Arc<[SigningKey]>> {
        /// Keys are parsed one by one, so that an unsupported key does not invalidate the others.
        #[derive(Deserialize)]
        struct KeySet {
            keys: Vec<serde_json::Value>,
        }
        // The URL can contain a credential, so it is removed from errors.
        let mut response = (self.client.get(self.url.expose()).send().await)
            .and_then(reqwest::Response::error_for_status)
            .map_err(reqwest::Error::without_url)?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(reqwest::Error::without_url)? {
            body.extend_from_slice(&chunk);
            ensure!(body.len() <= MAX_JWKS_BYTES, "the response exceeds {MAX_JWKS_BYTES} bytes");
        }
        let set: KeySet = serde_json::from_slice(&body).context("the response is not a JWKS")?;
        let keys: Arc<[_]> = set.keys.into_iter().filter_map(SigningKey::from_json).collect();
        ensure!(!keys.is_empty(), "the JWKS has no RSA, P-256, P-384 or Ed25519 signing key");
        Ok(keys)
    }

    /// Verifies `token` and returns its claims. If no cached key verifies the signature, the
    /// provider may have rotated its keys, so this asks for a refresh and tries once more.
    pub(super) async fn decode_token(
        &self,
        token: &str,
        header: &Header,
        validation: &Validation,
    ) -> anyhow::Result<Claims> {
        let try_keys = |keys: &[SigningKey]| {
            keys.iter()
                .filter(|key| key.matches_header(header))
                .map(|key| jsonwebtoken::decode(token, &key.decoding_key, validation))
                .find(|result| !result.as_ref().is_err_and(is_invalid_signature))
        };
        if let Some(result) = try_keys(&self.get_keys()) {
            return Ok(result?.claims);
        }
        self.request_refresh().await;
        let keys = self.get_keys();
        if let Some(result) = try_keys(&keys) {
            return Ok(result?.claims);
        }

        let has_key = keys.iter().any(|key| key.matches_header(header));
        let cause = if has_key { "InvalidSignature" } else { "no cached key" };
        // The caller controls `kid`, so it is truncated.
        let key_id = header.kid.as_deref().unwrap_or("(none)");
        let message = format!("{cause} for `alg` {:?} and `kid` {key_id:.48}", header.alg);
        match &self.refresh_state.borrow().last_error {
            Some(error) => bail!("{message}; the last JWKS fetch failed: {error}"),
            None => bail!(message),
        }
    }

    fn get_keys(&self) -> Arc<[SigningKey]> {
        self.keys.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Waits for the refresh to finish, except during `COOLDOWN` or above `MAX_WAITING_REQUESTS`.
    async fn request_refresh(&self) {
        self.refresh_requested.notify_one();
        if let Ok(_permit) = self.waiting_requests.try_acquire() {
            let mut state = self.refresh_state.subscribe();
            // The timeout matters only if `start` was not called.
            _ = timeout(FETCH_TIMEOUT * 2, state.wait_for(|state| state.in_cooldown)).await;
        }
    }
}

fn is_invalid_signature(error: &jsonwebtoken::errors::Error) -> bool {
    matches!(error.kind(), ErrorKind::InvalidSignature)
}
