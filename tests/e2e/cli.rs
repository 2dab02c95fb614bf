//! The command line. A task's terminal stands in for the person's.

use crate::prelude::*;

/// Runs a `sidework` command line on a terminal, and returns the task that holds it.
pub async fn on_terminal(server: &Server, arguments: &str) -> String {
    let env = [("SIDEWORK_STATE_DIR".into(), server.state.to_str().unwrap().into())].into();
    let spec = ProcessSpec {
        terminal: Some(TerminalSize::default()),
        env,
        ..process(&format!("{} {arguments}", binary().display()))
    };
    server.spawn(StartTaskRequest { session_id: "person".into(), ..request(Spec::Process(spec)) }).await.task_id
}

pub async fn type_in(server: &Server, task_id: &str, keys: &'static str) {
    rpc!(server, tasks.write_input, WriteInputRequest { task_id: task_id.into(), data: keys.into() }).await.unwrap();
}

#[tokio::test]
async fn the_call_that_starts_a_server_sees_what_happened_while_there_was_none() {
    let server = Server::prepare("");
    let ending = server.cli(&["start", "echo $$ > pid; exec sleep 600"]).await.1;
    let lasting = server.cli(&["start", "sleep 600"]).await.1;
    let pid = server.pid_in("pid").await;
    server.cli(&["shutdown", "--keep-tasks"]).await;
    signal(pid, Signal::SIGKILL);
    let keepers = async || server.processes().iter().filter(|process| process.name == "sidework-keeper").count();
    eventually(keepers, |keepers| *keepers == 1).await;
    let listed = server.cli(&["tasks"]).await.1;
    assert!(listed.contains(lasting.trim()) && !listed.contains(ending.trim()) && !listed.contains("away"), "{listed}");
    server.cli(&["shutdown"]).await;
}

#[tokio::test]
async fn a_wait_for_a_port_or_a_pattern_fails_if_nothing_is_running() {
    let server = Server::start().await;
    for (arguments, code) in [(&["wait"][..], 0), (&["wait", "--pattern", "up"], 1), (&["wait", "--port", "9"], 1)] {
        assert_eq!(server.cli(arguments).await, (code, "Nothing is running.\n".into(), "".into()));
    }
}

#[tokio::test]
async fn a_server_is_started_on_demand_and_each_caller_brings_its_own_folder_and_environment() {
    let mut server = Server::prepare("");
    server.env.push(("WHO".into(), "first".into()));
    let raced = join_all((0..3).map(|_| server.cli(&["run", "echo $WHO; exit 3"]))).await;
    assert_eq!(raced, vec![(3, "first\n".into(), "".into()); 3]);
    server.env.extend([("WHO".into(), "second".into()), ("MY_TOKEN".into(), "t".into())]);
    server.write("sub/file", "");
    assert_eq!(server.cli(&["run", "-C", "sub", "echo $WHO$MY_TOKEN ${PWD##*/}"]).await.1, "second sub\n");
    assert_eq!(server.cli(&["run", "-e", "MY_TOKEN", "sh", "-c", "echo $MY_TOKEN $0", "a  b"]).await.1, "t a b\n");
    assert_eq!(server.git(&format!("umask 027; {} run umask", binary().display())), "0027\n");
    assert_eq!(server.cli(&["shutdown"]).await.0, 0);
    assert_eq!(server.cli(&["shutdown"]).await.1, "No server is running.\n");
}

#[tokio::test]
async fn the_task_commands_work_together() {
    let server = Server::start().await;
    let id = server.cli(&["start", "-d", "red \x1b[31m", "echo up; sleep 120"]).await.1.trim_end().to_owned();
    assert_eq!(server.cli(&["wait", &id, "--pattern", "u."]).await, (0, "up\n".into(), "".into()));
    assert_has!(server.cli(&["tasks"]).await.1, format!("{id}  running"), "red \\u{1b}[31m");
    let listed: serde_json::Value = serde_json::from_str(&server.cli(&["tasks", "--json"]).await.1).unwrap();
    assert_eq!(
        (&listed["tasks"][0]["taskId"], &listed["tasks"][0]["status"]),
        (&json!(id), &json!("TASK_STATUS_RUNNING"))
    );
    assert_eq!(
        (server.cli(&["output", &id]).await.1.as_str(), server.cli(&["wait", "--timeout", "10ms"]).await.0),
        ("up\n", 124)
    );
    assert_eq!(server.cli(&["stop", &id, "--reason", "done"]).await.1, format!("{id} killed: done\n"));
    assert_eq!(
        (server.cli(&["wait", &id]).await.0, server.cli(&["output", "-f", &id]).await.1.as_str()),
        (143, "up\n")
    );
    assert_eq!((server.notified().await.len(), server.cli(&["wait"]).await.1.as_str()), (1, "Nothing is running.\n"));
    assert_eq!(server.cli(&["run", "--timeout", "10ms", "exec sleep 120"]).await.0, 124);
    assert_eq!(server.cli(&["run", "--separate-stderr", "echo o; echo e >&2"]).await, (0, "o\n".into(), "e\n".into()));
    let (code, _, said) = server.cli(&["stop", "bash-00000000"]).await;
    assert!(code == 125 && said.contains("TASK_NOT_FOUND"));
}

#[tokio::test]
async fn json_gives_the_keys_of_a_map_in_order() {
    let server = Server::with("[runner]\nlabels = ['h', 'c', 'f', 'a', 'g', 'd', 'b', 'e']").await;
    assert_has!(
        server.cli(&["--json", "runners"]).await.1,
        r#""labels":{"a":"","b":"","c":"","d":"","e":"","f":"","g":"","h":""}"#
    );
}

#[tokio::test]
async fn it_reaches_a_remote_server_and_fits_into_a_pipeline() {
    let mut server = Server::start().await;
    let token = server.cli(&["token"]).await.1;
    server.env.extend([("SIDEWORK_ADDR".into(), server.address.clone()), ("SIDEWORK_TOKEN".into(), token)]);
    let sidework = binary().display().to_string();
    assert_eq!(server.git(&format!("seq 3 | {sidework} run -i 'tac'; {sidework} run yes | head -1")), "3\n2\n1\ny\n");
    assert_eq!(server.active().await, [], "a command whose reader has gone is stopped");
}

#[tokio::test]
async fn ctrl_c_stops_the_command_and_ctrl_b_detaches_it() {
    let server = Server::start().await;
    let person = on_terminal(&server, "run 'echo up; sleep 120'").await;
    server.printed(&person, "up").await;
    type_in(&server, &person, "\x03").await;
    let (interrupted, shown) = server.ended(&person).await;
    assert!(
        shown.text.contains("killed: interrupted") && interrupted.process().unwrap().signal == 2,
        "{interrupted:?} {shown:?}"
    );
    assert_eq!(server.active().await, []);

    let person = on_terminal(&server, "run 'echo up; sleep 120'").await;
    server.printed(&person, "up").await;
    type_in(&server, &person, "\x02").await;
    assert_has!(server.ended(&person).await.1.text, "goes on in the background");
    assert_eq!(server.active().await[0].background_reason(), BackgroundReason::Detached);
}

#[tokio::test]
async fn attach_shows_the_screen_passes_keys_and_can_leave() {
    let server = Server::start().await;
    let id = server
        .cli(&["start", "-t", "echo earlier; while read line; do echo \"got $line\"; done"])
        .await
        .1
        .trim_end()
        .to_owned();
    server.printed(&id, "earlier").await;
    let person = on_terminal(&server, &format!("attach {id}")).await;
    server.printed(&person, "earlier").await;
    type_in(&server, &person, "hi\r").await;
    server.printed(&person, "got hi").await;
    type_in(&server, &person, "\x1d").await;
    assert_has!(server.ended(&person).await.1.text, "is still running");
    assert!(server.get(&id).await.is_running());
}

#[tokio::test]
async fn a_models_text_cannot_draw_on_a_terminal_but_goes_down_a_pipe_as_it_is() {
    let answer = "safe\x1b]0;title\x07\rforged";
    let (server, _provider) = scripted(move |_| Say::text(answer)).await;
    assert_eq!(server.cli(&["agents", "start", "go"]).await.1, format!("{answer}\n"));
    let agent_id = agent_id(&server.run(agent("", "go")).await.0);
    for arguments in ["agents start go", "agents attach ID", "output ID", "output -f ID"] {
        let arguments = arguments.replace("ID", &agent_id);
        let drawn = String::from_utf8(server.raw(&on_terminal(&server, &arguments).await).await).unwrap();
        assert_has!(drawn, r"safe\u{1b}]0;title\u{7}\rforged");
        assert!(!drawn.contains('\x07'), "{drawn:?}");
    }
}

#[tokio::test]
async fn top_shows_the_tree_and_its_keys_answer_detach_and_stop() {
    let questions =
        json!({ "questions": [{ "question": "Colour?", "options": [{ "label": "Red" }, { "label": "Blue" }] }] });
    let (server, _provider) = scripted(move |seen| {
        if seen.step() == 0 {
            Say::call("AskUserQuestion", questions.clone())
        } else {
            Say::bash("echo from-$((40+2)); sleep 120")
        }
    })
    .await;
    let turn = server.spawn(agent("", "the job")).await;
    let question = server.first_active("question").await;
    let person = on_terminal(&server, "top").await;
    let shows = async |part: String| {
        let screen = async || {
            rpc!(server, tasks.get_screen, GetScreenRequest { task_id: person.clone() })
                .await
                .unwrap()
                .screen
                .unwrap()
                .text
        };
        eventually(screen, |text| text.contains(&part)).await
    };
    assert_has!(
        shows(format!("\n  {}", question.task_id)).await,
        "\ndefault",
        format!("\n {}", turn.task_id),
        "the job"
    );
    type_in(&server, &person, "j").await;
    shows("2. Blue".into()).await;
    type_in(&server, &person, "a").await;
    shows("Something else".into()).await;
    type_in(&server, &person, "\r").await;
    let command = eventually(
        async || {
            server.active().await.into_iter().find(|task| task.parent_task_id == turn.task_id && task.kind == "process")
        },
        Option::is_some,
    )
    .await
    .unwrap();
    shows(command.task_id.clone()).await;
    type_in(&server, &person, "j").await;
    shows("from-42".into()).await;
    type_in(&server, &person, "d").await;
    eventually(async || server.get(&command.task_id).await.background, |detached| *detached).await;
    type_in(&server, &person, "kks").await;
    assert_eq!(server.ended(&turn.task_id).await.0.status(), TaskStatus::Killed);
    type_in(&server, &person, "q").await;
    assert_eq!(server.ended(&person).await.0.status(), TaskStatus::Completed);
}

#[tokio::test]
async fn the_doctor_names_each_fault() {
    let (server, provider) = scripted(|_| Say::stall()).await;
    let (code, said, _) = server.cli(&["doctor"]).await;
    assert!(code == 0 && said.contains("ok    provider mock") && said.contains("model default: mock/big"), "{said}");
    server.define("bad", "maxTurns: none");
    server.configure(
        &provider.settings("openai", &format!("[providers.keyless]\napi = 'openai'\nbase_url = '{}'", provider.url)),
    );
    let (code, said, _) = server.cli(&["doctor"]).await;
    assert!(
        code == 1
            && said.contains("FAULT provider keyless: the provider answered 401")
            && said.contains("bad.md: `maxTurns`"),
        "{said}"
    );
    assert_has!(Server::prepare("[tasks]\nnope = 1").cli(&["doctor"]).await.1, "FAULT server", "nope");
    assert_has!(server.cli(&["completions", "bash"]).await.1, "--keep-tasks");
}
