//! What an operator sees from outside: Prometheus metrics, and each task's span and log line.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, OnceLock},
    time::{Duration, Instant, SystemTime},
};

use axum::{Router, http::StatusCode, routing::get};
use metrics::{counter, gauge, histogram};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use parking_lot::Mutex;
use sidework_proto::{
    Error, Result, time,
    v1::{TaskStatus, Usage},
};
use sidework_serving::traces::{Place, Span};

use crate::{
    Coordinator,
    kinds::{self, Executor},
    ledger::task_row::TaskRow,
};

static METRICS: OnceLock<PrometheusHandle> = OnceLock::new();
const SECONDS: [f64; 13] = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 5.0, 30.0, 120.0, 600.0, 3600.0];

/// Hosts name their own kinds, so those share one label.
fn kind_label(kind: &str) -> String {
    if kinds::executor(kind) == Executor::Host { "external" } else { kind }.into()
}

pub fn call_answered(call: &'static str, began: Instant, error: Option<&Error>) {
    if METRICS.get().is_some() {
        counter!("sidework_calls_total", "call" => call, "reason" => error.map_or("OK", |error| error.reason.as_str()))
            .increment(1);
        histogram!("sidework_call_duration_seconds", "call" => call).record(began.elapsed());
    }
}

pub fn task_started(row: &TaskRow) {
    if METRICS.get().is_some() {
        counter!("sidework_tasks_started_total", "tenant" => row.session.tenant().to_owned(), "kind" => kind_label(&row.task.kind)).increment(1);
    }
}

pub fn task_ended(row: &TaskRow) {
    let (tenant, status) = (row.session.tenant(), row.status());
    tracing::debug!(
        task_id = row.id(),
        tenant,
        status = status.word(),
        trace_id = row.task.trace_id,
        "a task has ended"
    );
    let began = SystemTime::UNIX_EPOCH + time::span(row.task.started_at.as_ref().map_or(0, time::instant));
    if METRICS.get().is_some() {
        let kind = kind_label(&row.task.kind);
        histogram!("sidework_task_duration_seconds", "kind" => kind.clone())
            .record(began.elapsed().unwrap_or_default());
        counter!("sidework_tasks_ended_total", "tenant" => tenant.to_owned(), "kind" => kind, "status" => status.word()).increment(1);
    }
    let attributes = [
        ("sidework.task_id", row.id()),
        ("sidework.tenant", tenant),
        ("sidework.session_id", row.session.id()),
        ("sidework.status", status.word()),
    ];
    Place { trace_id: row.task.trace_id.clone(), parent_span: row.facts.parent_span.clone() }.record(|| Span {
        name: format!("task {}", kind_label(&row.task.kind)),
        task_id: Some(row.id().into()),
        began,
        attributes: attributes.map(|(key, value)| (key, value.into())).into(),
        failed: status != TaskStatus::Completed,
    });
}

pub fn tokens_used(tenant: &str, step: Usage) {
    for (direction, tokens) in [("input", step.input_tokens), ("output", step.output_tokens)] {
        counter!("sidework_model_tokens_total", "tenant" => tenant.to_owned(), "direction" => direction)
            .increment(tokens.max(0) as u64);
    }
}

/// A gauge's name and tenant, and its other label.
type Series = (&'static str, String, &'static str, String);

/// The gauges come from the store, so every replica gives those of the whole deployment.
async fn scrape(coordinator: &Arc<Coordinator>, shown: &Mutex<HashSet<Series>>) -> Result<()> {
    let read = coordinator.transact(|ledger| {
        let runners = ledger.list_runners("")?;
        Ok((ledger.count_active()?, ledger.describe_runners(&runners)?))
    });
    let (tasks, runners) = read.await?;
    let tasks = tasks
        .into_iter()
        .map(|(tenant, kind, count)| (("sidework_tasks_active", tenant, "kind", kind_label(&kind)), count));
    let runners = runners
        .into_iter()
        .map(|runner| (("sidework_runners", runner.tenant.clone(), "state", runner.state().word().into()), 1));
    // One that has fallen to nothing must not keep its last value.
    let mut values: HashMap<Series, i64> = shown.lock().iter().map(|series| (series.clone(), 0)).collect();
    tasks.chain(runners).for_each(|(series, count)| *values.entry(series).or_default() += count);
    shown.lock().extend(values.keys().cloned());
    for ((name, tenant, key, label), value) in values {
        gauge!(name, "tenant" => tenant, key => label).set(value as f64);
    }
    Ok(())
}

pub fn serve_metrics(coordinator: &Arc<Coordinator>, listener: std::net::TcpListener) -> anyhow::Result<()> {
    let handle = PrometheusBuilder::new().set_buckets(&SECONDS)?.install_recorder()?;
    let (handle, coordinator, shown) =
        (METRICS.get_or_init(|| handle), coordinator.clone(), Arc::new(Mutex::default()));
    let page = async move || match scrape(&coordinator, &shown).await {
        Ok(()) => (StatusCode::OK, handle.render()),
        Err(error) => (StatusCode::SERVICE_UNAVAILABLE, error.to_string()),
    };
    listener.set_nonblocking(true)?;
    tracing::info!(metrics = %listener.local_addr()?, "serving metrics");
    tokio::spawn(
        axum::serve(tokio::net::TcpListener::from_std(listener)?, Router::new().route("/metrics", get(page)))
            .into_future(),
    );
    // Samples pile up until they are folded into buckets, whether or not anybody scrapes.
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(10)).await;
            handle.run_upkeep();
        }
    });
    Ok(())
}
