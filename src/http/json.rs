//! JSON bodies, with errors that name the field.

use axum::body::Bytes;
use axum::extract::{FromRequest, Request};
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Problem;

/// Below this, an `f64` with no fraction is exactly the number that was written.
const MAX_EXACT_FLOAT: f64 = 1e15;

/// Use it in place of `axum::Json`.
pub struct Json<T>(pub T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for Json<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, state: &S) -> Result<Self, Problem> {
        let content_type =
            request.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
        let essence = content_type.and_then(|value| value.split(';').next()).unwrap_or_default();
        if !is_json_type(essence.trim()) {
            let detail = "Send the body with `Content-Type: application/json`.";
            return Err(Problem::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, detail));
        }
        let body = Bytes::from_request(request, state).await?;
        let body = body.trim_prefix("\u{feff}".as_bytes());
        serde_json::from_slice(body).or_else(|error| parse_leniently(body, &error)).map(Self)
    }
}

/// `application/json`, or a type built on it such as `application/merge-patch+json`.
fn is_json_type(essence: &str) -> bool {
    let Some((kind, subtype)) = essence.split_once('/') else { return false };
    let suffix = subtype.rsplit('+').next().unwrap_or(subtype);
    kind.eq_ignore_ascii_case("application") && suffix.eq_ignore_ascii_case("json")
}

/// JSON Schema counts `2.0` as an integer and serde does not, so a body that failed with `error` is
/// tried again with such numbers rewritten.
fn parse_leniently<T: DeserializeOwned>(
    body: &[u8],
    error: &serde_json::Error,
) -> Result<T, Problem> {
    // A `Value` would keep only the last of the two.
    if !error.to_string().starts_with("duplicate field")
        && let Ok(mut value) = serde_json::from_slice(body)
        && convert_whole_floats(&mut value)
    {
        let body = serde_json::to_vec(&value)?;
        return serde_json::from_slice(&body).map_err(|error| explain::<T>(&body, &error));
    }
    Err(explain::<T>(body, error))
}

/// Returns whether it converted any.
fn convert_whole_floats(value: &mut Value) -> bool {
    let convert_next = |has_converted, child| convert_whole_floats(child) | has_converted;
    match value {
        Value::Array(items) => items.iter_mut().fold(false, convert_next),
        Value::Object(fields) => fields.values_mut().fold(false, convert_next),
        Value::Number(number) if number.is_f64() => {
            let whole = number.as_f64().filter(|n| n.fract() == 0.0 && n.abs() < MAX_EXACT_FLOAT);
            whole.map(|whole| *number = (whole as i64).into()).is_some()
        }
        _ => false,
    }
}

/// Parses again to find the field, so that only bad bodies pay for tracking it.
fn explain<T: DeserializeOwned>(body: &[u8], error: &serde_json::Error) -> Problem {
    if !error.is_data() {
        let detail = format!("The body is not JSON in UTF-8: {error}.");
        return Problem::new(StatusCode::BAD_REQUEST, detail);
    }
    let mut parser = serde_json::Deserializer::from_slice(body);
    let path = serde_path_to_error::deserialize::<_, T>(&mut parser).err();
    let path = path.map(|error| error.path().to_string()).unwrap_or_default();
    let message = error.to_string();
    let missing = message.strip_prefix("missing field `").and_then(|rest| rest.split('`').next());
    let field = format!("{path:.200}.{}", missing.unwrap_or_default());
    Problem::invalid(field.trim_matches('.'), format!("{message:.300}."))
}

impl<T: Serialize> IntoResponse for Json<T> {
    fn into_response(self) -> Response {
        let json = serde_json::to_vec(&self.0).map_err(Problem::from);
        let content_type = [(CONTENT_TYPE, HeaderValue::from_static("application/json"))];
        // A boxed slice has no spare capacity, which the memory budgets would not see.
        json.map(|json| (content_type, Bytes::from(json.into_boxed_slice()))).into_response()
    }
}
