//! Runners that join over the network: who may, where sessions go, and what their absence means.

use std::os::unix::fs::PermissionsExt;

use sidework_client::Client;

use crate::prelude::*;

fn within(session_id: &str, command: &str) -> StartTaskRequest {
    StartTaskRequest { session_id: session_id.into(), ..shell(command) }
}

async fn runner_of(server: &Server, session_id: &str) -> String {
    server.run(within(session_id, "true")).await.0.process().unwrap().runner_id.clone()
}

async fn open(server: &Server, session_id: &str, label: &str) -> sidework_proto::Result<String> {
    let runner_labels = [("gpu".to_owned(), label.to_owned())].into();
    let opened =
        rpc!(server, sessions.open_session, OpenSessionRequest { session_id: session_id.into(), runner_labels }).await;
    opened.map(|opened| opened.session.unwrap().runner_id)
}

#[tokio::test]
async fn a_session_goes_to_the_least_loaded_match_and_stays_until_closed_and_drained() {
    let server = Server::prepare("").clustered().await;
    let (own, acme) = (runner_of(&server, "first").await, server.issue("acme", Role::Host).await);
    assert_eq!(acme.client.start(shell("true")).await.unwrap_err().reason, Reason::NoRunner);
    let _theirs = server.join("theirs", "acme", &[]).await;
    let big = server.join("big", "local", &[("SIDEWORK_RUNNER_LABELS", "gpu=a100, fast")]).await;
    assert_eq!([runner_of(&server, "second").await, runner_of(&server, "first").await], [big.id.clone(), own.clone()]);
    assert_eq!(open(&server, "third", "a100").await.unwrap(), big.id);
    assert_eq!(runner_of(&server, "fourth").await, own);
    assert_has!(open(&server, "fifth", "h100").await.unwrap_err(), "NO_RUNNER", "h100");
    assert_has!(open(&server, "first", "a100").await.unwrap_err(), "WRONG_STATE", "close it first");
    // The less loaded of the two has no such folder.
    std::fs::create_dir(big.folder.join("work/only-here")).unwrap();
    open(&server, "sixth", "a100").await.unwrap();
    let opened = rpc!(
        server,
        sessions.open_session,
        OpenSessionRequest { session_id: "seventh".into(), workspace: "only-here".into() }
    );
    assert_eq!(opened.await.unwrap().session.unwrap().runner_id, big.id);

    assert_has!(server.cli(&["runners", "drain", &big.id]).await.1, "connected, draining", "fast=,gpu=a100");
    assert_has!(server.cli(&["runners", "remove", &big.id]).await.2, "is connected");
    assert_eq!([runner_of(&server, "second").await, runner_of(&server, "eighth").await], [big.id.clone(), own.clone()]);
    rpc!(server, sessions.close_session, CloseSessionRequest { session_id: "second".into() }).await.unwrap();
    assert_eq!(runner_of(&server, "second").await, own);
}

#[tokio::test]
async fn a_runner_that_stays_away_loses_its_tasks_and_kills_them_on_return() {
    let server = Server::prepare("[cluster]\nrunner_lost_after = '2s'").clustered().await;
    let mut runner = server.join("far", "local", &[("SIDEWORK_RUNNER_LABELS", "gpu=x")]).await;
    open(&server, "far", "x").await.unwrap();
    let task = server.spawn(within("far", "echo before; exec sleep 600")).await;
    server.printed(&task.task_id, "before").await;
    runner.process.kill().await.unwrap();
    server.runner_in_state(&runner.id, RunnerState::Unreachable).await;
    assert!(server.get(&task.task_id).await.unreachable);

    let followed: Vec<_> = server.client.follow(&task.task_id, 0).try_collect().await.unwrap();
    let lost = followed.last().unwrap().task.clone().unwrap();
    assert!(lost.status() == TaskStatus::Lost && is_alive(task.process().unwrap().pid));
    assert_has!(lost.stop_reason, "may still be running");
    assert_has!(server.try_run(within("far", "true")).await.unwrap_err(), "NO_RUNNER", "which is lost");

    let mut runner = server.join("far", "local", &[]).await;
    eventually(async || is_alive(task.process().unwrap().pid), |alive| !alive).await;
    assert_eq!(
        (server.get(&task.task_id).await.status(), server.view(&task.task_id).await.text),
        (TaskStatus::Lost, "before\n".into())
    );

    let task = server.spawn(within("far", "sleep 600")).await;
    runner.process.kill().await.unwrap();
    eventually(async || server.cli(&["runners", "remove", &runner.id]).await.1, |said| said == "Removed.\n").await;
    assert_eq!(server.get(&task.task_id).await.status(), TaskStatus::Lost);
    rpc!(server, tasks.delete_task, DeleteTaskRequest { task_id: task.task_id }).await.unwrap();
}

#[tokio::test]
async fn a_certificate_is_good_for_one_role_and_one_tenant() {
    use sidework_proto::runner::{
        membership_service_client::MembershipServiceClient, runner_service_client::RunnerServiceClient, *,
    };
    use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity};

    let server = Server::prepare("").clustered().await;
    server.cli(&["certs", "../strangers"]).await;
    let _runner = server.join("far", "local", &[]).await;
    let runners = rpc!(server, admin.list_runners, ListRunnersRequest {}).await.unwrap().runners;
    let far = runners.into_iter().map(|runner| runner.address).max().unwrap();
    let dial = |address: &str, name: &str, holder: &str| {
        let read = |path: &str| std::fs::read(server.root.join(path)).unwrap();
        let tls = ClientTlsConfig::new()
            .domain_name(format!("{name}.sidework.internal"))
            .ca_certificate(Certificate::from_pem(read("certs/ca.crt")));
        let tls =
            tls.identity(Identity::from_pem(read(&format!("{holder}/tls.crt")), read(&format!("{holder}/tls.key"))));
        Endpoint::from_shared(format!("https://{address}")).unwrap().tls_config(tls).unwrap().connect_lazy()
    };
    let reason = |status: tonic::Status| sidework_proto::Error::from(status).reason;
    for (holder, at_runner, joining, claiming) in [
        ("certs/coordinator", Reason::TaskNotFound, Reason::NotPermitted, Reason::NotPermitted),
        ("certs/subagent", Reason::NotPermitted, Reason::NotPermitted, Reason::TaskNotFound),
        ("certs/runner-acme", Reason::NotPermitted, Reason::NotPermitted, Reason::NotPermitted),
        ("certs/public", Reason::Unavailable, Reason::Unavailable, Reason::Unavailable),
        ("strangers/coordinator", Reason::Unavailable, Reason::Unavailable, Reason::Unavailable),
    ] {
        let (coordinator, task_id) =
            (dial(&server.logged("cluster"), "coordinator", holder), "bash-00000000".to_owned());
        let hello = Hello { runner_id: "runner-00000000".into(), tenant: "local".into(), ..Default::default() };
        let seen = [
            RunnerServiceClient::new(dial(&far, "local.runner", holder))
                .inspect(InspectRequest { task_id: task_id.clone() })
                .await
                .unwrap_err(),
            MembershipServiceClient::new(coordinator.clone())
                .join(JoinRequest { hello: Some(hello), address: ":1".into() })
                .await
                .unwrap_err(),
            Client::new(coordinator)
                .workers()
                .renew_claim(RenewClaimRequest { task_id, ..Default::default() })
                .await
                .unwrap_err(),
        ];
        assert_eq!(seen.map(reason), [at_runner, joining, claiming], "{holder}");
    }
    let posing =
        server.runner_command("posing", "acme", &[("SIDEWORK_RUNNER_TENANT", "local")]).output().await.unwrap();
    assert_has!(String::from_utf8_lossy(&posing.stderr), "is not for local.runner.sidework.internal");
}

#[tokio::test]
async fn another_user_works_in_the_workspace_and_reaches_nothing_of_the_runners() {
    let (mut server, _provider) =
        scripted(|seen| if seen.step() == 0 { Say::bash("touch made; id -u") } else { Say::text(seen.last()) }).await;
    server.kill_all().await;
    server.env.push(("SIDEWORK_RUNNER_USER".into(), "12345:12346".into()));
    if !nix::unistd::geteuid().is_root() {
        return assert_has!(server.cli(&["serve", "--listen", "none"]).await.2, "needs a runner that is root");
    }
    std::fs::set_permissions(&server.root, PermissionsExt::from_mode(0o755)).unwrap();
    server.git("git init -q; git commit -q --allow-empty -m first; chown -R 12345:12346 .; echo hidden > private; chmod 640 private");
    let server = server.launched().await;
    let state = server.state.display();
    let script = format!(
        "id -u; id -G > /dev/stdout; echo $HOME; cat private {state}/token /proc/$PPID/environ; kill -9 $PPID; ls {state}/tasks"
    );
    let output = server.run(shell(&script)).await.1.text;
    assert!(output.starts_with(&format!("12345\n12346\n{}\n", server.work("").display())), "{output}");
    assert_eq!(
        (output.matches("Permission denied").count(), output.matches("not permitted").count()),
        (4, 1),
        "{output}"
    );
    let terminal = ProcessSpec { terminal: Some(Default::default()), ..process("echo drawn > $(tty)") };
    assert_eq!(server.run(request(Spec::Process(terminal))).await.1.text, "drawn\n");

    assert_has!(server.tool_error("Read", json!({ "file_path": "private" })).await, "Permission denied");
    assert!(!server.tool_ok("Grep", json!({ "pattern": "hid+en", "output_mode": "content" })).await.contains("hidden"));
    let run = WorkflowSpec { script_path: "private".into(), ..Default::default() };
    assert_has!(server.try_run(request(Spec::Workflow(run))).await.unwrap_err(), "Permission denied");
    server.tool_ok("Write", json!({ "file_path": "new/file", "content": "" })).await;
    assert_eq!(server.run(shell("stat -c %u:%g new new/file")).await.1.text, "12345:12346\n12345:12346\n");
    let isolated = AgentSpec { prompt: "go".into(), isolation: "worktree".into(), ..Default::default() };
    let (turn, output) = server.run(request(Spec::Agent(isolated))).await;
    assert!(
        output.text == "12345" && server.work(&format!(".sidework/worktrees/{}/made", agent_id(&turn))).exists(),
        "{turn:?} {output:?}"
    );
    assert_eq!(
        server.stop(&server.spawn(shell("setsid sleep 600 & wait")).await.task_id).await.status(),
        TaskStatus::Killed
    );
}

#[tokio::test]
async fn no_client_starts_a_server_in_the_folder_of_a_single_service() {
    let server = Server::prepare("").clustered().await;
    let mut runner = server.join("second", "local", &[]).await;
    runner.process.kill().await.unwrap();
    let state = runner.folder.join("state");
    for command in ["runners", "shutdown"] {
        let (code, _, said) = server.cli(&["--state-dir", state.to_str().unwrap(), command]).await;
        assert!(code != 0 && said.contains("no coordinator answers"), "{said}");
    }
    assert!(!state.join("coordinator-id").exists());
}
