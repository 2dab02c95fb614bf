//! What a long history, and a crowd of running commands, cost.

use futures::{StreamExt, future::join_all, stream};
use sidework_client::{Client, Target};
use sidework_proto::v1::*;

use crate::{
    Samples,
    commands::{IN_FLIGHT, argv, run_true},
    row, rpc,
    support::server::Server,
};

/// A server with copies of one real task's row and audit entry, and the ids of some of them.
async fn with_history(tasks: usize) -> (Server, Vec<String>) {
    let mut server = Server::start().await;
    run_true(&server).await;
    server.kill_all().await;
    let id = ["substr('0123456789abcdefghijklmnopqrstuvwxyz', abs(random()) % 36 + 1, 1)"; 8].join(" || ");
    let copies = format!("WITH RECURSIVE copies(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < {tasks})");
    let database = server.database("coordinator");
    let sql = format!(
        "PRAGMA cache_size = -1000000;
         {copies} INSERT OR IGNORE INTO tasks SELECT 'bash-' || {id}, tenant, session, seq + n, kind, ' ' || lower(hex(randomblob(16))),
             shelf, slot, owner, parent, worker, wake_at + n, life, task, facts, runner FROM tasks, copies;
         {copies} INSERT INTO audit SELECT tenant, seq - {tasks} - 1 + n, body FROM audit, copies"
    );
    database.execute_batch(&sql).unwrap();
    let mut sample = database.prepare("SELECT id FROM tasks ORDER BY random() LIMIT 1000").unwrap();
    let ids = sample.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect();
    drop(sample);
    drop(database);
    (server.launched().await, ids)
}

pub async fn history() {
    let mut servers = [with_history(1_000_000).await, with_history(1000).await];
    nix::unistd::sync();
    let mut times: [[Samples; 4]; 2] = Default::default();
    for round in 0..10 {
        for ((server, ids), [lists, gets, starts, restarts]) in servers.iter_mut().zip(&mut times) {
            let list = || {
                rpc!(
                    server,
                    tasks.list_tasks,
                    ListTasksRequest { active_only: Some(false), include_foreground: true, limit: 100 }
                )
            };
            lists.repeat(50, async || assert_eq!(list().await.unwrap().tasks.len(), 100)).await;
            for task_id in &ids[round * 100..][..100] {
                gets.time(server.get(task_id)).await;
            }
            starts.repeat(200, async || run_true(server).await).await;
            server.kill_all().await;
            restarts.time(server.launch()).await;
        }
    }
    let [many, few] = times;
    for ((measure, mut many), mut few) in
        ["List 100", "Get", "Start to result", "Restart"].into_iter().zip(many).zip(few)
    {
        row(
            &format!("{measure}, with 1,000,000 stored tasks; the floor has 1,000"),
            "ms",
            many.median(),
            Some(few.median()),
            &[],
        );
    }
}

pub async fn crowd() {
    const TASKS: usize = 5000;
    let mut server = Server::with(&format!("[tasks]\nmax_running = {TASKS}")).await;
    let starts = stream::iter(0..TASKS).map(|_| server.spawn(argv(&["sleep", "600"]))).buffer_unordered(IN_FLIGHT);
    let ids: Vec<_> = starts.map(|task| task.task_id).collect().await;
    // The socket keeps its name through the restart.
    let client = Client::connect(&Target::Local(server.state.clone())).await.unwrap();
    let wait = |task_id: &String| {
        let (client, request) =
            (client.clone(), WaitForRequest { task_ids: vec![task_id.clone()], ..Default::default() });
        tokio::spawn(async move { client.wait(request).await.unwrap().ended[0].task.as_ref().unwrap().status() })
    };
    let waiters: Vec<_> = ids.iter().map(wait).collect();
    let see_all = async |server: &Server| {
        let alive = async |task_id| assert_eq!(server.get(task_id).await.process().unwrap().live_pids.len(), 1);
        stream::iter(ids.iter().map(String::as_str)).for_each_concurrent(64, alive).await
    };
    see_all(&server).await;
    server.kill_all().await;
    let [mut restart, mut close]: [Samples; 2] = Default::default();
    restart.time(async { (server.launch().await, see_all(&server).await) }).await;
    row(
        "Restart with 5,000 running commands and their waiters, until each is seen alive",
        "ms",
        restart.median(),
        None,
        &[],
    );
    let closing = async {
        (rpc!(server, sessions.close_session, CloseSessionRequest {}).await.unwrap(), join_all(waiters).await)
    };
    assert!(close.time(closing).await.1.into_iter().all(|status| status.unwrap() == TaskStatus::Killed));
    row("Close their session, until every waiter has heard", "ms", close.median(), None, &[]);
}
