//! One flat JSON object a line, with the fields of the enclosing spans and the trace id.
//!
//! tracing-subscriber's own JSON format has no trace id and no lists, which the report needs.

use std::fmt::Debug;
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};

use opentelemetry::trace::TraceContextExt;
use serde::Serialize;
use serde_json::Value;
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Subscriber};
use tracing_appender::non_blocking::NonBlocking;
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::registry::LookupSpan;

/// Span fields that are for the trace exporter, or that the request's own line has.
const OMITTED_SPAN_PREFIXES: [&str; 2] = ["otel.", "http."];
const RESERVED_NAMES: [&str; 5] = ["timestamp", "level", "message", "trace_id", "span_id"];

pub struct JsonLines {
    stdout: NonBlocking,
    /// The report is the last line, whatever abandoned work has left to say.
    reported: AtomicBool,
}

impl JsonLines {
    pub fn new(stdout: NonBlocking) -> Self {
        Self { stdout, reported: AtomicBool::new(false) }
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for JsonLines {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        self.on_record(id, &Record::new(attributes.values()), context);
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, S>) {
        let mut recorded = Visitor(SpanFields::default());
        values.record(&mut recorded);
        let Visitor(SpanFields(recorded)) = recorded;
        if !recorded.is_empty()
            && let Some(span) = context.span(id)
        {
            let mut extensions = span.extensions_mut();
            let SpanFields(mut fields) = extensions.remove().unwrap_or_default();
            fields.retain(|(name, _)| recorded.iter().all(|(other, _)| other != name));
            fields.extend(recorded);
            extensions.insert(SpanFields(fields));
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let is_report = event.metadata().target() == "shutdown_report";
        let mut line = Line { bytes: Vec::with_capacity(512), is_report };
        line.add(
            "timestamp",
            chrono::Utc::now().to_rfc3339_opts(chrono::SecondsFormat::Micros, true),
        );
        line.add("level", event.metadata().level().as_str());
        let mut visitor = Visitor(line);
        event.record(&mut visitor);
        let Visitor(mut line) = visitor;

        // A name appears once: the event's field wins, and then the innermost span's.
        let mut span_names = Vec::new();
        for span in context.event_scope(event).into_iter().flatten() {
            for (name, value) in span.extensions().get().iter().flat_map(|&SpanFields(all)| all) {
                if event.metadata().fields().field(name).is_none() && !span_names.contains(name) {
                    span_names.push(name);
                    line.add(name, value);
                }
            }
        }
        opentelemetry::Context::map_current(|context| {
            let span = context.span();
            if span.span_context().is_valid() {
                line.add("trace_id", format_args!("{}", span.span_context().trace_id()));
                line.add("span_id", format_args!("{}", span.span_context().span_id()));
            }
        });
        line.bytes.extend_from_slice(b"}\n");
        if !self.reported.fetch_or(is_report, Ordering::AcqRel) {
            _ = self.stdout.clone().write_all(&line.bytes);
        }
    }
}

/// Where a [`Visitor`] puts fields.
trait FieldSink {
    fn add(&mut self, name: &'static str, value: impl Serialize);

    fn add_debug(&mut self, name: &'static str, value: &dyn Debug) {
        self.add(name, format_args!("{value:?}"));
    }
}

#[derive(Default)]
struct SpanFields(Vec<(&'static str, Value)>);

impl FieldSink for SpanFields {
    fn add(&mut self, name: &'static str, value: impl Serialize) {
        let is_omitted = OMITTED_SPAN_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
        if !is_omitted && !RESERVED_NAMES.contains(&name) {
            self.0.push((name, serde_json::to_value(value).unwrap_or_default()));
        }
    }
}

struct Line {
    bytes: Vec<u8>,
    is_report: bool,
}

impl FieldSink for Line {
    fn add(&mut self, name: &'static str, value: impl Serialize) {
        self.bytes.push(if self.bytes.is_empty() { b'{' } else { b',' });
        _ = serde_json::to_writer(&mut self.bytes, name);
        self.bytes.push(b':');
        _ = serde_json::to_writer(&mut self.bytes, &value);
    }

    fn add_debug(&mut self, name: &'static str, value: &dyn Debug) {
        if self.is_report && name == "report" {
            // Already a JSON object, whose fields become the line's.
            let object = format!("{value:?}");
            self.bytes.push(b',');
            self.bytes.extend_from_slice(&object.as_bytes()[1..object.len() - 1]);
        } else {
            self.add(name, format_args!("{value:?}"));
        }
    }
}

struct Visitor<T>(T);

impl<T: FieldSink> Visit for Visitor<T> {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.0.add_debug(field.name(), value);
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.add(field.name(), value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.0.add(field.name(), value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.0.add(field.name(), value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.0.add(field.name(), value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.0.add(field.name(), value);
    }
}
