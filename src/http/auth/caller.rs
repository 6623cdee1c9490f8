//! The verified claims, as a handler sees them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;
use serde_json::Value;

use super::{Claims, LEEWAY_SECONDS, Problem};

/// Take it as a handler's argument.
#[derive(Clone)]
pub struct Caller(Arc<Claims>);

impl Caller {
    pub(super) fn new(claims: Claims) -> anyhow::Result<Self> {
        let caller = Self(Arc::new(claims));
        let subject = caller.subject();
        ensure!(
            !subject.trim().is_empty()
                && subject.len() <= 255
                && !subject.contains(char::is_control),
            "`sub` must be text of 1 to 255 bytes with no control characters"
        );
        Ok(caller)
    }

    pub fn subject(&self) -> &str {
        self.claim("sub").as_str().unwrap_or_default()
    }

    /// Any claim of the token; `Null` if it has none of that name.
    pub fn claim(&self, name: &str) -> &Value {
        self.0.get(name).unwrap_or(&Value::Null)
    }

    /// Returns a 403 unless `scope` is in the claim `scope` (Keycloak, Auth0, Cognito), in `scp`
    /// (Entra, Okta) or in the array `roles` (Entra's app roles).
    pub fn require_scope(&self, scope: &str) -> Result<(), Problem> {
        let grants = |claim: &Value| match claim {
            Value::String(scopes) => scopes.split(' ').any(|granted| granted == scope),
            Value::Array(scopes) => scopes.iter().any(|granted| granted == scope),
            _ => false,
        };
        let has_role = self.claim("roles").is_array() && grants(self.claim("roles"));
        if grants(self.claim("scope")) || grants(self.claim("scp")) || has_role {
            return Ok(());
        }
        Err(Problem::new(StatusCode::FORBIDDEN, format!("The token lacks the scope `{scope}`.")))
    }

    pub fn expires_in(&self) -> Duration {
        let expiry = self.claim("exp").as_f64().unwrap_or_default() as u64;
        let now = jsonwebtoken::get_current_timestamp();
        Duration::from_secs(expiry.saturating_add(LEEWAY_SECONDS).saturating_sub(now))
    }
}

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        Ok(parts.extensions.get().cloned().context("a public route has no `Caller`")?)
    }
}
