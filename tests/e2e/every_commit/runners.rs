//! Runners that are drained, away, lost or removed.

use super::*;

#[tokio::test]
#[ignore = "restarts a service dozens of times; .ci/run runs it"]
async fn of_tokens_and_runners() {
    let server = Server::start().await;
    let runner_id = server.run(shell("true")).await.0.process().unwrap().runner_id.clone();
    let mut faults = Faults::of("coordinator");
    while let Some(name) = faults.next(&server).await.as_deref() {
        let holder = server.issue("local", Role::Host).await;
        for resume in [false, true] {
            rpc!(server, admin.drain_runner, DrainRunnerRequest { runner_id: runner_id.clone(), resume })
                .await
                .unwrap();
            let started = holder.client.start(named(name, shell("true"))).await;
            assert_eq!(started.err().map(|error| error.reason), (!resume).then_some(Reason::NoRunner), "{name}");
        }
        let _ = rpc!(server, admin.revoke_token, RevokeTokenRequest { token_id: holder.token_id.clone() }).await;
        assert_eq!(holder.client.start(shell("true")).await.unwrap_err().reason, Reason::Unauthenticated, "{name}");
    }
}

/// That commit comes only after a long wait for the runner, so it is aimed at and not counted up to.
#[tokio::test]
#[ignore = "waits out a frozen runner; .ci/run runs it"]
async fn in_sqlite_of_accepting_a_command_whose_runner_is_away() {
    let story = async |point: &str| {
        let server = Server::start().await;
        let runner = server.service_pid("runner").unwrap();
        signal(runner, Signal::SIGSTOP);
        let strike = async {
            server.first_active("process").await;
            server.arm(point);
            server.crashed(point).await;
            signal(runner, Signal::SIGCONT);
        };
        let (task, ()) = tokio::join!(server.spawn(shell("echo ran >> runs")), strike);
        server.ended(&task.task_id).await;
        assert_eq!((told(&server, "").await, server.read("runs")), (vec![TaskStatus::Completed], "ran\n".into()));
    };
    tokio::join!(story("coordinator-before-commit"), story("coordinator-after-commit"));
}

/// A server that other runners can find again after its coordinator has died.
async fn cluster(settings: &str) -> Server {
    let mut server = Server::prepare(settings).clustered().await;
    server.env.push(("SIDEWORK_CLUSTER_LISTEN".into(), server.logged("cluster")));
    server.restart().await;
    server
}

async fn join_as(server: &Server, name: &str) -> JoinedRunner {
    server.join(name, "local", &[("SIDEWORK_RUNNER_LABELS", name)]).await
}

/// Starts a command on a new runner, and kills that runner.
async fn stranded(server: &Server, name: &str) -> Task {
    let (mut runner, runner_labels) = (join_as(server, name).await, [(name.into(), String::new())].into());
    rpc!(server, sessions.open_session, OpenSessionRequest { session_id: name.into(), runner_labels }).await.unwrap();
    let task = server.spawn(named(name, shell("exec sleep 600"))).await;
    runner.process.kill().await.unwrap();
    task
}

async fn remove_runner(server: &Server, runner_id: &str) {
    let remove =
        async || rpc!(server, admin.remove_runner, RemoveRunnerRequest { runner_id: runner_id.into() }).await.err();
    eventually(remove, |error| error.as_ref().is_none_or(|error| error.reason == Reason::RunnerNotFound)).await;
}

#[tokio::test]
#[ignore = "restarts a service dozens of times; .ci/run runs it"]
async fn of_a_runner_that_is_lost_and_returns() {
    let server = cluster("[cluster]\nrunner_lost_after = '1s'").await;
    // Were they to go, their loss would be among the next story's commits.
    let mut returned = Vec::new();
    let mut faults = Faults::of("coordinator");
    while let Some(name) = faults.next(&server).await.as_deref() {
        let task = stranded(&server, name).await;
        assert_eq!(server.ended(&task.task_id).await.0.status(), TaskStatus::Lost, "{name}");
        returned.push(join_as(&server, name).await);
        eventually(async || is_alive(task.process().unwrap().pid), |alive| !alive).await;
        assert_eq!(told(&server, name).await, [TaskStatus::Lost], "{name}");
    }
}

#[tokio::test]
#[ignore = "restarts a service dozens of times; .ci/run runs it"]
async fn of_a_runner_that_is_removed() {
    let server = cluster("").await;
    let mut faults = Faults::of("coordinator");
    while let Some(name) = faults.next(&server).await.as_deref() {
        let task = stranded(&server, name).await;
        remove_runner(&server, &task.process().unwrap().runner_id).await;
        assert_eq!(told(&server, name).await, [TaskStatus::Lost], "{name}");
        assert_eq!(rpc!(server, admin.list_runners, ListRunnersRequest {}).await.unwrap().runners.len(), 1, "{name}");
    }
}
