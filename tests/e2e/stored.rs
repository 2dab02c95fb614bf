//! What an earlier release stored opens whole. The files under `stored/` are never rewritten.

use crate::{prelude::*, workflows};

#[tokio::test]
async fn in_sqlite_the_first_format_opens_whole() {
    let provider = Provider::start(|seen| Say::text(seen.all_text())).await;
    let server = provider.prepare("openai", "[tasks]\nretention = '100years'");
    std::fs::create_dir(&server.state).unwrap();
    server.database("coordinator").execute_batch(include_str!("stored/1/coordinator.sql")).unwrap();
    server.database("subagent").execute_batch(include_str!("stored/1/subagent.sql")).unwrap();
    let id_of = |kind: &str| -> String {
        server
            .database("coordinator")
            .query_row("SELECT id FROM tasks WHERE kind = ?1", [kind], |row| row.get(0))
            .unwrap()
    };
    let [command, question, run] = ["process", "question", "workflow"].map(id_of);
    server.write(&format!("../state/tasks/{command}/record"), include_bytes!("stored/1/record"));
    server.write(&format!("../state/tasks/{command}/output.log"), include_bytes!("stored/1/output.log"));
    let server = server.launched().await;

    let (task, output) = server.ended(&command).await;
    assert_eq!((task.process().unwrap().exit_code, output.text.as_str()), (Some(3), "stored\n"));
    assert_eq!(server.notified().await, [format!("task:{command}:failed"), format!("task:{run}:completed")]);
    assert_eq!(server.cli(&["answer", &question, "Blue"]).await.1, "Answered.\n");

    let resumed = WorkflowSpec { resume_from_run_id: run, ..workflows::launch("return agent('the call')") };
    assert_eq!((workflows::finish(&server, resumed).await.1.as_str(), provider.count()), ("\"first answer\"", 0));
    let agents = rpc!(server, agents.list_agents, ListAgentsRequest {}).await.unwrap().agents;
    assert_eq!(server.converse(&agents[0].agent_id, "more").await.1.text, "the first prompt\nfirst answer\nmore");
}
