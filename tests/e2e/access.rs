//! TLS, tokens, roles, quotas and the audit log.

use sidework_client::Client;

use crate::{prelude::*, questions::colour};

#[tokio::test]
async fn the_public_address_can_use_tls() {
    let mut server = Server::prepare("");
    for folder in ["certs", "strangers"] {
        assert_eq!(server.cli(&["certs", folder]).await.0, 0);
    }
    assert_eq!(server.cli(&["certs", "certs"]).await.1, "");
    assert_eq!(server.cli(&["certs", "certs", "--host", "sidework.example"]).await.1, "certs/public\n");
    // As an editor on Windows would save it.
    server.write(
        "certs/public/tls.crt",
        format!("\u{feff}{}", server.read("certs/public/tls.crt").replace('\n', "\r\n")),
    );
    server.configure("[server]\ntls_cert = 'certs/public/tls.crt'\ntls_key = 'strangers/public/tls.key'");
    assert_has!(server.cli(&["serve", "--listen", "127.0.0.1:0"]).await.2, "not a certificate and its key");
    server.configure("[server]\ntls_cert = 'certs/public/tls.crt'\ntls_key = 'certs/public/tls.key'");
    server.authority = Some(server.work("certs/ca.crt"));
    let server = server.launched().await;
    assert_eq!(server.run(shell("echo sealed")).await.1.text, "sealed\n");

    let token = server.cli(&["token"]).await.1;
    let distrust =
        Client::connect_remote(&server.address, &token, Some(&server.work("strangers/ca.crt"))).await.err().unwrap();
    assert_has!(distrust, "invalid peer certificate");
    let plain = Client::connect_remote(&server.address, &token, None).await.unwrap();
    assert_has!(plain.with_patience(Default::default()).start(shell("touch ran")).await.unwrap_err(), "SIDEWORK_CA");
    assert!(!server.work("ran").exists());
}

#[tokio::test]
async fn renewing_certificates_adds_no_tenant() {
    let server = Server::prepare("");
    server.cli(&["certs", "certs", "--tenant", "acme"]).await;
    assert_has!(server.cli(&["certs", "certs", "--renew"]).await.1, "runner-acme");
    assert!(!server.work("certs/runner-local").exists());
}

#[tokio::test]
async fn renewing_certificates_forgets_no_host_and_no_tenant() {
    let server = Server::prepare("");
    server.cli(&["certs", "certs", "--host", "first.example", "--tenant", "acme"]).await;
    server.cli(&["certs", "certs", "--host", "second.example"]).await;
    let old = server.read("certs/runner-acme/tls.crt");
    assert_eq!(server.cli(&["certs", "certs", "--renew"]).await.0, 0);
    assert_has!(server.read("certs/public/names"), "first.example", "second.example", "localhost");
    assert_ne!(server.read("certs/runner-acme/tls.crt"), old);
}

#[tokio::test]
async fn a_token_is_stored_hashed_and_ends_with_its_open_calls() {
    let mut server = Server::start().await;
    let (code, secret, _) = server.cli(&["token", "issue", "--role", "host", "--name", "builder"]).await;
    assert!(
        code == 0
            && files(&server.state).iter().all(|(_, bytes)| !String::from_utf8_lossy(bytes).contains(&secret[10..40]))
    );
    server.restart().await;
    let host = Client::connect_remote(&server.address, &secret, None).await.unwrap();
    let revoke = async {
        let task = server.first_active("process").await;
        let listed = server.cli(&["token", "list"]).await.1;
        assert_has!(listed, "local", "host", "builder");
        let token_id = listed.lines().nth(1).unwrap().split(' ').next().unwrap();
        assert_eq!(server.cli(&["token", "revoke", token_id]).await.1, "Revoked.\n");
        task
    };
    let (cut, task) = tokio::join!(host.start(shell("sleep 600")), revoke);
    assert_eq!(cut.unwrap_err().reason, Reason::Unauthenticated);
    assert_eq!(host.start(shell("true")).await.unwrap_err().reason, Reason::Unauthenticated);
    assert!(server.get(&task.task_id).await.is_running());

    let brief = server.cli(&["token", "issue", "--role", "read-only", "--lifetime", "1s"]).await.1;
    let brief = Client::connect_remote(&server.address, &brief, None).await.unwrap();
    assert_eq!(
        brief.follow(&task.task_id, 0).try_collect::<Vec<_>>().await.unwrap_err().reason,
        Reason::Unauthenticated
    );
}

#[tokio::test]
async fn an_operator_takes_no_ending_and_the_log_says_who_did_what() {
    let server = Server::start().await;
    let (host, operator) = (server.issue("local", Role::Host).await, server.issue("local", Role::Operator).await);
    let task_id = host.client.start(behind(shell("sleep 600"))).await.unwrap().task.unwrap().task_id;
    let stop = rpc!(
        operator,
        tasks.stop_task,
        StopTaskRequest { task_id: task_id.clone(), reason: "too\nslow".into(), suppress_notification: true }
    );
    stop.await.unwrap();
    assert_eq!(operator.client.wait(WaitForRequest::default()).await.unwrap().ended.len(), 1);
    let ids = server.notified().await;
    assert_eq!(ids, [format!("task:{task_id}:killed")]);
    let refusals = [
        rpc!(operator, sessions.ack_notifications, AckNotificationsRequest { ids }).await.err(),
        rpc!(operator, server.shutdown, ShutdownRequest {}).await.err(),
        rpc!(host, admin.issue_token, IssueTokenRequest { role: Role::Operator.into() }).await.err(),
        rpc!(host, admin.list_audit, ListAuditRequest {}).await.err(),
    ];
    assert_eq!(refusals.map(|refusal| refusal.unwrap().reason), [Reason::NotPermitted; 4]);
    rpc!(host, tasks.delete_task, DeleteTaskRequest { task_id }).await.unwrap();
    server.run(StartTaskRequest { timeout: millis(1), ..colour() }).await;

    let entries = rpc!(operator, admin.list_audit, ListAuditRequest { limit: 5 }).await.unwrap().entries;
    let (host, operator) = (host.token_id, operator.token_id);
    assert_eq!(
        entries
            .iter()
            .rev()
            .map(|entry| format!("{}|{}|{}", entry.who, entry.action, entry.detail))
            .collect::<Vec<_>>(),
        [
            format!("{host} ci|start|sleep 600"),
            format!("{operator} ci|stop|too\nslow"),
            format!("{host} ci|delete|"),
            "owner|start|Colour?".into(),
            "deadline|stop|".into()
        ]
    );
    let table = server.cli(&["audit"]).await.1;
    assert!(table.lines().count() == 8 && table.contains("too\\nslow"), "{table}");
}

#[tokio::test]
async fn in_sqlite_an_audit_entry_past_its_retention_is_hidden_and_then_removed() {
    let mut server = Server::with("[audit]\nretention = '1h'").await;
    let listed = async |server: &Server| -> Vec<String> {
        let entries = rpc!(server, admin.list_audit, ListAuditRequest {}).await.unwrap().entries;
        entries.into_iter().map(|entry| entry.detail).collect()
    };
    let store = server.database("coordinator");
    let stored = || store.query_row("SELECT count(*) FROM audit", [], |row| row.get::<_, i64>(0)).unwrap();
    for command in [": old", ": young"] {
        server.run(shell(command)).await;
        store.execute("UPDATE audit SET seq = seq - 40 * 60 * 1000000", []).unwrap();
    }
    assert_eq!((listed(&server).await, stored()), (vec![": young".into()], 2));
    server.restart().await;
    eventually(async || stored(), |stored| *stored == 1).await;
    assert_eq!(listed(&server).await, [": young"]);
}

#[tokio::test]
async fn in_sqlite_the_audit_entries_of_a_quiet_tenant_are_removed_too() {
    let server = Server::with("[audit]\nretention = '300ms'").await;
    let store = server.database("coordinator");
    store.execute_batch("CREATE TABLE gone (tenant TEXT); CREATE TRIGGER note AFTER DELETE ON audit BEGIN INSERT INTO gone VALUES (old.tenant); END").unwrap();
    server.issue("quiet", Role::Host).await;
    server.issue("still", Role::Host).await;
    let gone =
        async || store.query_row("SELECT count(DISTINCT tenant) FROM gone", [], |row| row.get::<_, i64>(0)).unwrap();
    eventually(gone, |tenants| *tenants == 2).await;
}

#[tokio::test]
async fn each_quota_refuses_by_name_and_spares_other_tenants() {
    let provider = Provider::start(|seen| if seen.prompt() == "slow" { Say::stall() } else { Say::text("done") }).await;
    let quotas = "[tenants.acme]\nmax_tasks = 3\nmax_agents = 1\nmax_sessions = 2\nmax_daily_tokens = 10";
    let server = provider.prepare("openai", quotas).clustered().await;
    let (acme, _runner) = (server.issue("acme", Role::Host).await, server.join("acme", "acme", &[]).await);
    let start =
        |session: &str, start| acme.client.start(StartTaskRequest { session_id: session.into(), ..behind(start) });
    let refused = async |session, request, key: &str| {
        assert_has!(start(session, request).await.unwrap_err(), "QUOTA_EXCEEDED", key)
    };

    start("a", agent("", "slow")).await.unwrap();
    refused("a", agent("", "slow"), "tenants.acme.max_agents").await;
    let racing = join_all((0..10).map(|number| start(["a", "b"][number % 2], colour()))).await;
    assert_eq!(racing.iter().filter(|started| started.is_ok()).count(), 2);
    refused("a", colour(), "tenants.acme.max_tasks").await;
    server.spawn(colour()).await;
    rpc!(acme, sessions.open_session, OpenSessionRequest { session_id: "b".into() }).await.unwrap();
    refused("c", colour(), "tenants.acme.max_sessions").await;
    rpc!(acme, sessions.close_session, CloseSessionRequest { session_id: "a".into() }).await.unwrap();
    acme.client.start(agent("", "quick")).await.unwrap();
    refused("", agent("", "quick"), "tenants.acme.max_daily_tokens").await;
}
