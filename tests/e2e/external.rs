//! The host's own kinds of task, through the worker protocol.

use crate::prelude::*;

fn deploy(lease: u64) -> StartTaskRequest {
    request(Spec::External(ExternalSpec {
        kind: "deployment".into(),
        id_prefix: "deploy".into(),
        lease: millis(lease),
    }))
}

async fn append(server: &Server, task_id: &str, data: String, offset: Option<i64>) -> sidework_proto::Result<i64> {
    rpc!(
        server,
        workers.append_output,
        AppendOutputRequest { task_id: task_id.into(), epoch: 1, data: data.into(), offset }
    )
    .await
    .map(|appended| appended.next_offset)
}

async fn settle(server: &Server, task_id: &str, outcome: WorkOutcome) -> sidework_proto::Result<Task> {
    let settled = rpc!(
        server,
        workers.settle_task,
        SettleTaskRequest {
            task_id: task_id.into(),
            epoch: 1,
            outcome: outcome.into(),
            reason: "broke".into(),
            result: "end\n".into()
        }
    );
    settled.await.map(|settled| settled.task.unwrap())
}

#[tokio::test]
async fn it_gets_output_waits_and_a_notification_and_a_restart_or_a_repeat_harms_nothing() {
    let mut server = Server::start().await;
    let started = server.client.start(deploy(60_000)).await.unwrap();
    let task_id = started.task.unwrap().task_id;
    assert!(task_id.starts_with("deploy-") && started.epoch == 1);
    let (_, first) = tokio::join!(server.printed(&task_id, "^one"), append(&server, &task_id, "one\n".into(), Some(0)));
    server.restart().await;
    assert_eq!((first, append(&server, &task_id, "one\ntwo\n".into(), Some(0)).await), (Ok(4), Ok(8)));
    assert_has!(append(&server, &task_id, "gap".into(), Some(9)).await.unwrap_err(), "past the end");
    let stale = rpc!(server, workers.renew_claim, RenewClaimRequest { task_id: task_id.clone(), epoch: 2 }).await;
    assert_eq!(stale.unwrap_err().reason, Reason::ClaimLost);

    let (raw, settled) = tokio::join!(server.raw(&task_id), settle(&server, &task_id, WorkOutcome::Succeeded));
    assert_eq!((raw, settle(&server, &task_id, WorkOutcome::Failed).await), (b"one\ntwo\nend\n".to_vec(), settled));
    assert_has!(
        server.notifications().await[0].text,
        "Title: Background deployment completed",
        "<output-preview bytes=\"12\""
    );
}

#[tokio::test]
async fn what_the_worker_reports_during_the_grace_decides_the_status() {
    let server = Server::start().await;
    let cases = [
        (WorkOutcome::Succeeded, TaskStatus::Completed, ""),
        (WorkOutcome::Failed, TaskStatus::Failed, "broke"),
        (WorkOutcome::Stopped, TaskStatus::Killed, "enough"),
    ];
    for (outcome, status, reason) in cases {
        let task_id = server.spawn(deploy(60_000)).await.task_id;
        let mut asked =
            rpc!(server, workers.watch_claim, WatchClaimRequest { task_id: task_id.clone(), epoch: 1 }).await.unwrap();
        assert_eq!(asked.message().await.unwrap().unwrap().stop(), StopRequest::Unspecified);
        let stop = tokio::spawn(rpc!(
            server,
            tasks.stop_task,
            StopTaskRequest { task_id: task_id.clone(), reason: "enough".into(), grace: millis(600_000) }
        ));
        assert_eq!(
            asked.message().await.unwrap().map(|change| (change.stop(), change.reason)),
            Some((StopRequest::Asked, "enough".into()))
        );
        settle(&server, &task_id, outcome).await.unwrap();
        let task = stop.await.unwrap().unwrap().task.unwrap();
        assert_eq!((task.status(), task.stop_reason.as_str(), asked.message().await.unwrap()), (status, reason, None));
    }
}

#[tokio::test]
async fn a_deadline_is_asked_then_forced_and_a_silent_worker_loses_its_task() {
    let server = Server::with("[tasks]\nkill_grace = '50ms'").await;
    let task_id = server.spawn(StartTaskRequest { timeout: millis(50), ..deploy(60_000) }).await.task_id;
    let renew = async || {
        rpc!(server, workers.renew_claim, RenewClaimRequest { task_id: task_id.clone(), epoch: 1 })
            .await
            .unwrap()
            .stop()
    };
    eventually(renew, |stop| *stop == StopRequest::Forced).await;
    assert_eq!(settle(&server, &task_id, WorkOutcome::Stopped).await.unwrap().status(), TaskStatus::TimedOut);

    let (lost, _) = server.ended(&server.spawn(deploy(50)).await.task_id).await;
    assert!(lost.status() == TaskStatus::Lost && lost.stop_reason.contains("may still be running"));
    assert_eq!(settle(&server, &lost.task_id, WorkOutcome::Succeeded).await.unwrap_err().reason, Reason::ClaimLost);
}

#[tokio::test]
async fn its_output_is_capped_and_it_cannot_pose_as_a_built_in_kind() {
    let server = Server::with("[output]\nmax_per_task = '20KB'").await;
    let task_id = server.spawn(deploy(60_000)).await.task_id;
    for line in 0..40 {
        append(&server, &task_id, format!("{line:<999}\n"), None).await.unwrap();
    }
    let read = |offset| rpc!(server, tasks.read_output, ReadOutputRequest { task_id: task_id.clone(), offset });
    let (head, tail) = (read(0).await.unwrap(), read(5000).await.unwrap());
    assert_eq!(
        (head.next_offset, tail.skipped_bytes, tail.next_offset, &tail.data[..2]),
        (5000, 20_000, 40_000, &b"25"[..])
    );

    for kind in ["agent", "bash", "Upper", "a/b", ""] {
        let start = request(Spec::External(ExternalSpec { kind: kind.into(), ..Default::default() }));
        assert_eq!(server.try_run(start).await.unwrap_err().reason, Reason::InvalidArgument);
    }
    assert_eq!(
        settle(&server, &server.spawn(shell("sleep 120")).await.task_id, WorkOutcome::Succeeded)
            .await
            .unwrap_err()
            .reason,
        Reason::NotPermitted
    );
}
