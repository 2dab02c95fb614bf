//! A turn goes on from where it was after any crash, and repeats nothing.

use crate::prelude::*;

#[tokio::test]
async fn a_crash_at_each_step_of_a_turn_repeats_no_call_and_no_stored_reply() {
    let (server, provider) =
        scripted(
            |seen| if seen.step() == 0 { Say::bash("echo x >> count; echo out") } else { Say::text(seen.all_text()) },
        )
        .await;
    let points = [
        "coordinator-after-pin",
        "coordinator-after-claim",
        "subagent-after-inbox",
        "subagent-after-reply",
        "subagent-before-result",
        "subagent-before-settle",
        "coordinator-after-settle",
    ];
    for (round, point) in points.into_iter().enumerate() {
        server.arm(point);
        let (task, output) = server.ended(&server.spawn(agent("", "go")).await.task_id).await;
        server.crashed(point).await;
        assert_eq!((task.status(), output.text.as_str()), (TaskStatus::Completed, "go\n\nout"), "{point}");
        assert_eq!(
            [server.read("count").len() / 2, provider.count() / 2, server.notified().await.len()],
            [round + 1; 3],
            "{point}"
        );
    }
}

#[tokio::test]
async fn a_turn_rejoins_the_command_that_ran_through_the_crash() {
    let (mut server, _provider) = scripted(|seen| {
        if seen.step() == 0 {
            Say::bash(format!("echo $$ >> count; {}; echo out", gate("go")))
        } else {
            Say::text(seen.last())
        }
    })
    .await;
    let task_id = server.spawn(agent("", "go")).await.task_id;
    server.pid_in("count").await;
    server.kill("subagent").await;
    server.restart().await;
    server.write("go", "");
    assert_eq!((server.ended(&task_id).await.1.text.as_str(), server.read("count").lines().count()), ("out", 1));
}

#[tokio::test]
async fn an_edit_caught_in_mid_call_reports_that_its_outcome_is_unknown() {
    let edit = json!({ "file_path": "file", "old_string": "a", "new_string": "aa" });
    let (server, _provider) =
        scripted(move |seen| if seen.step() == 0 { Say::call("Edit", edit.clone()) } else { Say::text(seen.last()) })
            .await;
    server.write("file", "a");
    server.arm("coordinator-after-tool");
    assert_has!(server.run(agent("", "go")).await.1.text, "may or may not have taken effect");
    assert_eq!(server.read("file"), "aa");
}

#[tokio::test]
async fn messages_arrive_once_and_in_order_across_crashes() {
    let latch = Latch::default();
    let held = latch.clone();
    let (mut server, provider) = scripted(move |seen| Say::text(seen.texts("user").join(",")).after(&held)).await;
    let task = server.spawn(agent("", "zero")).await;
    provider.reached(1).await;
    server.arm("coordinator-after-message");
    for message in ["one", "two", "three"] {
        assert_eq!(server.send(&agent_id(&task), message).await.unwrap().task.unwrap().task_id, task.task_id);
        server.restart().await;
    }
    latch.open();
    assert_eq!(
        (server.ended(&task.task_id).await.1.text.as_str(), server.notified().await.len()),
        ("zero,one,two,three", 1)
    );
}

#[tokio::test]
async fn a_turn_that_cannot_even_begin_leaves_its_mail_for_the_next() {
    let (mut server, provider) =
        scripted(|seen| if seen.last() == "first" { Say::stall() } else { Say::text(seen.all_text()) }).await;
    let task = server.spawn(agent("", "first")).await;
    provider.reached(1).await;
    server.send(&agent_id(&task), "second").await.unwrap();
    server.configure("");
    server.restart().await;
    assert_has!(server.ended(&task.task_id).await.0.stop_reason, "SUBAGENT_MODEL_UNAVAILABLE");
    server.configure(&provider.settings("anthropic", ""));
    assert_eq!(server.converse(&agent_id(&task), "third").await.1.text, "first\nsecond\nthird");
}

#[tokio::test]
async fn in_sqlite_a_start_that_a_store_fails_leaves_no_pin_and_no_script() {
    let (server, _provider) = scripted(|_| Say::text("done")).await;
    server.run(shell("true")).await;
    let (ledger, records) = (server.database("coordinator"), server.database("subagent"));
    let count = |table: &str| -> i64 {
        records.query_row(&format!("SELECT count(*) FROM {table}"), [], |row| row.get(0)).unwrap()
    };
    let note_each = "CREATE TABLE made (id TEXT);
        CREATE TRIGGER note AFTER INSERT ON documents BEGIN INSERT INTO made VALUES (new.id); END";
    records.execute_batch(note_each).unwrap();

    ledger.execute_batch("CREATE TRIGGER full BEFORE INSERT ON tasks BEGIN SELECT raise(ABORT, 'no'); END").unwrap();
    for start in [agent("", "go"), request(Spec::Workflow(crate::workflows::launch("return 1")))] {
        server.client.tasks().start_task(start).await.unwrap_err();
    }
    eventually(async || (count("made"), count("documents")), |counts| *counts == (2, 0)).await;

    records
        .execute_batch("CREATE TRIGGER stuck BEFORE DELETE ON documents BEGIN SELECT raise(ABORT, 'no'); END")
        .unwrap();
    assert_has!(server.try_run(behind(agent("explore", "go"))).await.unwrap_err(), "is a one-shot");
    assert_eq!(count("documents"), 1);
    records.execute_batch("DROP TRIGGER stuck").unwrap();
    eventually(async || count("documents"), |left| *left == 0).await;
}

#[tokio::test]
async fn in_sqlite_a_crash_before_the_admission_leaves_no_pin_and_no_worktree_for_good() {
    let (mut server, _provider) = scripted(|_| Say::text("done")).await;
    server.define("apart", "isolation: worktree");
    server.git("git init -q; git commit -q --allow-empty -m start");
    server.arm("coordinator-after-pin");
    let kept = agent_id(&server.run(agent("apart", "go")).await.0);
    let left = async |server: &Server| {
        let pins = "SELECT count(*) FROM documents WHERE id <> ?1";
        let pins: i64 = server.database("subagent").query_row(pins, [&kept], |row| row.get(0)).unwrap();
        let worktrees = std::fs::read_dir(server.state.join("worktrees")).unwrap().count();
        (pins, worktrees, server.git("git branch --list 'sidework/*'").lines().count())
    };
    assert_eq!(left(&server).await, (1, 1, 1));
    server.kill_all().await;
    server.database("coordinator").execute("UPDATE preparations SET wake_at = 0", []).unwrap();
    server.launch().await;
    eventually(async || left(&server).await, |left| *left == (0, 0, 0)).await;
    assert_eq!(server.cli(&["agents", "attach", &kept]).await.0, 0);
}
