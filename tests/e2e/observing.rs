//! Metrics, JSON logs, traces and the health command.

use std::sync::{Arc, Mutex};

use opentelemetry_proto::tonic::{
    collector::trace::v1::{trace_service_server::*, *},
    trace::v1::Span,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::prelude::*;

async fn scrape(server: &Server) -> String {
    let (mut stream, mut page) =
        (tokio::net::TcpStream::connect(server.logged("metrics")).await.unwrap(), String::new());
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await.unwrap();
    stream.read_to_string(&mut page).await.unwrap();
    page
}

#[tokio::test]
async fn metrics_count_tasks_calls_and_runners() {
    assert_has!(
        Server::prepare("[metrics]\nlisten = '0.0.0.0:0'").cli(&["serve", "--listen", "none"]).await.2,
        "metrics.private_network"
    );
    let (server, _provider) = scripted_with("openai", "[metrics]\nlisten = '127.0.0.1:0'", |_| Say::text("done")).await;
    let task_id = server.spawn(shell("sleep 600")).await.task_id;
    assert_has!(scrape(&server).await, r#"sidework_tasks_active{tenant="local",kind="process"} 1"#);
    server.stop(&task_id).await;
    server.try_run(shell("")).await.unwrap_err();
    let tokens = server.run(agent("", "go")).await.0.agent().unwrap().usage.unwrap().input_tokens;
    assert_has!(
        scrape(&server).await,
        r#"sidework_tasks_active{tenant="local",kind="process"} 0"#,
        r#"sidework_tasks_started_total{tenant="local",kind="agent"} 1"#,
        r#"sidework_tasks_ended_total{tenant="local",kind="process",status="killed"} 1"#,
        r#"sidework_task_duration_seconds_count{kind="process"} 1"#,
        r#"sidework_calls_total{call="start_task",reason="INVALID_ARGUMENT"} 1"#,
        r#"sidework_call_duration_seconds_bucket{call="stop_task",le="+Inf"} 1"#,
        r#"sidework_runners{tenant="local",state="connected"} 1"#,
        format!("sidework_model_tokens_total{{tenant=\"local\",direction=\"input\"}} {tokens}\n"),
    );
}

#[tokio::test]
async fn logs_can_be_json_and_health_follows_the_services() {
    let mut server = Server::prepare("[log]\nformat = 'json'");
    server.env.push(("SIDEWORK_LOG".into(), "debug".into()));
    assert_eq!(server.cli(&["health"]).await.0, 1);
    let task_id = server.cli(&["start", "true"]).await.1;
    let log = || std::fs::read_to_string(server.state.join("server.log")).unwrap();
    let log = eventually(async || log(), |log| log.contains("a task has ended") && log.ends_with('\n')).await;
    let lines: Vec<serde_json::Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().any(|line| line["task_id"] == task_id.trim() && line["status"] == "completed"), "{log}");
    eventually(async || server.cli(&["health"]).await.0, |code| *code == 0).await;
    server.cli(&["shutdown"]).await;
    assert_eq!(server.cli(&["health"]).await.0, 1);
}

/// Each span with the name of the service that sent it.
#[derive(Clone, Default)]
struct Collector(Arc<Mutex<Vec<(String, Span)>>>);

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: tonic::Request<ExportTraceServiceRequest>,
    ) -> tonic::Result<tonic::Response<ExportTraceServiceResponse>> {
        for batch in request.into_inner().resource_spans {
            let service = ["coordinator", "runner", "subagent"]
                .into_iter()
                .find(|name| format!("{:?}", batch.resource).contains(&format!("sidework-{name}")));
            let spans = batch.scope_spans.into_iter().flat_map(|scope| scope.spans);
            self.0.lock().unwrap().extend(spans.map(|span| (service.unwrap().into(), span)));
        }
        Ok(ExportTraceServiceResponse::default().into())
    }
}

#[tokio::test]
async fn one_trace_follows_a_task_through_the_three_services() {
    let (collector, incoming) =
        (Collector::default(), tonic::transport::server::TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap());
    let settings = format!("[traces]\nendpoint = 'http://{}'", incoming.local_addr().unwrap());
    tokio::spawn(
        tonic::transport::Server::builder().serve_with_incoming(TraceServiceServer::new(collector.clone()), incoming),
    );
    let (server, _provider) = scripted_with("openai", &settings, |seen| {
        if seen.step() == 0 { Say::bash("echo private") } else { Say::text("done") }
    })
    .await;
    for (start, sampled, trace_id) in
        [(shell("true"), "00", String::new()), (agent("", "private"), "01", "ab".repeat(16))]
    {
        let mut request = tonic::Request::new(start);
        let parent = format!("00-{}-{}-{sampled}", "ab".repeat(16), "cd".repeat(8));
        request.metadata_mut().insert("traceparent", parent.parse().unwrap());
        assert_eq!(
            server.client.tasks().start_task(request).await.unwrap().into_inner().task.unwrap().trace_id,
            trace_id
        );
    }
    let spans = eventually(async || collector.0.lock().unwrap().clone(), |spans| spans.len() >= 6).await;
    let parent = |span: &Span| match spans.iter().find(|(_, other)| other.span_id == span.parent_span_id) {
        Some((_, parent)) => parent.name.clone(),
        None => format!("{:x?}", &span.parent_span_id[..1]),
    };
    let mut tree: Vec<_> =
        spans.iter().map(|(service, span)| format!("{} > {} ({service})", parent(span), span.name)).collect();
    tree.sort();
    let expected = [
        "[cd] > task agent (coordinator)",
        "task agent > ask model (subagent)",
        "task agent > ask model (subagent)",
        "task agent > run turn (subagent)",
        "task agent > task process (coordinator)",
        "task process > run command (runner)",
    ];
    assert_eq!(tree, expected);
    assert!(spans.iter().all(|(_, span)| span.trace_id == [0xab; 16]) && !format!("{spans:?}").contains("private"));
}
