//! Who is calling: bearer tokens, checked against a provider's keys or a shared secret.

mod caller;
mod jwk;
mod jwks;
mod token_type;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::AUTHORIZATION;
use axum::middleware::Next;
use axum::response::Response;
pub use caller::Caller;
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey, EncodingKey, Header, Validation};
pub use jwks::Provider;
use serde::{Deserialize, Serialize};

use super::Problem;
use crate::secret::Secret;

/// How far the issuer's clock may be from ours.
const LEEWAY_SECONDS: u64 = 30;

type Claims = serde_json::Map<String, serde_json::Value>;

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub jwks_url: Option<Secret>,
    pub hmac_secret: Option<Secret>,
    pub issuer: String,
    pub audience: String,
}

impl Settings {
    pub fn validate(&self) -> anyhow::Result<()> {
        ensure!(
            self.jwks_url.is_some() || self.hmac_secret.is_some(),
            "APP_AUTH__JWKS_URL (your provider's keys) or APP_AUTH__HMAC_SECRET (32 bytes or more) \
             is required"
        );
        if let Some(secret) = &self.hmac_secret {
            let length = secret.expose().len();
            ensure!(length >= 32, "APP_AUTH__HMAC_SECRET has {length} bytes and needs 32 or more");
        }
        if let Some(url) = &self.jwks_url {
            let url = url::Url::parse(url.expose());
            let is_http = url.is_ok_and(|url| matches!(url.scheme(), "http" | "https"));
            ensure!(is_http, "APP_AUTH__JWKS_URL must be an https:// or http:// URL");
        }
        ensure!(!self.issuer.is_empty(), "APP_AUTH__ISSUER is required: the tokens' `iss`");
        ensure!(!self.audience.is_empty(), "APP_AUTH__AUDIENCE is required: the tokens' `aud`");
        Ok(())
    }

    /// Signs a token with the shared secret.
    pub fn sign(&self, subject: &str, scope: &str, life: Duration) -> anyhow::Result<String> {
        let secret = self.hmac_secret.as_ref().context("APP_AUTH__HMAC_SECRET is required")?;
        let claims = serde_json::json!({
            "iss": self.issuer,
            "aud": self.audience,
            "sub": subject,
            "scope": scope,
            "exp": jsonwebtoken::get_current_timestamp().saturating_add(life.as_secs()),
        });
        let key = EncodingKey::from_secret(secret.expose().as_bytes())?;
        Ok(jsonwebtoken::encode(&Header::new(Algorithm::HS256), &claims, &key)?)
    }
}

pub struct Verifier {
    secret: Option<DecodingKey>,
    pub provider: Option<Arc<Provider>>,
    audience: String,
    /// One for each algorithm family, because a `Validation` cannot mix families.
    validations: [Validation; 4],
}

impl Verifier {
    pub fn new(settings: &Settings) -> anyhow::Result<Self> {
        use AlgorithmFamily::{Ec, Ed, Hmac, Rsa};
        let validations = [Hmac, Rsa, Ec, Ed].map(|family| {
            let mut validation = Validation::new_for_family(family);
            validation.set_issuer(&[&settings.issuer]);
            validation.set_audience(&[&settings.audience]);
            // `check_missing_audience` handles a token without `aud`.
            validation.set_required_spec_claims(&["iss", "sub", "exp"]);
            validation.validate_nbf = true;
            validation.leeway = LEEWAY_SECONDS;
            validation
        });
        let secret = settings.hmac_secret.as_ref();
        let secret = secret.map(|secret| DecodingKey::from_secret(secret.expose().as_bytes()));
        let provider = settings.jwks_url.clone().map(Provider::new);
        Ok(Self {
            secret: secret.transpose()?,
            provider: provider.transpose()?.map(Arc::new),
            audience: settings.audience.clone(),
            validations,
        })
    }

    /// Each error has its whole cause in the outermost message, which is what gets logged.
    async fn verify(&self, request: &axum::http::HeaderMap) -> anyhow::Result<Caller> {
        let value = request.get(AUTHORIZATION).context("no Authorization header")?;
        let token = match value.to_str().unwrap_or_default().split_once(' ') {
            Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => token.trim(),
            _ => bail!("the Authorization header is not `Bearer TOKEN`"),
        };
        let header = jsonwebtoken::decode_header(token)
            .map_err(|error| anyhow!("not a supported JWT: {error}"))?;
        let caller = Caller::new(self.decode_token(token, &header).await?)?;
        token_type::require_access_token(&header, &caller)?;
        self.check_missing_audience(&caller)?;
        Ok(caller)
    }

    async fn decode_token(&self, token: &str, header: &Header) -> anyhow::Result<Claims> {
        let algorithm = header.alg;
        let validation = self.validations.iter().find(|each| each.algorithms.contains(&algorithm));
        // The secret is only for HS256 and the provider's keys are never for HMAC, so a public key
        // cannot be used as a secret.
        match (validation, &self.secret, &self.provider) {
            (Some(validation), Some(secret), _) if algorithm == Algorithm::HS256 => {
                Ok(jsonwebtoken::decode(token, secret, validation)?.claims)
            }
            (Some(validation), _, Some(provider))
                if algorithm.family() != AlgorithmFamily::Hmac =>
            {
                provider.decode_token(token, header, validation).await
            }
            _ => bail!("the algorithm {algorithm:?} is not accepted"),
        }
    }

    /// Only Cognito's access tokens may omit `aud`. Their `client_id` must then be the audience.
    fn check_missing_audience(&self, caller: &Caller) -> anyhow::Result<()> {
        if caller.claim("aud").is_null() {
            ensure!(caller.claim("token_use") == "access", "the claim `aud` is missing");
            let client_id = caller.claim("client_id");
            ensure!(
                *client_id == self.audience,
                "the claim `aud` is missing, and `client_id` {client_id} is not APP_AUTH__AUDIENCE"
            );
        }
        Ok(())
    }
}

pub(super) async fn authenticate(
    State(verifier): State<Arc<Verifier>>,
    mut request: Request,
    next: Next,
) -> Result<Response, Problem> {
    let caller = verifier.verify(request.headers()).await.map_err(|error| {
        Problem::new(StatusCode::UNAUTHORIZED, "A valid bearer token is required.")
            .because(format_args!("token refused: {:.200}", error.to_string()))
    })?;
    if let Some(client) = request.extensions().get::<super::server::Client>() {
        client.set_owner(super::get_caller_key(Some(&caller)));
    }
    request.extensions_mut().insert(caller);
    Ok(next.run(request).await)
}
