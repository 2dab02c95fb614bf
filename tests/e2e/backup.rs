//! Copying the state of a running server, and serving from the copy.

use crate::{prelude::*, questions::colour};

#[tokio::test]
async fn in_sqlite_a_backup_of_a_running_server_opens_whole_and_runs_nothing_again() {
    let (server, provider) = scripted(|seen| Say::text(seen.all_text())).await;
    let (ended, running) = (
        server.spawn(shell("echo kept; exit 3")).await,
        server.spawn(shell("echo x >> runs; echo early; exec sleep 600")).await,
    );
    server.ended(&ended.task_id).await;
    server.printed(&running.task_id, "early").await;
    let (question, turn, host) =
        (server.spawn(colour()).await, server.run(agent("", "first")).await.0, server.issue("local", Role::Host).await);
    let backup = server.root.join("backup").to_str().unwrap().to_owned();
    assert_eq!(server.cli(&["backup", &backup]).await, (0, "".into(), "".into()));
    assert_has!(server.cli(&["backup", &backup]).await.2, "is not empty");
    assert_has!(server.cli(&["restore", &backup]).await.2, "is not empty");

    let copy = provider.prepare("anthropic", "");
    assert_has!(copy.cli(&["restore", server.state.to_str().unwrap()]).await.2, "not a finished backup");
    assert_eq!(copy.cli(&["restore", &backup]).await.0, 0);
    let mut copy = copy.launched().await;
    copy.client = sidework_client::Client::connect_remote(&copy.address, &host.secret, None).await.unwrap();
    let (lost, output) = copy.ended(&running.task_id).await;
    assert_eq!(
        (lost.status(), output.text.as_str(), copy.view(&ended.task_id).await.text.as_str()),
        (TaskStatus::Lost, "early\n", "kept\n")
    );
    assert_eq!(
        copy.notified().await,
        [format!("task:{}:failed", ended.task_id), format!("task:{}:lost", running.task_id)]
    );
    assert_eq!(copy.cli(&["answer", &question.task_id, "Red"]).await.0, 0);
    assert_eq!(copy.converse(&agent_id(&turn), "second").await.1.text, "first\nfirst\nsecond");
    assert!(is_alive(running.process().unwrap().pid) && server.read("runs") == "x\n");
}

#[tokio::test]
async fn in_sqlite_records_that_share_a_file_share_its_copy_unless_the_backup_cannot_link() {
    let mut server = Server::start().await;
    server.run(shell("true")).await;
    let task_id = server.run(shell("true")).await.0.task_id;
    let record = format!("commands/{task_id}.record");
    server.write("refuse.c", "#include <errno.h>\nint linkat() { errno = EPERM; return -1; }");
    server.git("cc -shared -fPIC -o refuse.so refuse.c");
    for (backup, preload, names) in [("linked", "", 2), ("copied", "./refuse.so", 1)] {
        server.env.push(("LD_PRELOAD".into(), preload.into()));
        assert_eq!(server.cli(&["backup", backup]).await, (0, "".into(), "".into()));
        let copy = server.work(backup).join(&record);
        assert_eq!(std::os::unix::fs::MetadataExt::nlink(&copy.metadata().unwrap()), names);
        assert!(std::fs::read(copy).unwrap() == std::fs::read(server.state.join(&record)).unwrap());
    }
}
