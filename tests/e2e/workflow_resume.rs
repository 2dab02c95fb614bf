//! The journal: a resume pays only for what changed, and a crash costs nothing.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::{
    prelude::*,
    workflows::{finish, launch, script},
};

/// Gives every request another answer. It refuses the first that asks `flaky`, and stalls on the first `slow`.
async fn counter() -> (Server, Provider) {
    let (count, flaky, slow) = (AtomicUsize::new(0), AtomicUsize::new(0), AtomicUsize::new(0));
    scripted_with("openai", "", move |seen| match seen.prompt() {
        "flaky" if flaky.fetch_add(1, Ordering::SeqCst) == 0 => Say::fault(Fault::Status(400, "")),
        "slow" if slow.fetch_add(1, Ordering::SeqCst) == 0 => Say::stall(),
        prompt => Say::text(format!("{prompt}#{}", count.fetch_add(1, Ordering::SeqCst))),
    })
    .await
}

/// The new run, its value, and the prompts that it paid for.
async fn resume(server: &Server, provider: &Provider, earlier: &Task, body: &str) -> (Task, String, String) {
    let before = provider.count();
    let (task, value) =
        finish(server, WorkflowSpec { resume_from_run_id: earlier.task_id.clone(), ..launch(body) }).await;
    (task, value, provider.seen()[before..].iter().map(Seen::prompt).collect::<Vec<_>>().join(" "))
}

fn steps(prompts: &str) -> String {
    format!("const all = []; for (const p of '{prompts}'.split(' ')) all.push(await agent(p)); return all")
}

#[tokio::test]
async fn an_unchanged_run_is_free_whatever_its_labels_and_order() {
    let (server, provider) = counter().await;
    let body = |order, label| {
        format!(
            "return (await parallel({order}.map(p => () => agent(p, {{ label: '{label}' }}).then(r => agent(r))))).sort()"
        )
    };
    let (mut run, value) = finish(&server, launch(&body("['a', 'b', 'c']", "x"))).await;
    for _ in 0..2 {
        let (next, again, paid) = resume(&server, &provider, &run, &body("['c', 'a', 'b']", "y")).await;
        assert_eq!(
            (&again, paid.as_str(), next.workflow().unwrap().progress.as_ref().unwrap().agents_cached),
            (&value, "", 6)
        );
        run = next;
    }
}

#[tokio::test]
async fn an_edit_reruns_what_follows_it_and_a_failure_reruns_alone() {
    let (server, provider) = counter().await;
    let (run, _) = finish(&server, launch(&steps("1 2 3 4 5"))).await;
    assert_eq!(resume(&server, &provider, &run, &steps("1 2 x 4 5")).await.2, "x 4 5");

    let body = "return parallel([...'012345678', 'flaky'].reverse().map(p => () => agent(p)))";
    let (run, value) = finish(&server, launch(body)).await;
    assert!(value.starts_with("[null,"));
    assert_eq!(resume(&server, &provider, &run, body).await.2, "flaky");
}

#[tokio::test]
async fn identical_prompts_replay_their_own_answers() {
    let (server, provider) = counter().await;
    let (run, _) = finish(&server, launch(&steps("p p p"))).await;
    let (_, value, paid) = resume(&server, &provider, &run, &steps("p p p p")).await;
    assert_eq!((value.as_str(), paid.as_str()), (r#"["p#0","p#1","p#2","p#3"]"#, "p"));
}

#[tokio::test]
async fn after_a_crash_a_run_goes_on_by_itself_failures_included() {
    let (mut server, provider) = counter().await;
    server.arm("subagent-before-journal");
    let run = server
        .spawn(request(Spec::Workflow(launch(&format!(
            "log('once'); await new Promise(done => setTimeout(done, 1)); {}",
            steps("1 flaky 3 slow 5")
        )))))
        .await;
    provider.reached(4).await;
    let refused = |run_id: &str| {
        server.try_run(StartTaskRequest {
            session_id: "other".into(),
            ..request(Spec::Workflow(WorkflowSpec { resume_from_run_id: run_id.into(), ..launch("") }))
        })
    };
    assert_eq!(
        (refused(&run.task_id).await.unwrap_err().reason, refused("workflow-00000000").await.unwrap_err().reason),
        (Reason::WorkflowActive, Reason::WorkflowNotFound)
    );
    server.restart().await;
    assert_eq!(server.ended(&run.task_id).await.1.text, r#"["1#0",null,"3#1","slow#2","5#3"]"#);
    let shown = server.cli(&["workflow", "watch", &run.task_id]).await.2;
    assert_eq!(
        (shown.matches("once").count(), shown.matches("started").count(), server.notified().await.len()),
        (1, 5, 1)
    );
}

#[tokio::test]
async fn a_stopped_run_resumes_from_another_session_after_a_restart_with_its_args() {
    let (mut server, provider) = counter().await;
    server.write("flow.js", script(&steps("").replace("''.split", "args.split")));
    let run_id =
        server.cli(&["workflow", "run", "-b", "flow.js", "--args", "\"1 2 3 slow 5\""]).await.1.trim_end().to_owned();
    provider.reached(4).await;
    server.stop(&run_id).await;
    server.restart().await;
    let (code, value, progress) = server.cli(&["workflow", "resume", &run_id, "--session", "other"]).await;
    assert_eq!((code, value.trim_end(), provider.count()), (0, r#"["1#0","2#1","3#2","slow#3","5#4"]"#, 6));
    assert_has!(progress, "5 agents completed (3 cached)");
}

#[tokio::test]
async fn in_sqlite_a_damaged_journal_line_is_reported_and_its_call_runs_again() {
    let (server, provider) = counter().await;
    let (run, _) = finish(&server, launch(&steps("1 2 3"))).await;
    assert_eq!(
        server
            .database("subagent")
            .execute("UPDATE entries SET body = '{' WHERE id = ?1 AND body LIKE '%2#1%'", [&run.task_id])
            .unwrap(),
        1
    );
    let (next, _, paid) = resume(&server, &provider, &run, &steps("1 2 3")).await;
    assert_eq!(paid, "2 3");
    assert_has!(server.cli(&["workflow", "watch", &next.task_id]).await.2, "is damaged");
}

#[tokio::test]
async fn a_repeat_that_overlaps_its_original_is_not_refused_because_of_it() {
    let (server, _provider) = scripted(|_| Say::text("unused")).await;
    for round in 0..10 {
        let start = StartTaskRequest {
            session_id: round.to_string(),
            request_id: "once".into(),
            ..request(Spec::Workflow(launch("await new Promise(done => setTimeout(done, 600000))")))
        };
        // Spread out, so that some arrive just as the first is being stored.
        let repeat = async |delay| {
            tokio::time::sleep(Duration::from_millis(delay)).await;
            server.run(start.clone()).await.0.task_id
        };
        let ids = join_all((0..40).map(repeat)).await;
        assert!(ids.iter().all(|id| *id == ids[0]), "{ids:?}");
    }
}
