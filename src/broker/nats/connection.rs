//! The connection to NATS, and the errors that the server reports outside any request.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use async_nats::{Client, ConnectOptions, Event, ServerAddr, ServerError, jetstream};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::Nats;
use crate::broker::Settings;
use crate::queue::retry;
use crate::secret::Secret;

/// How long a permission error is assumed to still apply.
const DENIAL_LIFETIME: Duration = Duration::from_secs(2);
const FLUSH_TIMEOUT: Duration = Duration::from_millis(200);

pub struct Config {
    servers: Vec<ServerAddr>,
    options: ConnectOptions,
    settings: Settings,
}

impl Config {
    pub fn new(url: &Secret, settings: &Settings) -> anyhow::Result<Self> {
        let servers: Result<Vec<ServerAddr>, _> =
            url.expose().split(',').map(|s| s.trim().parse()).collect();
        let servers =
            servers.ok().context("APP_BROKER__URL must read nats://HOST:PORT,HOST:PORT")?;
        let decode =
            |text| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
        let user = settings.username.clone().or(servers[0].username().map(decode));
        let password = settings.password.as_ref().map(|password| password.expose().to_owned());
        let mut options = match (user, password.or(servers[0].password().map(decode))) {
            (Some(user), Some(password)) => ConnectOptions::with_user_and_password(user, password),
            (Some(token), None) | (None, Some(token)) => ConnectOptions::with_token(token),
            (None, None) => ConnectOptions::new(),
        };
        if let Some(credentials) = &settings.nats_credentials {
            options = (options.credentials(&format!("{}\n", credentials.expose())).ok())
                .context("APP_BROKER__NATS_CREDENTIALS must be the text of a .creds file")?;
        }
        if let Some(path) = &settings.ca_path {
            options = options.add_root_certificates(path.clone()).require_tls(true);
        }
        if let (Some(cert), Some(key)) = (&settings.cert_path, &settings.key_path) {
            options = options.add_client_certificate(cert.clone(), key.clone()).require_tls(true);
        }
        Ok(Self { servers, options, settings: settings.clone() })
    }

    pub async fn open(self) -> anyhow::Result<Nats> {
        let (status_sender, status) = watch::channel(Status::default());
        let client = (self.options.name(env!("CARGO_PKG_NAME")))
            .retry_on_initial_connect()
            .ping_interval(Duration::from_secs(5))
            .reconnect_delay_callback(|attempt| match attempt {
                ..=1 => Duration::ZERO,
                _ => retry::get_backoff(attempt - 1),
            })
            .event_callback(move |event| {
                status_sender.send_modify(|status| status.apply_event(event));
                async {}
            })
            .connect(self.servers)
            .await?;
        let mut jetstream = jetstream::new(client.clone());
        jetstream.set_timeout(self.settings.timeout);
        let connection = Connection { client, jetstream, status, timeout: self.settings.timeout };
        Ok(Nats::new(Arc::new(connection), self.settings))
    }
}

#[derive(Default)]
struct Status {
    /// `None` until the first attempt to connect has ended.
    connection_state: Option<Result<(), String>>,
    /// The server's permission errors, which name the subject in quotes, and when each last came.
    denials: HashMap<String, Instant>,
}

impl Status {
    fn apply_event(&mut self, event: Event) {
        match event {
            Event::Connected => {
                *self = Self { connection_state: Some(Ok(())), denials: HashMap::new() }
            }
            Event::Disconnected | Event::ClientError(_) => {
                self.connection_state = Some(Err(event.to_string()))
            }
            Event::ServerError(ServerError::Other(text))
                if text.contains("Permissions Violation") =>
            {
                self.denials.retain(|_, at| at.elapsed() < DENIAL_LIFETIME);
                self.denials.insert(text, Instant::now());
            }
            _ => {}
        }
    }

    fn find_error(&self, subject_prefix: &str) -> Option<anyhow::Error> {
        if let Some(Err(reason)) = &self.connection_state {
            return Some(anyhow!("not connected to NATS: {reason}"));
        }
        let is_relevant = |text: &str| {
            // Without a subscription to its inbox, the client receives no reply to anything.
            text.contains("for Subscription") || text.contains(&format!("\"{subject_prefix}"))
        };
        let mut denials = self.denials.iter();
        let denial = denials.find(|(text, at)| at.elapsed() < DENIAL_LIFETIME && is_relevant(text));
        denial.map(|(text, _)| anyhow!("NATS refused: {text}"))
    }
}

pub struct Connection {
    pub client: Client,
    pub jetstream: jetstream::Context,
    status: watch::Receiver<Status>,
    timeout: Duration,
}

impl Connection {
    pub fn is_down(&self) -> bool {
        matches!(self.status.borrow().connection_state, Some(Err(_)))
    }

    /// Waits for the first attempt to connect. Fails while the connection is down, where the client
    /// would queue requests.
    pub async fn ensure_connected(&self) -> anyhow::Result<()> {
        let mut status = self.status.clone();
        let first_attempt =
            timeout(self.timeout, status.wait_for(|status| status.connection_state.is_some()))
                .await;
        match &first_attempt.context("connecting to NATS timed out")??.connection_state {
            Some(Err(reason)) => bail!("not connected to NATS: {reason}"),
            _ => Ok(()),
        }
    }

    /// Runs `request`, which publishes to a subject that starts with `subject_prefix`. It fails at
    /// once on a disconnection or a permission error, where the request would only time out.
    pub async fn guard_request<T>(
        &self,
        subject_prefix: &str,
        request: impl Future<Output = T>,
    ) -> anyhow::Result<T> {
        tokio::select! {
            biased;
            output = request => Ok(output),
            error = self.wait_for_error(subject_prefix) => Err(error),
        }
    }

    async fn wait_for_error(&self, subject_prefix: &str) -> anyhow::Error {
        let mut error = None;
        let mut status = self.status.clone();
        let has_error = |status: &Status| {
            error = status.find_error(subject_prefix);
            error.is_some()
        };
        _ = status.wait_for(has_error).await;
        error.unwrap_or_else(|| anyhow!("the connection to NATS is closed"))
    }

    /// Waits only briefly, because whatever is not sent is delivered again.
    pub async fn flush(&self) {
        if self.client.connection_state() == async_nats::connection::State::Connected {
            _ = timeout(FLUSH_TIMEOUT, self.client.flush()).await;
        }
    }
}
