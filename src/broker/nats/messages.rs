//! Fetches a message by its stream sequence, and converts NATS messages to deliveries.

use std::borrow::Cow;

use anyhow::Context as _;
use async_nats::jetstream::response::Response;
use async_nats::jetstream::stream::RawMessage;
use async_nats::jetstream::{self, Context, ErrorCode};
use axum::body::Bytes;
use base64::prelude::{BASE64_STANDARD, Engine};
use chrono::{DateTime, Utc};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::json;

use crate::broker::{Delivery, Position, convert_to_structured};

/// Stands for the one stream, and differs from every Kafka partition.
pub const PARTITION: i32 = -1;

/// Returns the first message at or after `sequence` that matches `filter`.
///
/// The client's own method fails on a header that is not UTF-8, which would block the topic.
pub async fn fetch_next_message(
    jetstream: Context,
    stream_name: String,
    filter: String,
    sequence: i64,
) -> anyhow::Result<Option<Delivery>> {
    #[derive(Deserialize)]
    struct Found {
        message: RawMessage,
    }

    let request = json!({"seq": sequence, "next_by_subj": filter});
    let message = match jetstream.request(format!("STREAM.MSG.GET.{stream_name}"), &request).await?
    {
        Response::Ok(Found { message }) => message,
        Response::Err { error } if error.error_code() == ErrorCode::NO_MESSAGE_FOUND => {
            return Ok(None);
        }
        Response::Err { error } => {
            return Err(error)
                .with_context(|| format!("fetching the message with sequence {sequence}"));
        }
    };
    let header_block = BASE64_STANDARD.decode(message.headers.unwrap_or_default())?;
    let header_block = String::from_utf8_lossy_owned(header_block);
    let headers = header_block.lines().filter_map(|line| line.split_once(':'));
    let body = BASE64_STANDARD.decode(message.payload)?.into();
    Ok(Some(build_delivery(message.sequence, message.time.unix_timestamp_nanos(), headers, body)))
}

/// Converts a message that a consumer delivered.
pub fn convert_message(message: &jetstream::Message) -> anyhow::Result<Delivery> {
    let info = message.info().map_err(anyhow::Error::from_boxed)?;
    let headers = message.headers.iter().flat_map(|headers| headers.iter());
    let headers =
        headers.filter_map(|(name, values)| Some((name.as_ref(), values.last()?.as_str())));
    let published_at = info.published.unix_timestamp_nanos();
    Ok(build_delivery(info.stream_sequence, published_at, headers, message.payload.clone()))
}

fn build_delivery<'a>(
    sequence: u64,
    unix_nanoseconds: i128,
    headers: impl Iterator<Item = (&'a str, &'a str)>,
    body: Bytes,
) -> Delivery {
    // The CloudEvents binding for NATS percent-encodes header values.
    let decode =
        |value: &'a str| -> Cow<'a, str> { percent_decode_str(value.trim()).decode_utf8_lossy() };
    let published_at = convert_time(unix_nanoseconds);
    Delivery {
        position: Position { partition: PARTITION, offset: sequence as i64, published_at },
        payload: convert_to_structured(
            headers.map(|(name, value)| (name, decode(value))),
            "ce-",
            body,
        ),
    }
}

/// Truncates to microseconds, which is what Postgres stores.
pub fn convert_time(unix_nanoseconds: i128) -> DateTime<Utc> {
    DateTime::from_timestamp_micros((unix_nanoseconds / 1000) as i64).unwrap_or_default()
}
