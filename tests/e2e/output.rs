//! Output: the raw log, the view for a model, readers, and the caps.

use crate::prelude::*;

fn disk_used(server: &Server) -> usize {
    files(&server.state.join("commands"))
        .iter()
        .filter(|(path, _)| path.extension().is_some_and(|ending| ending == "log"))
        .map(|(_, bytes)| bytes.len())
        .sum()
}

fn peak_memory(pid: i32) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap().parse::<u64>().unwrap() << 10
}

#[tokio::test]
async fn the_log_keeps_order_and_raw_bytes_and_the_view_is_clean() {
    let server = Server::start().await;
    let (task, output) =
        server.run(shell(r"echo 1; echo 2 >&2; echo 3; echo 4 > /dev/stderr; printf 'a\xff\0b'")).await;
    assert_eq!(
        (output.text.as_str(), server.raw(&task.task_id).await),
        ("1\n2\n3\n4\na\u{fffd}b", b"1\n2\n3\n4\na\xff\0b".to_vec())
    );

    let (task, output) = server
        .run(shell(r"for i in $(seq 3000); do printf '\r\033[K\033[32m%s\033[0m' $i; done; printf '\nend\r\n'"))
        .await;
    assert_eq!((output.text.as_str(), output.truncated), ("3000\nend\n", false));
    assert_eq!(server.raw(&task.task_id).await.len() as i64, output.total_bytes);
}

#[tokio::test]
async fn a_huge_output_keeps_its_end_counts_the_rest_and_is_never_held_in_memory() {
    let server = Server::start().await;
    let services = ["coordinator", "runner"].map(|name| server.service_pid(name).unwrap());
    let before = services.map(peak_memory);
    for command in ["seq 8000000; echo LAST >&2; exit 1", "head -c 50000000 /dev/zero | tr '\\0' a; echo LAST"] {
        let task_id = server.run(shell(command)).await.0.task_id;
        let view =
            rpc!(server, tasks.get_task_output, GetTaskOutputRequest { task_id: task_id.clone(), max_bytes: 8000 })
                .await
                .unwrap()
                .output
                .unwrap();
        assert!(view.text.ends_with("LAST\n") && view.truncated);
        assert_eq!((view.text.len(), view.omitted_bytes), (8000, view.total_bytes - 8000));
        let page = rpc!(
            server,
            tasks.read_output,
            ReadOutputRequest { task_id: task_id.clone(), offset: 7, max_bytes: i64::MAX }
        )
        .await
        .unwrap();
        assert_eq!(page.next_offset, 7 + (2 << 20));
        assert_eq!(server.raw(&task_id).await.len() as i64, view.total_bytes);
    }
    for (pid, before) in services.into_iter().zip(before) {
        assert!(peak_memory(pid) - before < 30 << 20, "it grew by {}", peak_memory(pid) - before);
    }
}

#[tokio::test]
async fn a_reader_resumes_at_any_offset_with_no_gap_or_repeat() {
    let server = Server::start().await;
    let task_id = server.spawn(shell(&format!("seq 5; {}; seq 6 10; exit 4", gate("go")))).await.task_id;
    let mut seen = Vec::new();
    while seen.len() < 10 {
        let request = rpc!(
            server,
            tasks.follow_output,
            FollowOutputRequest { task_id: task_id.clone(), offset: seen.len() as i64, max_bytes: 3 }
        );
        seen.extend(request.await.unwrap().message().await.unwrap().unwrap().data);
    }
    let live = server.client.follow(&task_id, 10).try_collect::<Vec<_>>();
    let (live, ()) = tokio::join!(live, async {
        (server.kill("runner").await, server.kill("coordinator").await, server.write("go", "")).2
    });
    let live = live.unwrap();
    seen.extend(live.iter().flat_map(|chunk| chunk.data.clone()));
    assert_eq!(String::from_utf8(seen).unwrap(), "1\n2\n3\n4\n5\n6\n7\n8\n9\n10\n");
    assert_eq!(live.last().unwrap().task.as_ref().unwrap().process().unwrap().exit_code, Some(4));
}

#[tokio::test]
async fn a_stalled_reader_slows_neither_the_command_nor_another_reader() {
    let server = Server::start().await;
    let task_id = server.spawn(shell(&format!("{}; head -c 40000000 /dev/zero", gate("go")))).await.task_id;
    let _stalled =
        join_all((0..3).map(|_| rpc!(server, tasks.follow_output, FollowOutputRequest { task_id: task_id.clone() })))
            .await;
    server.write("go", "");
    assert_eq!(server.raw(&task_id).await.len(), 40_000_000);
}

#[tokio::test]
async fn past_its_cap_a_log_keeps_both_ends_and_the_task_lives() {
    let server = Server::with("[output]\nmax_per_task = '100KB'").await;
    let (task, output) = server.run(shell("seq 500000")).await;
    assert_eq!(
        (task.status(), output.output_path.as_str(), output.dropped_bytes),
        (TaskStatus::Completed, "", output.total_bytes - 100_000)
    );
    assert!(
        output.text.starts_with("1\n2\n")
            && output.text.ends_with("\n500000\n")
            && output.notice.contains("output.max_per_task")
    );
    let whole: String = (1..=500_000).map(|number| format!("{number}\n")).collect();
    let chunks: Vec<_> = server.client.follow(&task.task_id, 0).try_collect().await.unwrap();
    for chunk in &chunks {
        assert!(whole.as_bytes()[..chunk.next_offset as usize].ends_with(&chunk.data));
    }
    assert_eq!(
        (chunks.iter().map(|chunk| chunk.skipped_bytes).sum::<i64>(), disk_used(&server)),
        (output.dropped_bytes, 100_000)
    );
}

#[tokio::test]
async fn past_the_total_old_logs_expire_and_say_so() {
    let mut server = Server::with("[output]\nmax_per_task = '1MB'\nmax_total = '5MB'").await;
    let mut ids = Vec::new();
    for round in 0..10 {
        if round == 6 {
            server.restart().await;
        }
        ids.push(server.ended(&server.spawn(shell("seq 500000")).await.task_id).await.0.task_id);
        eventually(async || disk_used(&server), |used| *used <= 4_000_000).await;
    }
    let (oldest, newest) = (server.view(&ids[0]).await, server.view(&ids[9]).await);
    assert_eq!((oldest.text.as_str(), oldest.dropped_bytes), ("", newest.total_bytes));
    assert!(oldest.notice.contains("expired") && newest.text.ends_with("500000\n"));
    assert_has!(
        rpc!(server, tasks.read_output, ReadOutputRequest { task_id: ids[0].clone() }).await.unwrap().notice,
        "expired"
    );
}

#[tokio::test]
async fn with_no_old_logs_left_running_ones_shrink() {
    let server = Server::with("[output]\nmax_per_task = '1MB'\nmax_total = '2MB'").await;
    let tasks = join_all((0..6).map(|_| server.spawn(shell("seq 500000; sleep 120")))).await;
    for task in &tasks {
        eventually(async || server.view(&task.task_id).await.text.ends_with("\n500000\n"), |ended| *ended).await;
    }
    eventually(async || disk_used(&server), |used| *used <= 2_000_000).await;
    assert!(server.active().await.len() == 6 && server.view(&tasks[0].task_id).await.text.ends_with("\n500000\n"));
}

#[tokio::test]
async fn many_middling_logs_count_towards_the_total() {
    let server = Server::with("[output]\nmax_total = '1MiB'").await;
    let tasks =
        join_all((0..80).map(|_| server.spawn(shell("head -c 16000 /dev/zero; echo end; exec sleep 120")))).await;
    join_all(tasks.iter().map(|task| server.printed(&task.task_id, "end"))).await;
    eventually(async || disk_used(&server), |used| *used <= 1 << 20).await;
}

#[tokio::test]
async fn records_expire_or_are_deleted_with_their_logs_but_not_while_anything_runs() {
    let server = Server::with("[tasks]\nretention = '1s'").await;
    let with_leftover = server.run(shell("sleep 120 &")).await.0.task_id;
    let [deleted, expiring] =
        [server.run(shell("echo x")).await.0.task_id, server.spawn(shell("echo y")).await.task_id];
    let delete = |task_id: &String| rpc!(server, tasks.delete_task, DeleteTaskRequest { task_id: task_id.clone() });
    assert_eq!(delete(&with_leftover).await.unwrap_err().reason, Reason::WrongState);
    delete(&deleted).await.unwrap();
    let find = async || rpc!(server, tasks.get_task, GetTaskRequest { task_id: expiring.clone() }).await;
    assert_eq!(eventually(find, Result::is_err).await.unwrap_err().reason, Reason::TaskNotFound);
    assert_eq!((server.commands_with_files(), server.notified().await), ([with_leftover].into(), vec![]));
    rpc!(server, sessions.close_session, CloseSessionRequest {}).await.unwrap();
    eventually(
        async || rpc!(server, sessions.list_sessions, ListSessionsRequest {}).await.unwrap().sessions,
        Vec::is_empty,
    )
    .await;
}

#[tokio::test]
async fn separate_stderr_labels_each_chunk() {
    let server = Server::start().await;
    let spec =
        ProcessSpec { separate_stderr: true, ..process("for i in $(seq 200); do echo out$i; echo err$i >&2; done") };
    let chunks: Vec<_> = server.client.run(request(Spec::Process(spec))).try_collect().await.unwrap();
    for (stream, word) in [(OutputStream::Stdout, "out"), (OutputStream::Stderr, "err")] {
        let bytes: Vec<u8> =
            chunks.iter().filter(|chunk| chunk.stream() == stream).flat_map(|chunk| chunk.data.clone()).collect();
        assert_eq!(
            String::from_utf8(bytes).unwrap(),
            (1..=200).map(|number| format!("{word}{number}\n")).collect::<String>()
        );
    }
}

#[tokio::test]
async fn a_task_without_a_log_reads_as_empty_and_says_why() {
    let server = Server::start().await;
    let task_id = server.run(shell("echo gone")).await.0.task_id;
    files(&server.state.join("commands")).into_iter().for_each(|(path, _)| std::fs::remove_file(path).unwrap());
    let read = rpc!(server, tasks.read_output, ReadOutputRequest { task_id }).await.unwrap();
    assert_eq!((read.data.len(), read.notice.as_str()), (0, "the runner has no log for this task"));
}
