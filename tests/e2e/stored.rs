//! What an earlier release stored opens whole. The files under `stored/` are never rewritten.

use crate::{prelude::*, workflows};

/// Where a command's record and log lay.
const IN_FOLDERS: [&str; 2] = ["tasks/ID/record", "tasks/ID/output.log"];
const IN_ONE_FOLDER: [&str; 2] = ["commands/ID.record", "commands/ID.log"];

macro_rules! stored {
    ($format:literal, $paths:expr) => {
        opens_whole(
            [
                include_str!(concat!("stored/", $format, "/coordinator.sql")),
                include_str!(concat!("stored/", $format, "/subagent.sql")),
            ],
            [
                include_bytes!(concat!("stored/", $format, "/record")),
                include_bytes!(concat!("stored/", $format, "/output.log")),
            ],
            $paths,
        )
    };
}

#[tokio::test]
async fn in_sqlite_the_first_format_opens_whole() {
    stored!(1, IN_FOLDERS).await;
}

#[tokio::test]
async fn in_sqlite_the_second_format_opens_whole() {
    let server = stored!(2, IN_FOLDERS).await;

    let holder = sidework_client::Client::connect_remote(&server.address, "fixture", None).await.unwrap();
    let audit = holder.admin().list_audit(ListAuditRequest::default()).await.unwrap().into_inner().entries;
    assert_eq!(audit.last().unwrap().detail, "echo stored; exit 3");
}

#[tokio::test]
async fn in_sqlite_the_third_format_opens_whole() {
    stored!(3, IN_ONE_FOLDER).await;
}

#[tokio::test]
async fn in_sqlite_the_fourth_format_opens_whole() {
    stored!(4, IN_ONE_FOLDER).await;
}

async fn opens_whole([coordinator, subagent]: [&str; 2], files: [&[u8]; 2], paths: [&str; 2]) -> Server {
    let provider = Provider::start(|seen| Say::text(seen.all_text())).await;
    let server = provider.prepare("openai", "[tasks]\nretention = '100years'\n[audit]\nretention = '100years'");
    std::fs::create_dir(&server.state).unwrap();
    server.database("coordinator").execute_batch(coordinator).unwrap();
    server.database("subagent").execute_batch(subagent).unwrap();
    let id_of = |kind: &str| -> String {
        server
            .database("coordinator")
            .query_row("SELECT id FROM tasks WHERE kind = ?1 ORDER BY seq", [kind], |row| row.get(0))
            .unwrap()
    };
    let [command, question, run] = ["process", "question", "workflow"].map(id_of);
    for (path, bytes) in paths.into_iter().zip(files) {
        server.write(&format!("../state/{}", path.replace("ID", &command)), bytes);
    }
    // As a file manager leaves beside the first layout's folders.
    server.write("../state/tasks/.directory", "");
    server.write("../state/coordinator-id", "coordinator-00000000");
    let server = server.launched().await;

    let (task, output) = server.ended(&command).await;
    assert_eq!((task.process().unwrap().exit_code, output.text.as_str()), (Some(3), "stored\n"));
    assert_eq!(server.notified().await, [format!("task:{command}:failed"), format!("task:{run}:completed")]);
    assert_eq!(server.cli(&["answer", &question, "Blue"]).await.1, "Answered.\n");

    let resumed = WorkflowSpec { resume_from_run_id: run, ..workflows::launch("return agent('the call')") };
    assert_eq!((workflows::finish(&server, resumed).await.1.as_str(), provider.count()), ("\"first answer\"", 0));
    let agents = rpc!(server, agents.list_agents, ListAgentsRequest {}).await.unwrap().agents;
    assert_eq!(server.converse(&agents[0].agent_id, "more").await.1.text, "the first prompt\nfirst answer\nmore");
    server
}
