//! Commands, questions and external tasks.

use super::*;
use crate::questions::colour;

#[tokio::test]
#[ignore = "restarts a service dozens of times; .ci/run runs it"]
async fn of_commands() {
    let server = Server::start().await;
    let mut faults = Faults::of("coordinator");
    while let Some(name) = faults.next(&server).await.as_deref() {
        let start = StartTaskRequest {
            request_id: name.into(),
            ..named(name, shell(&format!("echo a >> {name}; echo out; exit 3")))
        };
        let (task, output) = server.run(start.clone()).await;
        assert_eq!(server.run(start).await.0.task_id, task.task_id, "{name}");
        assert_eq!((task.process().unwrap().exit_code, output.text.as_str()), (Some(3), "out\n"), "{name}");
        let waited = server.spawn(named(name, shell(&format!("echo b >> {name}")))).await.task_id;
        assert_eq!(
            server
                .client
                .wait(WaitForRequest { task_ids: vec![waited], ..Default::default() })
                .await
                .unwrap()
                .ended
                .len(),
            1
        );
        let stopped = server.spawn(named(name, shell("exec sleep 600"))).await;
        assert!(
            server.stop(&stopped.task_id).await.status() == TaskStatus::Killed
                && !is_alive(stopped.process().unwrap().pid)
        );
        assert_eq!(
            (told(&server, name).await, server.read(name)),
            (vec![TaskStatus::Killed], "a\nb\n".into()),
            "{name}"
        );
        let deleted = rpc!(server, tasks.delete_task, DeleteTaskRequest { task_id: task.task_id.clone() }).await;
        assert!(
            deleted.err().is_none_or(|error| error.reason == Reason::TaskNotFound)
                && !server.commands_with_files().contains(&task.task_id)
        );
    }
}

#[tokio::test]
#[ignore = "restarts a service dozens of times; .ci/run runs it"]
async fn of_questions_external_tasks_file_tools_and_sessions() {
    let server = Server::start().await;
    let mut faults = Faults::of("coordinator");
    while let Some(name) = faults.next(&server).await.as_deref() {
        rpc!(server, sessions.open_session, OpenSessionRequest { session_id: name.into(), model: "m".into() })
            .await
            .unwrap();
        let (task_id, answers) =
            (server.spawn(named(name, colour())).await.task_id, vec![Answer { text: "Teal".into(), labels: vec![] }]);
        rpc!(
            server,
            questions.answer_question,
            AnswerQuestionRequest { task_id: task_id.clone(), answers, request_id: name.into() }
        )
        .await
        .unwrap();
        assert_eq!(server.view(&task_id).await.text, r#"{"answers":{"Colour?":"Teal"}}"#);
        server
            .ended(&server.spawn(StartTaskRequest { timeout: millis(1), ..named(name, colour()) }).await.task_id)
            .await;

        let task_id = server.spawn(named(name, leased(60_000))).await.task_id;
        rpc!(
            server,
            workers.append_output,
            AppendOutputRequest { task_id: task_id.clone(), epoch: 1, data: "a".into(), offset: Some(0) }
        )
        .await
        .unwrap();
        let outcome = WorkOutcome::Failed.into();
        rpc!(
            server,
            workers.settle_task,
            SettleTaskRequest { task_id: task_id.clone(), epoch: 1, outcome, result: "b".into() }
        )
        .await
        .unwrap();
        assert_eq!(server.view(&task_id).await.text, "ab");

        server.write(name, "a");
        let (said, _) = server.tool("Edit", json!({ "file_path": name, "old_string": "a", "new_string": "aa" })).await;
        assert!(
            server.read(name) == "aa" || (server.read(name) == "a" && said.contains("may or may not")),
            "{name}: {said}"
        );
        let cut_short = server.spawn(named(name, colour())).await.task_id;
        rpc!(server, sessions.close_session, CloseSessionRequest { session_id: name.into() }).await.unwrap();
        assert_eq!(server.get(&cut_short).await.stopped_by, "session_close");
        assert_eq!(
            told(&server, name).await,
            [TaskStatus::Completed, TaskStatus::TimedOut, TaskStatus::Failed],
            "{name}"
        );
    }
}

#[tokio::test]
#[ignore = "restarts a service dozens of times; .ci/run runs it"]
async fn of_input_and_signals() {
    let server = Server::start().await;
    let mut faults = Faults::of("coordinator");
    while let Some(name) = faults.next(&server).await.as_deref() {
        let reader = ProcessSpec { open_stdin: true, ..process("cat; echo closed; exec sleep 600") };
        let task_id = server.spawn(named(name, request(Spec::Process(reader)))).await.task_id;
        for _ in 0..2 {
            let (task_id, request_id) = (task_id.clone(), name.into());
            rpc!(server, tasks.write_input, WriteInputRequest { task_id, request_id, data: "a".into() }).await.unwrap();
        }
        rpc!(server, tasks.write_input, WriteInputRequest { task_id: task_id.clone(), close: true }).await.unwrap();
        assert_eq!(server.printed(&task_id, "closed").await.matched_line, "aclosed", "{name}");
        let signalled =
            rpc!(server, tasks.signal_task, SignalTaskRequest { task_id: task_id.clone(), signal: 15 }).await;
        assert!(signalled.err().is_none_or(|error| error.reason == Reason::WrongState), "{name}");
        assert_eq!(server.ended(&task_id).await.0.process().unwrap().signal, 15, "{name}");
        assert_eq!(told(&server, name).await, [TaskStatus::Failed], "{name}");
    }
}

#[tokio::test]
#[ignore = "restarts a service dozens of times; .ci/run runs it"]
async fn of_a_detach_and_a_lost_caller() {
    let server = Server::with("[tasks]\nlost_caller_grace = '50ms'").await;
    let mut faults = Faults::of("coordinator");
    while let Some(name) = faults.next(&server).await.as_deref() {
        let mut task_ids = Vec::new();
        for detaches in [true, false] {
            let mut events = Box::pin(server.client.run(named(name, shell(&gate(name)))));
            let task_id = events.try_next().await.unwrap().unwrap().task.unwrap().task_id;
            if detaches {
                rpc!(server, tasks.detach_task, DetachTaskRequest { task_id: task_id.clone() }).await.unwrap();
                events.try_collect::<Vec<_>>().await.unwrap();
            } else {
                drop(events);
            }
            eventually(async || server.get(&task_id).await, |task| task.background).await;
            task_ids.push(task_id);
        }
        server.write(name, "");
        join_all(task_ids.iter().map(|task_id| server.ended(task_id))).await;
        assert_eq!(told(&server, name).await, [TaskStatus::Completed; 2], "{name}");
    }
}

#[tokio::test]
#[ignore = "restarts a service dozens of times; .ci/run runs it"]
async fn of_a_lease_that_is_renewed_and_lapses() {
    let server = Server::start().await;
    let mut faults = Faults::of("coordinator");
    while let Some(name) = faults.next(&server).await.as_deref() {
        let task_id = server.spawn(named(name, leased(100))).await.task_id;
        let renewed = rpc!(server, workers.renew_claim, RenewClaimRequest { task_id: task_id.clone(), epoch: 1 }).await;
        assert!(renewed.err().is_none_or(|error| error.reason == Reason::ClaimLost), "{name}");
        assert_has!(server.ended(&task_id).await.0.stop_reason, "silent for its whole lease");
        assert_eq!(told(&server, name).await, [TaskStatus::Lost], "{name}");
    }
}
