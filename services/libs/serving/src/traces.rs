//! OpenTelemetry spans. A task's span id follows from its task id, and a span is sent only once it is over, so any
//! service can add to a task's trace, before or after a restart.

use std::{
    collections::HashMap,
    sync::OnceLock,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use opentelemetry::{
    InstrumentationScope, KeyValue,
    propagation::TextMapPropagator,
    trace::{SpanContext, SpanId, SpanKind, Status, TraceContextExt, TraceFlags, TraceId},
};
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::{
    Resource,
    propagation::TraceContextPropagator,
    trace::{BatchConfigBuilder, BatchSpanProcessor, SpanData, SpanProcessor},
};
use sha2::{Digest, Sha256};

static EXPORT: OnceLock<BatchSpanProcessor> = OnceLock::new();

pub fn start(endpoint: &str, service: &str) -> Result<()> {
    if !endpoint.is_empty() {
        let exporter =
            SpanExporter::builder().with_tonic().with_endpoint(endpoint).build().context("traces.endpoint")?;
        let config = BatchConfigBuilder::default().with_scheduled_delay(Duration::from_millis(500)).build();
        let mut export = BatchSpanProcessor::builder(exporter).with_batch_config(config).build();
        export.set_resource(&Resource::builder().with_service_name(format!("sidework-{service}")).build());
        let _ = EXPORT.set(export);
    }
    Ok(())
}

/// Where a new task's span goes. Both are in hex, and empty if there is none.
#[derive(Clone, Default)]
pub struct Place {
    pub trace_id: String,
    pub parent_span: String,
}

impl Place {
    /// Under the caller's span if it sent a `traceparent` header, and else at the root of a new trace.
    pub fn of_call(traceparent: Option<&str>) -> Place {
        if EXPORT.get().is_none() {
            return Place::default();
        }
        let headers: HashMap<_, _> =
            traceparent.map(|text| ("traceparent".to_owned(), text.to_owned())).into_iter().collect();
        match TraceContextPropagator::new().extract(&headers).span().span_context() {
            caller if !caller.is_valid() => Place { trace_id: sidework_proto::id::unique(), ..Place::default() },
            caller if !caller.is_sampled() => Place::default(),
            caller => Place { trace_id: caller.trace_id().to_string(), parent_span: caller.span_id().to_string() },
        }
    }

    pub fn under_task(trace_id: &str, task_id: &str) -> Place {
        let parent_span = if trace_id.is_empty() { String::new() } else { span_id(task_id).to_string() };
        Place { trace_id: trace_id.into(), parent_span }
    }

    /// Sends the span that `make` describes, if this place is traced.
    pub fn record(&self, make: impl FnOnce() -> Span) {
        let Some((export, Ok(trace_id))) = EXPORT.get().map(|export| (export, TraceId::from_hex(&self.trace_id)))
        else {
            return;
        };
        let span = make();
        let id = span_id(&span.task_id.unwrap_or_else(sidework_proto::id::unique));
        export.on_end(SpanData {
            span_context: SpanContext::new(trace_id, id, TraceFlags::SAMPLED, false, Default::default()),
            parent_span_id: SpanId::from_hex(&self.parent_span).unwrap_or(SpanId::INVALID),
            parent_span_is_remote: true,
            span_kind: SpanKind::Internal,
            name: span.name.into(),
            start_time: span.began,
            end_time: SystemTime::now(),
            attributes: span.attributes.into_iter().map(|(key, value)| KeyValue::new(key, value)).collect(),
            dropped_attributes_count: 0,
            events: Default::default(),
            links: Default::default(),
            status: if span.failed { Status::error("") } else { Status::Unset },
            instrumentation_scope: InstrumentationScope::builder("sidework").build(),
        });
    }
}

/// It ends now. It holds no command, prompt or output.
pub struct Span {
    pub name: String,
    /// Set for the task's own span.
    pub task_id: Option<String>,
    pub began: SystemTime,
    pub attributes: Vec<(&'static str, String)>,
    pub failed: bool,
}

fn span_id(name: &str) -> SpanId {
    SpanId::from_bytes(std::array::from_fn(|index| Sha256::digest(name)[index]))
}
