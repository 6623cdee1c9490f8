//! Events as HTTP POSTs, as Standard Webhooks specifies them. All topics go to the one URL.

use std::fs;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use async_trait::async_trait;
use aws_lc_rs::hmac;
use base64::prelude::{BASE64_STANDARD, Engine};
use chrono::{DateTime, Utc};
use reqwest::header::{self, HeaderMap, HeaderName};
use reqwest::{Certificate, Client, Identity, Method, Response, StatusCode, Url, redirect};

use super::{
    Broker, CloudEvent, FailureKind, Finding, Position, PublishError, ReaderMode,
    STRUCTURED_CONTENT_TYPE, Settings, Source, Subscription,
};
use crate::secret::Secret;

/// Keeps a backlog from flooding the receiver.
const MAX_CONNECTIONS: usize = 64;
const MIN_SECRET_BYTES: usize = 24;
/// How often a receiver that answers 410 is tried again. No event is discarded on its account.
const GONE_PROBE_INTERVAL: Duration = Duration::from_secs(10);
const GONE_MESSAGE: &str =
    "the webhook answered 410 Gone: restore the endpoint, or change APP_BROKER__URL";

pub struct Webhook {
    client: Client,
    url: Url,
    /// More than one during a rotation. Each adds a signature.
    keys: Vec<hmac::Key>,
    settings: Settings,
}

impl Webhook {
    pub fn new(url: &Secret, settings: &Settings) -> anyhow::Result<Self> {
        let keys = settings.webhook_secret.as_ref().and_then(parse_keys).with_context(|| {
            format!(
                "APP_BROKER__WEBHOOK_SECRET must be `whsec_` and {MIN_SECRET_BYTES} or more bytes \
                 in base64, or several such secrets separated by commas"
            )
        })?;
        // A redirect would turn the POST into a GET, whose 200 would count as an acknowledgement.
        let mut client = Client::builder()
            .redirect(redirect::Policy::none())
            .user_agent(concat!(env!("CARGO_PKG_NAME"), "/", env!("CARGO_PKG_VERSION")))
            // Shorter, so that a host that drops packets is reported as unreachable.
            .connect_timeout(settings.timeout / 2)
            .timeout(settings.timeout);
        if let Some(path) = &settings.ca_path {
            let roots = Certificate::from_pem_bundle(&fs::read(path)?);
            client = client.tls_certs_only(roots.context("APP_BROKER__CA_PATH must be PEM")?);
        } else if !url.expose().to_lowercase().starts_with("https") {
            // Plain HTTP needs no root certificates, and loading the system's is slow.
            client = client.tls_certs_only([]);
        }
        if let (Some(cert), Some(key)) = (&settings.cert_path, &settings.key_path) {
            let identity = Identity::from_pem(&[fs::read(cert)?, fs::read(key)?].join(&b'\n'));
            client = client.identity(identity.context("APP_BROKER__CERT_PATH must be PEM")?);
        }
        Ok(Self {
            client: client.build()?,
            url: url.expose().parse().context("APP_BROKER__URL is not a valid URL")?,
            keys,
            settings: settings.clone(),
        })
    }

    /// The response to a request that carries no event.
    async fn get_endpoint_status(&self) -> reqwest::Result<StatusCode> {
        let response = self.client.request(Method::OPTIONS, self.url.clone()).send().await;
        Ok(response.map_err(reqwest::Error::without_url)?.status())
    }

    async fn is_gone(&self) -> bool {
        self.get_endpoint_status().await.is_ok_and(|status| status == StatusCode::GONE)
    }

    fn sign_body(&self, id: &str, timestamp: i64, body: &[u8]) -> String {
        let sign_with = |key| {
            let mut signer = hmac::Context::with_key(key);
            signer.update(format!("{id}.{timestamp}.").as_bytes());
            signer.update(body);
            format!("v1,{}", BASE64_STANDARD.encode(signer.sign()))
        };
        self.keys.iter().map(sign_with).collect::<Vec<_>>().join(" ")
    }
}

fn parse_keys(secrets: &Secret) -> Option<Vec<hmac::Key>> {
    let parse_key = |secret: &str| {
        let bytes = BASE64_STANDARD.decode(secret.strip_prefix("whsec_")?).ok()?;
        (bytes.len() >= MIN_SECRET_BYTES).then(|| hmac::Key::new(hmac::HMAC_SHA256, &bytes))
    };
    let secrets = secrets.expose().replace(',', " ");
    let keys: Vec<_> = secrets.split_whitespace().map(parse_key).collect::<Option<_>>()?;
    (!keys.is_empty()).then_some(keys)
}

/// Reads `Retry-After`, which is a number of seconds or a date on the receiver's clock.
fn parse_retry_after(headers: &HeaderMap) -> Option<Duration> {
    let get_text = |name: HeaderName| headers.get(name)?.to_str().ok();
    let get_date = |name| Some(DateTime::parse_from_rfc2822(get_text(name)?).ok()?.to_utc());
    if let Ok(seconds) = get_text(header::RETRY_AFTER)?.parse() {
        return Some(Duration::from_secs(seconds));
    }
    let now = get_date(header::DATE).unwrap_or_else(Utc::now);
    (get_date(header::RETRY_AFTER)? - now).to_std().ok()
}

fn classify_failure(response: &Response) -> PublishError {
    let status = response.status();
    let error = anyhow!("the webhook answered {status}");
    match (status.as_u16(), parse_retry_after(response.headers())) {
        (413 | 422, _) => FailureKind::Permanent.with_error(error),
        (400, _) => FailureKind::BadRequest.with_error(error),
        (429 | 503, Some(delay)) => FailureKind::Unavailable { retry_after: Some(delay) }
            .with_error(anyhow!("{error} with Retry-After {delay:?}")),
        _ => FailureKind::Transient.with_error(error),
    }
}

#[async_trait]
impl Broker for Webhook {
    fn get_settings(&self) -> &Settings {
        &self.settings
    }

    async fn publish(
        &self,
        _topic: &str,
        event: &CloudEvent,
        traceparent: Option<&str>,
    ) -> Result<(), PublishError> {
        let body = event.to_json();
        let timestamp = Utc::now().timestamp();
        let mut request = (self.client.post(self.url.clone()))
            .header(header::CONTENT_TYPE, STRUCTURED_CONTENT_TYPE)
            .header("webhook-id", &event.id)
            .header("webhook-timestamp", timestamp)
            .header("webhook-signature", self.sign_body(&event.id, timestamp, &body))
            .body(body);
        if let Some(traceparent) = traceparent {
            request = request.header("traceparent", traceparent);
        }
        match request.send().await.map_err(reqwest::Error::without_url) {
            Ok(response) if response.status().is_success() => Ok(()),
            // A receiver can also answer 410 to a single event, which must not pause the others.
            Ok(response) if response.status() == StatusCode::GONE && self.is_gone().await => {
                let retry_after = Some(GONE_PROBE_INTERVAL);
                Err(FailureKind::Unavailable { retry_after }.with_error(anyhow!(GONE_MESSAGE)))
            }
            Ok(response) => Err(classify_failure(&response)),
            Err(error) if error.is_connect() => Err(FailureKind::UNREACHABLE.with_error(error)),
            Err(error) if error.is_timeout() => Err(FailureKind::Timeout.with_error(error)),
            Err(error) => Err(FailureKind::Transient.with_error(error)),
        }
    }

    fn get_max_concurrency(&self) -> usize {
        MAX_CONNECTIONS
    }

    async fn check(&self, _: &[&str], incoming: &[Source]) -> anyhow::Result<Vec<Finding>> {
        let status = self.get_endpoint_status().await?;
        ensure!(status != StatusCode::GONE, GONE_MESSAGE);
        ensure!(!matches!(status.as_u16(), 502..=504), "the webhook answered {status}");
        let mut findings = vec![Finding::Ok(format!(
            "the webhook answered OPTIONS with {status}; not verified: the secret, which only a \
             delivery can test"
        ))];
        if !incoming.is_empty() {
            let text = "the service has handlers, but receives no events through a webhook";
            findings.push(Finding::Warning(text.to_owned()));
        }
        Ok(findings)
    }

    fn get_reader_mode(&self) -> Option<ReaderMode> {
        None
    }

    async fn subscribe(&self, _: &Source, _: &[Position]) -> anyhow::Result<Box<dyn Subscription>> {
        bail!("a webhook only takes outgoing events")
    }

    async fn close(&self) -> anyhow::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date_relative_to_the_date_header() {
        for (value, expected_seconds) in [
            ("3600", Some(3600)),
            ("Fri, 08 Jan 2027 10:02:00 GMT", Some(120)),
            ("Fri, 08 Jan 2027 09:00:00 GMT", None),
            ("soon", None),
        ] {
            let headers = HeaderMap::from_iter([
                (header::DATE, "Fri, 08 Jan 2027 10:00:00 GMT".parse().unwrap()),
                (header::RETRY_AFTER, value.parse().unwrap()),
            ]);
            assert_eq!(parse_retry_after(&headers), expected_seconds.map(Duration::from_secs));
        }
    }
}
