//! Questions to a person, and approvals.

use crate::{
    cli::{on_terminal, type_in},
    prelude::*,
};

fn item(question: &str, labels: &[&str], multi_select: bool) -> QuestionItem {
    let options =
        labels.iter().map(|label| QuestionOption { label: label.to_string(), description: String::new() }).collect();
    QuestionItem { question: question.into(), options, multi_select, ..Default::default() }
}

fn ask(items: Vec<QuestionItem>) -> StartTaskRequest {
    request(Spec::Question(QuestionSpec { items }))
}

pub fn colour() -> StartTaskRequest {
    ask(vec![item("Colour?", &["Red", "Blue"], false)])
}

async fn answer(server: &Server, task_id: &str, answers: &[(&[&str], &str)]) -> sidework_proto::Result<Task> {
    let answers = answers
        .iter()
        .map(|(labels, text)| Answer {
            labels: labels.iter().map(|label| label.to_string()).collect(),
            text: text.to_string(),
        })
        .collect();
    rpc!(server, questions.answer_question, AnswerQuestionRequest { task_id: task_id.into(), answers })
        .await
        .map(|answered| answered.task.unwrap())
}

async fn pending(server: &Server) -> Vec<Task> {
    rpc!(server, questions.list_questions, ListQuestionsRequest {}).await.unwrap().questions
}

#[tokio::test]
async fn a_malformed_question_is_refused() {
    let server = Server::start().await;
    let good = || item("Q", &["a", "b"], false);
    for items in [
        vec![],
        vec![item(" ", &["a", "b"], false)],
        vec![good(), good()],
        vec![item("Q", &["a", "a"], false)],
        vec![item("Q", &["a", ""], false)],
        vec![item("Q", &["a"], false)],
    ] {
        assert_eq!(server.try_run(behind(ask(items))).await.unwrap_err().reason, Reason::InvalidArgument);
    }
    assert_eq!(server.spawn(ask(vec![good(), item("R", &["a", "b"], false)])).await.description, "Q (+1 more)");
}

#[tokio::test]
async fn a_question_outlasts_a_restart_and_the_first_valid_answer_wins() {
    let mut server = Server::start().await;
    let task = server
        .spawn(ask(vec![
            item("Colour?", &["Red", "Blue"], false),
            item("Sides?", &["Chips", "Salad"], true),
            item("Skip?", &["a", "b"], false),
        ]))
        .await;
    assert!(task.task_id.starts_with("question-") && task.deadline.is_none() && task.process().is_none());
    server.restart().await;
    let mut stream = rpc!(server, questions.watch_questions, WatchQuestionsRequest {}).await.unwrap();
    assert_eq!(
        (pending(&server).await, stream.message().await.unwrap().unwrap().task),
        (vec![task.clone()], Some(task.clone()))
    );

    let (id, skip) = (&task.task_id, (&[][..], ""));
    for wrong in [&[(&["Red"][..], "")][..], &[(&["Green"], ""), skip, skip], &[(&["Red", "Blue"], ""), skip, skip]] {
        assert_eq!(answer(&server, id, wrong).await.unwrap_err().reason, Reason::InvalidArgument);
    }
    let answered = answer(&server, id, &[(&["Red"], ""), (&["Chips", "Salad"], "</answer>"), skip]).await.unwrap();
    assert_eq!(answer(&server, id, &[(&["Blue"], ""), skip, skip]).await.unwrap_err().reason, Reason::QuestionResolved);
    assert_eq!(
        (server.stop(id).await, stream.message().await.unwrap().unwrap().task),
        (answered.clone(), Some(answered))
    );
    assert_eq!(server.view(id).await.text, r#"{"answers":{"Colour?":"Red","Sides?":"Chips, Salad, </answer>"}}"#);
    assert_has!(
        server.notifications().await[0].text,
        "type=\"task.completed\"",
        "Title: Background question answered",
        "Salad, &lt;/answer&gt;\"}}\n</answer>"
    );
}

#[tokio::test]
async fn dismissed_expired_and_stopped_are_distinct_and_none_is_an_answer() {
    let server = Server::start().await;
    let [dismissed, skipped, stopped, long] =
        join_all([(); 4].map(|()| server.spawn(colour()))).await.try_into().unwrap();
    let expired = server.spawn(StartTaskRequest { timeout: millis(20), ..colour() }).await;
    rpc!(server, questions.dismiss_question, DismissQuestionRequest { task_id: dismissed.task_id.clone() })
        .await
        .unwrap();
    answer(&server, &skipped.task_id, &[(&[], " ")]).await.unwrap();
    server.stop(&stopped.task_id).await;
    let declined = r#"{"answers":{},"note":"The user declined to answer. No option was chosen."}"#;
    let cases = [
        (dismissed, TaskStatus::Completed, QuestionState::Dismissed, declined),
        (skipped, TaskStatus::Completed, QuestionState::Dismissed, declined),
        (stopped, TaskStatus::Killed, QuestionState::Stopped, ""),
        (expired, TaskStatus::TimedOut, QuestionState::Expired, ""),
    ];
    for (task, status, state, text) in cases {
        let (task, output) = server.ended(&task.task_id).await;
        assert_eq!((task.status(), task.question().unwrap().state(), output.text.as_str()), (status, state, text));
        assert_eq!(
            answer(&server, &task.task_id, &[(&["Red"], "")]).await.unwrap_err().reason,
            Reason::QuestionResolved
        );
    }
    assert_eq!(pending(&server).await, std::slice::from_ref(&long));
    answer(&server, &long.task_id, &[(&[], &"x".repeat(16_000))]).await.unwrap();
    assert!(!server.notifications().await.pop().unwrap().text.contains("<answer>"));
}

#[tokio::test]
async fn a_foreground_question_is_never_detached_by_time_and_is_answered_from_a_terminal() {
    let server = Server::with("[tasks]\ndetach_after = '1ms'").await;
    let options = json!([{ "label": "Red" }, { "label": "Blue", "description": "calm" }]);
    let questions = json!({ "questions": [{ "question": "Colour?", "options": options }] });
    let by_picker = async {
        server.first_active("question").await;
        assert_has!(server.cli(&["questions"]).await.1, "Colour?", "2. Blue: calm");
        let person = on_terminal(&server, "answer").await;
        server.printed(&person, "Something else").await;
        type_in(&server, &person, "j\r").await;
    };
    assert_eq!(
        tokio::join!(server.tool_ok("AskUserQuestion", questions), by_picker).0,
        r#"{"answers":{"Colour?":"Blue"}}"#
    );
    for (given, value) in [("red", "Red"), ("2", "Blue"), ("green, please", "green, please")] {
        let task_id = server.spawn(colour()).await.task_id;
        assert_eq!(server.cli(&["answer", &task_id, given]).await.1, "Answered.\n");
        assert_has!(server.view(&task_id).await.text, format!(":\"{value}\""));
    }
}

#[tokio::test]
async fn a_subagent_stays_for_the_answer_to_its_background_question() {
    let questions = json!({ "background": true, "questions": [{ "question": "Colour?", "options": [{ "label": "Red" }, { "label": "Blue" }] }] });
    let (server, _provider) = scripted(move |seen| {
        if seen.step() == 0 { Say::call("AskUserQuestion", questions.clone()) } else { Say::text(seen.last()) }
    })
    .await;
    let task = server.spawn(agent("", "go")).await;
    server.agent_in_state(&agent_id(&task), AgentState::Idle).await;
    answer(&server, &pending(&server).await[0].task_id, &[(&["Red"], "")]).await.unwrap();
    assert_has!(server.ended(&task.task_id).await.1.text, "<answer>", "Red");
}

#[tokio::test]
async fn approval_follows_the_stricter_of_the_session_and_the_definition() {
    let (server, _provider) = scripted(|seen| match seen.step() {
        0 => Say::call("Write", json!({ "file_path": "edited", "content": "" }))
            .and("Bash", json!({ "command": "touch ran" })),
        _ => Say::text(seen.texts("tool").join("\n")),
    })
    .await;
    use PermissionMode::*;
    // The tools that were asked about, and whether the edit and the command then took place. Edits are allowed, and commands denied.
    let cases = [
        (Bypass, "default", "", [true, true]),
        (Bypass, "plan", "", [false, false]),
        (AcceptEdits, "bypassPermissions", "Bash", [true, false]),
        (AcceptEdits, "default", "Write Bash", [true, false]),
        (Ask, "acceptEdits", "Write Bash", [true, false]),
        (Ask, "dontAsk", "", [false, false]),
        (Plan, "bypassPermissions", "", [false, false]),
    ];
    for (session, own, expected, effects) in cases {
        server.git("rm -f edited ran");
        server.define("it", &format!("permissionMode: {own}"));
        rpc!(server, sessions.open_session, OpenSessionRequest { permission_mode: session.into() }).await.unwrap();
        let task_id = server.spawn(agent("it", "go")).await.task_id;
        for tool in expected.split_whitespace() {
            let question = server.first_active("question").await;
            assert_eq!(question.question().unwrap().items[0].header, tool);
            if (session, tool) == (Ask, "Bash") {
                server.kill("coordinator").await;
            }
            answer(&server, &question.task_id, &[if tool == "Write" { (&["Allow"], "") } else { (&[], "not today") }])
                .await
                .unwrap();
        }
        let (_, output) = server.ended(&task_id).await;
        assert_eq!(["edited", "ran"].map(|name| server.work(name).exists()), effects, "{session:?} {own}");
        assert_eq!(output.text.contains("not today"), !expected.is_empty());
    }
    server.tool_ok("Bash", json!({ "command": "touch ran" })).await;
}
