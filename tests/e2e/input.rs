//! Input, terminals and signals.

use crate::prelude::*;

fn with_input(command: &str) -> StartTaskRequest {
    request(Spec::Process(ProcessSpec { open_stdin: true, ..process(command) }))
}

fn on_terminal(command: &str) -> StartTaskRequest {
    request(Spec::Process(ProcessSpec { terminal: Some(TerminalSize { rows: 10, columns: 40 }), ..process(command) }))
}

async fn write(
    server: &Server,
    task_id: &str,
    data: impl Into<Vec<u8>>,
    close: bool,
) -> sidework_proto::Result<WriteInputResponse> {
    rpc!(server, tasks.write_input, WriteInputRequest { task_id: task_id.into(), data: data.into().into(), close })
        .await
}

#[tokio::test]
async fn input_is_closed_unless_asked_for_and_outlasts_the_runner() {
    let server = Server::start().await;
    let prompt = "printf 'Go on? '; read a; echo \"got:$a\"";
    assert_eq!(server.run(shell(prompt)).await.1.text, "Go on? got:\n");
    assert_eq!(
        write(&server, &server.spawn(shell("sleep 120")).await.task_id, "y", false).await.unwrap_err().reason,
        Reason::InputClosed
    );

    for request in [with_input(prompt), on_terminal(prompt)] {
        let task_id = server.spawn(request).await.task_id;
        server.printed(&task_id, r"Go on\? $").await;
        server.kill("runner").await;
        write(&server, &task_id, "y\n", false).await.unwrap();
        assert!(server.ended(&task_id).await.1.text.ends_with("got:y\n"));
    }
}

#[tokio::test]
async fn a_write_waits_for_the_command_to_read_and_does_not_block_a_stop() {
    let server = Server::start().await;
    let data: Vec<u8> = (0..3_000_000u32).map(|number| (number % 251) as u8).collect();
    let reader = server
        .spawn(with_input(&format!("head -c 1 > first; echo began; {}; cat first - > copy", gate("go"))))
        .await
        .task_id;
    let mut writing = Box::pin(write(&server, &reader, data.clone(), true));
    tokio::select! { _ = &mut writing => panic!("nothing holds that much"), _ = server.printed(&reader, "began") => server.write("go", "") }
    writing.await.unwrap();
    server.ended(&reader).await;
    assert!(std::fs::read(server.work("copy")).unwrap() == data);

    let deaf = server.spawn(with_input("head -c 1 > /dev/null; echo began; sleep 120")).await.task_id;
    let (written, stopped) = tokio::join!(write(&server, &deaf, data, false), async {
        (server.printed(&deaf, "began").await, server.stop(&deaf).await).1
    });
    assert_eq!((written.unwrap_err().reason, stopped.status()), (Reason::InputClosed, TaskStatus::Killed));
}

#[tokio::test]
async fn other_data_under_the_id_of_a_write_that_was_cut_off_is_not_dropped() {
    let server = Server::start().await;
    let command = format!("head -c 1 > /dev/null; echo began; {}; tail -c 4", gate("go"));
    let task_id = server.spawn(with_input(&command)).await.task_id;
    let send = async |data: Vec<u8>, close: bool| {
        let (task_id, request_id) = (task_id.clone(), "same".into());
        rpc!(server, tasks.write_input, WriteInputRequest { task_id, request_id, data: data.into(), close }).await
    };
    tokio::select! {
        _ = send(vec![b'x'; 3_000_000], false) => panic!("nothing holds that much"),
        _ = server.printed(&task_id, "began") => server.write("go", ""),
    }
    match send(b"last".to_vec(), true).await {
        Ok(_) => assert_eq!(server.ended(&task_id).await.1.text, "began\nlast"),
        // The first got through before the server heard that its caller had left.
        Err(error) => assert_eq!(error.reason, Reason::RequestConflict),
    }
}

#[tokio::test]
async fn python_on_a_terminal_takes_ctrl_c_and_ctrl_d() {
    let server = Server::start().await;
    let task_id = server.spawn(on_terminal("PYTHON_BASIC_REPL=1 python3 -q")).await.task_id;
    let dialogue = [
        (">>>", "6*7\n"),
        ("^42\n>>>", "import time; print('a' + 'sleep'); time.sleep(60)\n"),
        ("asleep", "\x03"),
        // Some versions of Python exit by the interrupt unless another statement has run since.
        ("KeyboardInterrupt\n>>>", "7*8\n"),
        ("^56\n>>>", "\x04"),
    ];
    for (prompt, typed) in dialogue {
        server.printed(&task_id, prompt).await;
        write(&server, &task_id, typed, false).await.unwrap();
    }
    let (task, output) = server.ended(&task_id).await;
    assert_eq!(task.process().unwrap().exit_code, Some(0), "{task:?} {output:?}");
}

#[tokio::test]
async fn a_terminal_can_be_resized_and_shows_its_screen() {
    let server = Server::start().await;
    let draw = r#"trap 'printf "\033[2J\033[3;5H"; stty size' WINCH; stty size; while :; do sleep 0.02; done"#;
    let task_id = server.spawn(on_terminal(draw)).await.task_id;
    server.printed(&task_id, "10 40").await;
    rpc!(server, tasks.resize_terminal, ResizeTerminalRequest { task_id: task_id.clone(), rows: 20, columns: 60 })
        .await
        .unwrap();
    server.printed(&task_id, "20 60\n").await;
    let screen = rpc!(server, tasks.get_screen, GetScreenRequest { task_id }).await.unwrap().screen.unwrap();
    assert_eq!((screen.text.trim_end(), screen.cursor_row, screen.size.unwrap().columns), ("\n\n    20 60", 3, 60));
}

#[tokio::test]
async fn a_terminal_outlasts_the_commands_own_descriptors_and_closes_in_mid_line() {
    let server = Server::start().await;
    let task_id = server
        .spawn(on_terminal(
            "exec < /dev/null > /dev/null 2>&1; sleep 0.1; echo prompt > /dev/tty; wc -c < /dev/tty > /dev/tty",
        ))
        .await
        .task_id;
    server.printed(&task_id, "prompt").await;
    write(&server, &task_id, "abc", true).await.unwrap();
    assert_eq!(server.ended(&task_id).await.1.text, "prompt\nabc3\n");
}

#[tokio::test]
async fn git_neither_pages_nor_waits_for_an_editor() {
    let server = Server::start().await;
    server.git("git init -q -b main; for i in $(seq 200); do printf 'commit refs/heads/main\\ncommitter t <t@example.invalid> 1 +0000\\ndata <<E\\nchange %s.\\nE\\n' $i; done | git fast-import --quiet");
    for start in [shell, on_terminal] {
        assert_has!(server.run(start("git log")).await.1.text, "change 200.", "change 1.");
        assert_eq!(server.run(start("git commit --allow-empty")).await.0.status(), TaskStatus::Failed);
    }
}

#[tokio::test]
async fn a_signal_is_not_a_stop() {
    let server = Server::start().await;
    let task_id = server.spawn(shell("trap 'echo reloaded; exit 0' HUP; echo ready; sleep 120 & wait")).await.task_id;
    server.printed(&task_id, "ready").await;
    assert_eq!(server.cli(&["signal", &task_id, "hup"]).await.0, 0);
    let (task, output) = server.ended(&task_id).await;
    assert!(task.status() == TaskStatus::Completed && output.text.contains("reloaded"));
}

#[tokio::test]
async fn the_repeat_of_a_write_that_ended_the_command_succeeds() {
    let server = Server::start().await;
    let task_id = server.spawn(with_input("cat")).await.task_id;
    let write = WriteInputRequest {
        task_id: task_id.clone(),
        request_id: "last".into(),
        data: "a".into(),
        close: true,
        ..Default::default()
    };
    server.arm("coordinator-after-input");
    server.client.tasks().write_input(write.clone()).await.unwrap_err();
    assert_eq!(server.ended(&task_id).await.1.text, "a");
    server.client.tasks().write_input(write.clone()).await.unwrap();
    let other = server.client.tasks().write_input(WriteInputRequest { request_id: "late".into(), ..write }).await;
    assert_eq!(sidework_proto::Error::from(other.unwrap_err()).reason, Reason::WrongState);
}

#[tokio::test]
async fn a_line_too_long_for_a_terminal_is_refused_however_it_is_cut() {
    let server = Server::start().await;
    let task_id = server.spawn(on_terminal("stty -echo; echo ready; wc -c")).await.task_id;
    server.printed(&task_id, "ready").await;
    write(&server, &task_id, "x".repeat(3000), false).await.unwrap();
    assert_eq!(write(&server, &task_id, "x".repeat(1096), false).await.unwrap_err().reason, Reason::TooLarge);
    write(&server, &task_id, "x".repeat(1095) + "\n" + &"x".repeat(4095), true).await.unwrap();
    assert_eq!(server.ended(&task_id).await.1.text, "ready\n8191\n");
}
