//! The CloudEvent that both directions use, and its JSON format.

use std::borrow::Cow;
use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use axum::body::Bytes;
use base64::prelude::{BASE64_STANDARD, Engine};
use chrono::{DateTime, Utc};
use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::value::RawValue;

/// Limits the memory that a message of many small attributes takes once parsed.
const MAX_ATTRIBUTES: usize = 256;

/// A CloudEvent 1.0.
#[derive(Clone, Debug, Default, Serialize)]
#[serde(tag = "specversion", rename = "1.0")]
pub struct CloudEvent {
    pub id: String,
    pub source: String,
    #[serde(rename = "type")]
    pub event_type: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subject: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time: Option<DateTime<Utc>>,
    #[serde(rename = "datacontenttype", skip_serializing_if = "Option::is_none")]
    pub data_content_type: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traceparent: Option<String>,
    /// Every other attribute as text: `dataschema`, extensions, and a `time` that is not RFC 3339.
    #[serde(flatten)]
    pub extensions: BTreeMap<String, String>,
    #[serde(flatten)]
    pub data: Data,
}

/// An event's payload, which is parsed only on demand.
#[derive(Clone, Debug, Default)]
pub enum Data {
    #[default]
    Absent,
    Json(Box<RawValue>),
    Binary(Vec<u8>),
}

impl Data {
    /// Deserializes the payload from JSON. An absent one reads as `null`.
    pub fn parse<'a, T: Deserialize<'a>>(&'a self) -> serde_json::Result<T> {
        serde_json::from_slice(if matches!(self, Self::Absent) { b"null" } else { self.as_bytes() })
    }

    /// The JSON text, or the decoded bytes of `data_base64`.
    pub fn as_bytes(&self) -> &[u8] {
        match self {
            Self::Absent => &[],
            Self::Json(json) => json.get().as_bytes(),
            Self::Binary(bytes) => bytes,
        }
    }
}

impl Serialize for Data {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        match self {
            Self::Absent => {}
            Self::Json(json) => map.serialize_entry("data", json)?,
            Self::Binary(bytes) => {
                map.serialize_entry("data_base64", &BASE64_STANDARD.encode(bytes))?
            }
        }
        map.end()
    }
}

impl CloudEvent {
    /// Parses an event in structured mode.
    pub fn from_json(payload: &[u8]) -> anyhow::Result<Self> {
        let mut members: BTreeMap<String, &RawValue> = serde_json::from_slice(trim_bom(payload))?;
        members.retain(|_, value| value.get() != "null");
        let json_data = members.remove("data");
        ensure!(members.len() <= MAX_ATTRIBUTES, "it has over {MAX_ATTRIBUTES} attributes");
        let to_text = |(name, value): (String, &RawValue)| {
            (name, serde_json::from_str(value.get()).unwrap_or_else(|_| value.get().to_owned()))
        };
        let mut attributes: BTreeMap<String, String> = members.into_iter().map(to_text).collect();

        let data = match (json_data, attributes.remove("data_base64")) {
            (Some(json), _) => Data::Json(json.to_owned()),
            (None, Some(encoded)) => Data::Binary(
                BASE64_STANDARD.decode(encoded).context("`data_base64` is not base64")?,
            ),
            (None, None) => Data::Absent,
        };
        let time = attributes.get("time").and_then(|time| time.parse().ok());
        attributes.retain(|name, _| name != "specversion" && (name != "time" || time.is_none()));
        let mut take_required =
            |name| attributes.remove(name).with_context(|| format!("`{name}` is missing"));
        let id = take_required("id")?;
        // Every such event would count as a duplicate of the first.
        ensure!(!id.is_empty(), "`id` is empty");
        let event_type = take_required("type")?;
        ensure!(!event_type.is_empty(), "`type` is empty");
        Ok(Self {
            id,
            source: take_required("source")?,
            event_type,
            subject: attributes.remove("subject"),
            time,
            data_content_type: attributes.remove("datacontenttype"),
            traceparent: attributes.remove("traceparent"),
            extensions: attributes,
            data,
        })
    }

    /// Serializes the event in structured mode.
    pub fn to_json(&self) -> Bytes {
        const USUAL_ATTRIBUTE_BYTES: usize = 400;
        let mut json = Vec::with_capacity(self.data.as_bytes().len() + USUAL_ATTRIBUTE_BYTES);
        serde_json::to_writer(&mut json, self).expect("all keys are strings");
        json.into()
    }
}

/// Returns a message in binary mode, which has its attributes in headers that start with `prefix`,
/// as structured JSON. Returns any other message unchanged. Nothing is validated here, so that an
/// invalid event is parked together with its attributes.
pub fn convert_to_structured<'a>(
    headers: impl IntoIterator<Item = (&'a str, Cow<'a, str>)>,
    prefix: &str,
    body: Bytes,
) -> Bytes {
    #[derive(Serialize)]
    struct Structured {
        #[serde(flatten)]
        attributes: BTreeMap<String, String>,
        #[serde(flatten)]
        data: Data,
    }

    let mut attributes = BTreeMap::new();
    let mut content_type = None;
    for (name, value) in headers {
        let name = name.to_lowercase();
        if name == "content-type" {
            content_type = Some(value.into_owned());
        } else if let Some(attribute) = name.strip_prefix(prefix) {
            attributes.insert(attribute.to_owned(), value.into_owned());
        }
    }
    let content_type = content_type.or_else(|| attributes.remove("datacontenttype"));
    let media_type = content_type.as_deref().unwrap_or("application/json").to_lowercase();
    if attributes.is_empty() || media_type.starts_with("application/cloudevents") {
        return body;
    }
    attributes.extend(content_type.map(|value| ("datacontenttype".to_owned(), value)));
    let data = match serde_json::from_slice(trim_bom(&body)) {
        _ if body.is_empty() => Data::Absent,
        Ok(json) if media_type.contains("json") => Data::Json(json),
        _ => Data::Binary(body.into()),
    };
    serde_json::to_vec(&Structured { attributes, data }).expect("all keys are strings").into()
}

fn trim_bom(json: &[u8]) -> &[u8] {
    json.trim_prefix("\u{feff}".as_bytes())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn parse_binary(content_type: &str, body: &[u8]) -> CloudEvent {
        let headers = [
            ("CE-ID", "1"),
            ("ce-source", "/billing"),
            ("ce-type", "paid"),
            ("ce-time", "2027-01-08T10:00:00+01:00"),
            ("ce-tenant", "acme"),
            ("Content-Type", content_type),
        ];
        let headers = headers.map(|(name, value)| (name, value.into()));
        CloudEvent::from_json(&convert_to_structured(headers, "ce-", body.to_vec().into())).unwrap()
    }

    #[test]
    fn binary_mode_keeps_all_attributes_and_json_data() {
        let event =
            parse_binary("Application/JSON; charset=utf-8", "\u{feff}[2500]\r\n".as_bytes());
        assert_eq!(event.data.parse::<[i64; 1]>().unwrap(), [2500]);
        let expected = json!({
            "specversion": "1.0", "id": "1", "source": "/billing", "type": "paid",
            "time": "2027-01-08T09:00:00Z", "datacontenttype": "Application/JSON; charset=utf-8",
            "tenant": "acme", "data": [2500],
        });
        assert_eq!(serde_json::from_slice::<Value>(&event.to_json()).unwrap(), expected);
    }

    #[test]
    fn any_bytes_survive_binary_mode_and_data_base64() {
        let mut rng = fastrand::Rng::with_seed(6);
        for _ in 0..500 {
            let body: Vec<u8> = (0..rng.usize(..40)).map(|_| rng.u8(..)).collect();
            let event = parse_binary("application/octet-stream", &body);
            assert_eq!(CloudEvent::from_json(&event.to_json()).unwrap().data.as_bytes(), body);
        }
    }

    #[test]
    fn structured_content_type_takes_precedence_over_attribute_headers() {
        let body = br#"{"id":"2","source":"/","type":"t","subject":null,"time":"today","n":7}"#;
        let event = parse_binary("application/cloudevents+json; charset=utf-8", body);
        assert_eq!((event.id.as_str(), event.subject, event.time), ("2", None, None));
        assert_eq!(json!(event.extensions), json!({"n": "7", "time": "today"}));
    }

    #[test]
    fn invalid_event_error_names_the_attribute() {
        for (payload, expected) in [
            (r#"{"id":"1","type":"t"}"#, "`source` is missing"),
            (r#"{"id":"","source":"/","type":"t"}"#, "`id` is empty"),
            (
                r#"{"id":"1","source":"/","type":"t","data_base64":"?"}"#,
                "`data_base64` is not base64",
            ),
        ] {
            assert_eq!(
                CloudEvent::from_json(payload.as_bytes()).unwrap_err().to_string(),
                expected
            );
        }
    }
}
