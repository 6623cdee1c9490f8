//! Finding and creating streams and durable consumers.

use anyhow::{Context as _, bail, ensure};
use async_nats::jetstream::context::{
    ConsumerInfoErrorKind, CreateStreamErrorKind, GetStreamByNameErrorKind,
};
use async_nats::jetstream::stream::{self, RetentionPolicy, Stream};
use async_nats::jetstream::{Context, ErrorCode, consumer};
use futures_util::TryStreamExt;

use crate::broker::{Settings, Source};

#[derive(Clone, Copy, PartialEq)]
pub enum Retention {
    /// The stream stores what it acknowledges.
    Unconditional,
    /// The stream acknowledges every message, and stores only those that match a consumer.
    Interest,
}

/// The subject filter that selects all events of `topic`.
pub fn get_topic_filter(topic: &str) -> String {
    format!("{topic}.>")
}

/// The name under which a stream is created for the outgoing `topic`.
pub fn get_outgoing_stream_name<'a>(settings: &'a Settings, topic: &'a str) -> &'a str {
    settings.stream.as_deref().filter(|_| topic == settings.topic).unwrap_or(topic)
}

/// Returns a stream whose subjects overlap `subject`.
pub async fn find_stream(jetstream: &Context, subject: &str) -> anyhow::Result<Option<Stream>> {
    match jetstream.stream_by_subject(subject).await {
        Ok(name) => Ok(Some(jetstream.get_stream(name).await?)),
        Err(error) if error.kind() == GetStreamByNameErrorKind::NotFound => Ok(None),
        Err(error) => Err(error).context("querying JetStream, which the server must have enabled"),
    }
}

/// Creates a stream without limits, with 3 replicas on a cluster (2 on a cluster of two servers).
pub async fn create_stream(jetstream: &Context, topic: &str, name: &str) -> anyhow::Result<Stream> {
    let mut config = stream::Config {
        name: name.replace('.', "_"),
        subjects: vec![get_topic_filter(topic)],
        num_replicas: 3,
        ..Default::default()
    };
    loop {
        let error = match jetstream.create_stream(config.clone()).await {
            Ok(stream) => return Ok(stream),
            Err(error) => error,
        };
        let code = match error.kind() {
            CreateStreamErrorKind::JetStream(response) => Some(response.error_code()),
            _ => None,
        };
        config.num_replicas = match (config.num_replicas, code) {
            (3, Some(ErrorCode::STREAM_REPLICAS_NOT_SUPPORTED)) => 1,
            (3, Some(ErrorCode::CLUSTER_NO_PEERS | ErrorCode::INSUFFICIENT_RESOURCES)) => 2,
            _ => return Err(error).with_context(|| format!("creating the stream {}", config.name)),
        };
    }
}

/// Finds the stream for `subject`, or creates it under `name`. Fails if it would drop `subject`.
pub async fn prepare_subject(
    jetstream: &Context,
    topic: &str,
    name: &str,
    subject: &str,
) -> anyhow::Result<Retention> {
    let stream = match find_stream(jetstream, subject).await? {
        Some(stream) => stream,
        None => create_stream(jetstream, topic, name).await?,
    };
    verify_retention(&stream, subject).await
}

/// Fails if `stream` has interest retention, and no consumer's filter overlaps `subject`.
pub async fn verify_retention(stream: &Stream, subject: &str) -> anyhow::Result<Retention> {
    let config = &stream.cached_info().config;
    if config.retention != RetentionPolicy::Interest {
        return Ok(Retention::Unconditional);
    }
    let mut consumers = stream.consumers();
    while let Some(consumer) = consumers.try_next().await? {
        if list_filters(&consumer.config).any(|filter| do_subjects_overlap(filter, subject)) {
            return Ok(Retention::Interest);
        }
    }
    bail!(
        "the stream {} has interest retention and no consumer for {subject}, so it would drop events",
        config.name
    )
}

fn list_filters(config: &consumer::Config) -> impl Iterator<Item = &str> {
    let single = match config.filter_subject.as_str() {
        "" => config.filter_subjects.is_empty().then_some(">"),
        filter => Some(filter),
    };
    config.filter_subjects.iter().map(String::as_str).chain(single)
}

fn do_subjects_overlap(left: &str, right: &str) -> bool {
    let (mut left, mut right) = (left.split('.'), right.split('.'));
    loop {
        match (left.next(), right.next()) {
            (None, None) | (Some(">"), Some(_)) | (Some(_), Some(">")) => return true,
            (Some(a), Some(b)) if a == b || a == "*" || b == "*" => {}
            _ => return false,
        }
    }
}

/// Whether `stream` could store messages under `topic` itself, as opposed to `topic.TYPE`.
pub fn can_store_bare_topic(stream: &Stream, topic: &str) -> bool {
    stream.cached_info().config.subjects.iter().any(|subject| do_subjects_overlap(subject, topic))
}

/// Fails if `topic` is the full subject of the stream's messages, so that its filter matches none.
pub async fn verify_topic_is_prefix(stream: &Stream, topic: &str) -> anyhow::Result<()> {
    if can_store_bare_topic(stream, topic) {
        let has_messages = async |filter| {
            anyhow::Ok(stream.info_with_subjects(filter).await?.try_next().await?.is_some())
        };
        let filter = get_topic_filter(topic);
        ensure!(
            !has_messages(topic.to_owned()).await? || has_messages(filter.clone()).await?,
            "{topic} is a subject of the stream {}, not a topic: no message matches {filter}. \
             Leave the event type out of the topic",
            stream.cached_info().config.name
        );
    }
    Ok(())
}

/// Returns the name of the durable consumer for `source`, and its state if it exists.
///
/// A consumer keeps its position when its filter changes, which would skip the new topic's earlier
/// messages. So a topic gets a consumer of its own unless the one named `group` reads it already.
pub async fn find_consumer(
    stream: &Stream,
    source: &Source,
    group: &str,
) -> anyhow::Result<(String, Option<consumer::Info>)> {
    let filter = get_topic_filter(&source.topic);
    let is_whole_stream = stream.cached_info().config.subjects == [filter.as_str()];
    let reads_topic = |info: &consumer::Info| {
        list_filters(&info.config).all(|own| own == filter || (own == ">" && is_whole_stream))
    };
    let get_info = async |name: &str| match stream.consumer_info(name).await {
        Ok(info) => Ok(Some(info)),
        Err(error) if error.kind() == ConsumerInfoErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    };

    let group_name = group.replace('.', "_");
    let group_info = get_info(&group_name).await?;
    if group_info.as_ref().is_some_and(reads_topic) {
        return Ok((group_name, group_info));
    }
    let topic_name = format!("{group}_{}", source.topic).replace('.', "_");
    let topic_info = get_info(&topic_name).await?;
    ensure!(
        topic_info.as_ref().is_none_or(reads_topic),
        "the consumer {topic_name} exists with a filter other than {filter}"
    );
    if source.is_default && group_info.is_none() && topic_info.is_none() {
        return Ok((group_name, None));
    }
    Ok((topic_name, topic_info))
}

#[cfg(test)]
mod tests {
    use super::do_subjects_overlap;

    #[test]
    fn subjects_overlap_by_nats_wildcard_rules() {
        for (left, right, expected) in [
            ("a.b", "a.b", true),
            ("a.*", "a.b", true),
            ("a.>", "a.b.c", true),
            ("*.b.c", "a.>", true),
            ("a.>", "a", false),
            ("a.*", "a.b.c", false),
            ("a.b", "a.c", false),
        ] {
            assert_eq!(do_subjects_overlap(left, right), expected, "{left} and {right}");
            assert_eq!(do_subjects_overlap(right, left), expected, "{right} and {left}");
        }
    }
}
