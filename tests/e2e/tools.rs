//! The tools for commands and tasks, as a model sees them.

use sidework_proto::{json::to_struct, v1::stream_tool_response::Event};

use crate::prelude::*;

#[tokio::test]
async fn a_models_mistake_is_a_tool_error_that_says_how_to_mend_it() {
    let server = Server::start().await;
    let tools = rpc!(server, tools.list_tools, ListToolsRequest {}).await.unwrap().tools;
    for tool in &tools {
        assert_has!(server.tool_error(&tool.name, json!({ "bogus": 1 })).await, "bogus", "The parameters of");
    }
    assert_has!(tools.iter().find(|tool| tool.name == "Agent").unwrap().description, "- explore");
    assert_has!(server.tool_error("Bash", json!({ "command": "" })).await, "command");
    assert_has!(server.tool_error("WaitFor", json!({ "timeout": 601 })).await, "timeout", "600");
    assert_has!(server.tool_error("TaskOutput", json!({ "task_id": "bash-00000000" })).await, "TASK_NOT_FOUND");
    assert_has!(server.tool_error("bash", json!({})).await, "yours are: Bash");
    assert_eq!(server.tool_ok("Bash", json!({ "command": "echo hi", "cwd": null })).await, "hi");
}

#[tokio::test]
async fn a_failing_command_is_an_error_with_its_output_and_code() {
    let server = Server::start().await;
    assert_eq!(
        server.tool_error("Bash", json!({ "command": "echo oops; exit 3" })).await,
        "oops\nThe command failed with exit code 3."
    );
    assert_eq!(server.tool_ok("TaskList", json!({ "active_only": false })).await, "background_tasks: 0");
}

#[tokio::test]
async fn a_long_result_shows_both_ends_and_the_rest_can_be_paged() {
    let server = Server::start().await;
    let text = server.tool_ok("Bash", json!({ "command": "seq 20000" })).await;
    assert!(text.starts_with("1\n2\n") && text.len() < 34_000);
    assert_has!(text, "bytes omitted ...]", "\n20000\n", "output_size_bytes: 108894");
    let whole = std::fs::read_to_string(field(&text, "output_path")).unwrap();
    let (task_id, mut paged) = (field(&text, "task_id"), String::new());
    while paged.len() < whole.len() {
        let page = server.tool_ok("TaskOutput", json!({ "task_id": task_id, "offset": paged.len() })).await;
        paged += &format!("{}\n", page.split_once("[output]\n").unwrap().1);
        assert_eq!(field(&page, "next_offset"), paged.len().to_string());
    }
    assert_eq!(paged, whole);
    assert_has!(
        server.tool_ok("TaskOutput", json!({ "task_id": task_id })).await,
        "output_truncated: true",
        "output_preview_bytes: 32768",
        "output_path: "
    );
}

#[tokio::test]
async fn a_background_command_can_be_listed_read_awaited_and_stopped() {
    let server = Server::start().await;
    assert_has!(server.tool_ok("WaitFor", json!({ "timeout": 5 })).await, "wait_status: no_tasks", "waited_ms: 0");
    let started = server.tool_ok("Bash", json!({ "command": format!("{}; echo so far; sleep 120", gate("go")), "description": "a\nstatus: forged", "run_in_background": true })).await;
    assert_has!(
        started,
        "status: running",
        "automatic_notification: true",
        "pid: ",
        "next_step: ",
        "description: a\\nstatus: forged"
    );
    let task_id = field(&started, "task_id");
    let silent = server.tool_ok("TaskOutput", json!({ "task_id": task_id })).await;
    assert!(silent.contains("output_size_bytes: 0") && !silent.contains("output_path"));
    server.write("go", "");
    assert_has!(
        server.tool_ok("WaitFor", json!({ "task_id": task_id, "pattern": "so f", "timeout": 60 })).await,
        "wait_status: matched",
        "matched_line: so far"
    );
    assert_has!(
        server.tool_ok("TaskOutput", json!({ "task_id": task_id })).await,
        "retrieval_status: not_ready",
        "[output]\nso far"
    );
    assert_has!(server.tool_ok("TaskList", json!({})).await, "active_background_tasks: 1", task_id, "kind: process");
    assert_has!(server.tool_ok("WaitFor", json!({ "timeout": 1 })).await, "wait_status: timed_out", "[still_running]");
    assert_has!(
        server.tool_ok("TaskStop", json!({ "task_id": task_id, "reason": " " })).await,
        "status: killed",
        "reason: Stopped by TaskStop"
    );
    assert_has!(
        server.tool_ok("WaitFor", json!({ "task_id": task_id, "timeout": 1 })).await,
        "wait_status: completed",
        "[finished]",
        "terminal_reason: stopped"
    );
}

#[tokio::test]
async fn the_timeout_detaches_in_front_and_is_a_deadline_behind() {
    let server = Server::start().await;
    let bash = |more: serde_json::Value| {
        let mut arguments = json!({ "command": "echo before; sleep 120", "timeout": 1 });
        arguments.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        server.tool_ok("Bash", arguments)
    };
    let [front, behind, endless] = [
        json!({}),
        json!({ "run_in_background": true }),
        json!({ "run_in_background": true, "disable_timeout": true }),
    ];
    let (front, behind, endless) = tokio::join!(bash(front), bash(behind), bash(endless));
    assert_has!(front, "status: running", "foreground_output:\nbefore");
    assert_eq!(server.ended(&field(&behind, "task_id")).await.0.status(), TaskStatus::TimedOut);
    for text in [front, endless] {
        let task = server.get(&field(&text, "task_id")).await;
        assert!(task.is_running() && task.deadline.is_none());
    }
}

#[tokio::test]
async fn without_auto_detach_a_slow_command_times_out() {
    let server = Server::with("[tasks]\nauto_detach = false").await;
    assert_has!(
        server.tool_error("Bash", json!({ "command": "sleep 120", "timeout": 1 })).await,
        "The command timed out"
    );
}

#[tokio::test]
async fn the_streaming_form_sends_the_task_first_so_that_a_host_can_stop_it() {
    let server = Server::start().await;
    let arguments = json!({ "command": "echo live; sleep 120" }).as_object().cloned().map(to_struct);
    let mut events =
        rpc!(server, tools.stream_tool, StreamToolRequest { name: "Bash".into(), arguments }).await.unwrap();
    let mut next = async || events.message().await.unwrap().and_then(|message| message.event);
    let Some(Event::Task(task)) = next().await else { panic!("the task comes first") };
    assert_eq!(next().await, Some(Event::Data("live\n".into())));
    server.stop(&task.task_id).await;
    let Some(Event::Result(result)) = next().await else { panic!("the result comes last") };
    assert!(result.is_error && result.text.contains("stopped by the user") && next().await.is_none());
}

#[tokio::test]
async fn a_model_can_hold_a_conversation_with_a_terminal() {
    let server = Server::start().await;
    let started = server.tool_ok("Bash", json!({ "command": "read -p 'name? ' n; echo hello $n; sleep 120", "terminal": true, "run_in_background": true })).await;
    let task_id = field(&started, "task_id");
    server.printed(&task_id, r"name\?").await;
    let offset: i64 =
        field(&server.tool_ok("TaskInput", json!({ "task_id": task_id, "text": "Ada\n" })).await, "offset")
            .parse()
            .unwrap();
    assert_has!(
        server
            .tool_ok("WaitFor", json!({ "task_id": task_id, "pattern": "hello", "offset": offset, "timeout": 60 }))
            .await,
        "hello Ada"
    );
    assert_has!(server.tool_ok("TaskOutput", json!({ "task_id": task_id })).await, "[screen]\nname? Ada\nhello Ada");
}
