//! The server itself: its processes, its addresses and who may use them.

use std::os::unix::fs::PermissionsExt;

use sidework_client::{Client, Target};
use sidework_proto::transport::unix_channel;
use tonic::transport::{Channel, Endpoint};
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};

use crate::prelude::*;

macro_rules! reflect {
    ($version:ident, $channel:expr) => {
        reflect!($version, $channel, ListServices(""))
    };
    ($version:ident, $channel:expr, $question:ident($about:expr)) => {{
        use tonic_reflection::pb::$version::{server_reflection_request::MessageRequest, *};
        let request = ServerReflectionRequest {
            host: String::new(),
            message_request: Some(MessageRequest::$question($about.into())),
        };
        let mut client = server_reflection_client::ServerReflectionClient::new($channel.clone());
        match client.server_reflection_info(futures::stream::iter([request])).await {
            Ok(answers) => format!("{:?}", answers.into_inner().message().await.unwrap()),
            Err(status) => status.to_string(),
        }
    }};
}

async fn health(channel: &Channel) -> ServingStatus {
    HealthClient::new(channel.clone()).check(HealthCheckRequest::default()).await.unwrap().into_inner().status()
}

#[tokio::test]
async fn three_private_services_have_health_and_reflection_even_on_a_long_path() {
    let mut server = Server::prepare("");
    server.state = server.root.join("long-".repeat(40)).join("state");
    let server = server.launched().await;
    assert_eq!(server.cli(&["run", "echo hello"]).await, (0, "hello\n".into(), "".into()));
    let mode = |name: &str| std::fs::metadata(server.state.join(name)).unwrap().permissions().mode() & 0o777;
    assert_eq!((mode(""), mode("token")), (0o700, 0o600));
    for (name, service) in [
        ("sidework", "sidework.v1.TaskService"),
        ("coordinator", "WorkerService"),
        ("runner", "RunnerService"),
        ("subagent", "SubagentService"),
    ] {
        let channel = unix_channel(server.state.join(format!("{name}.sock")));
        assert_eq!((mode(&format!("{name}.sock")), health(&channel).await), (0o600, ServingStatus::Serving));
        assert_has!(reflect!(v1, channel), service);
        assert_has!(reflect!(v1alpha, channel), service);
        assert_has!(reflect!(v1, channel, FileContainingSymbol("google.rpc.ErrorInfo")), "FileDescriptorResponse");
    }
}

#[tokio::test]
async fn tcp_needs_the_token_for_all_but_health() {
    let server = Server::start().await;
    let bare = Endpoint::from_shared(format!("http://{}", server.address)).unwrap().connect().await.unwrap();
    assert_eq!(health(&bare).await, ServingStatus::Serving);
    assert_has!(reflect!(v1, bare), "UNAUTHENTICATED");
    let wrong =
        Client::connect(&Target::Remote { address: server.address.clone(), token: "guess".into() }).await.unwrap();
    for client in [Client::new(bare), wrong] {
        let status = client.tasks().start_task(shell("touch ran")).await.unwrap_err();
        assert!(status.code() == tonic::Code::Unauthenticated && status.message().starts_with("UNAUTHENTICATED: "));
    }
    let claim =
        rpc!(server, workers.claim_tasks, ClaimTasksRequest { worker_id: "me".into() }).await.unwrap().message().await;
    assert_eq!((claim.unwrap_err().code(), server.work("ran").exists()), (tonic::Code::PermissionDenied, false));
}

#[tokio::test]
async fn a_server_that_cannot_start_says_why() {
    let running = Server::start().await;
    assert_has!(running.cli(&["serve", "--listen", "none"]).await.2, "already uses the state folder");
    let cases = [
        ("", running.address.as_str(), "cannot listen on 127.0.0.1"),
        ("", "0.0.0.0:0", "beyond loopback"),
        ("", "nonsense", "host:port"),
        ("[tasks]\nmax_runing = 1", "none", "max_runing"),
        ("[tools]\ndisabled = ['Bosh']", "none", "Bosh"),
    ];
    for (settings, listen, cause) in cases {
        let (code, _, said) = Server::prepare(settings).cli(&["serve", "--listen", listen]).await;
        assert!(code == 125 && said.contains(cause), "{code} {said}");
    }
    assert_eq!(running.run(shell("echo unharmed")).await.1.text, "unharmed\n");
}

#[tokio::test]
async fn the_services_can_be_run_one_by_one() {
    let server = Server::prepare("");
    let start = |service| {
        tokio::process::Command::from(server.command())
            .args(["serve", service, "--listen", "none"])
            .stderr(std::process::Stdio::null())
            .kill_on_drop(true)
            .spawn()
            .unwrap()
    };
    let _services = ["coordinator", "runner", "subagent"].map(start);
    server.healthy().await;
    assert_eq!(server.cli(&["run", "echo apart"]).await.1, "apart\n");
}

#[tokio::test]
async fn one_signal_that_arrives_twice_still_waits_for_the_tasks_to_stop() {
    let mut server = Server::with("[tasks]\nkill_grace = '300ms'").await;
    server.spawn(shell("trap '' TERM; echo $$ > pid; exec sleep 600")).await;
    let pid = server.pid_in("pid").await;
    // Held back, so that no load can put time between the two.
    for each in [Signal::SIGSTOP, Signal::SIGTERM, Signal::SIGINT, Signal::SIGCONT] {
        signal(server.launcher_pid(), each);
    }
    assert!(server.exited().await.success() && !is_alive(pid));
}

#[test]
fn the_manual_explains_every_error_reason() {
    Reason::ALL
        .iter()
        .for_each(|reason| assert_has!(include_str!("../../docs/errors.md"), format!("`{}`", reason.as_str())));
}
