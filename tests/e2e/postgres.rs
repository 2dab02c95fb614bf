//! PostgreSQL as operators really set it up.

use crate::prelude::*;

async fn query(url: &str, sql: &str) -> String {
    let done = tokio::process::Command::new("psql").args([url, "-qAtc", sql]).output().await.unwrap();
    assert!(done.status.success(), "{done:?}");
    String::from_utf8_lossy(&done.stdout).trim().into()
}

/// The URL of the server's own database, its name, and the URL of another.
fn databases(server: &Server) -> (String, String, String) {
    let url = server.store_url();
    (url.clone(), url.rsplit_once('/').unwrap().1.into(), std::env::var("SIDEWORK_TEST_POSTGRES").unwrap())
}

#[tokio::test]
#[ignore = "needs PostgreSQL; .ci/run runs it"]
async fn commits_are_synced_whatever_the_default() {
    let server = Server::prepare("");
    let (url, name, _) = databases(&server);
    query(&url, &format!("ALTER DATABASE {name} SET synchronous_commit = off")).await;
    let server = server.launched().await;
    query(&url, "ALTER TABLE sidework_coordinator.tasks ADD synced TEXT DEFAULT current_setting('synchronous_commit')")
        .await;
    server.run(shell("true")).await;
    assert_eq!(query(&url, "SELECT synced FROM sidework_coordinator.tasks").await, "on");
}

#[tokio::test]
#[ignore = "needs PostgreSQL; .ci/run runs it"]
async fn a_database_that_takes_no_writes_is_not_kept_to() {
    let server = Server::start().await;
    let (_, name, other) = databases(&server);
    query(&other, &format!("ALTER DATABASE {name} SET default_transaction_read_only = on")).await;
    query(&other, &format!("SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE datname = '{name}'"))
        .await;
    let sessions = async || {
        query(&other, &format!("SELECT sessions FROM pg_stat_database WHERE datname = '{name}'"))
            .await
            .parse::<u32>()
            .unwrap()
    };
    let before = sessions().await;
    let promote = async {
        eventually(sessions, |now| *now > before + 30).await;
        query(&other, &format!("ALTER DATABASE {name} RESET ALL")).await;
    };
    assert_eq!(tokio::join!(server.run(shell("echo written")), promote).0.1.text, "written\n");
}

#[tokio::test]
#[ignore = "needs PostgreSQL; .ci/run runs it"]
async fn tls_is_used_when_offered_and_checked_when_required() {
    let mut server = Server::prepare("");
    let (url, name, other) = databases(&server);
    server.cli(&["certs", "certs"]).await;
    for file in ["crt", "key"] {
        let pem = server.read(&format!("certs/public/tls.{file}"));
        query(
            &other,
            &format!("COPY (SELECT 1) TO PROGRAM $$cat >/dev/null; umask 077; echo '{pem}' > server.{file}$$"),
        )
        .await;
    }
    query(&other, "ALTER SYSTEM SET ssl = on").await;
    query(&other, "SELECT pg_reload_conf()").await;
    eventually(async || query(&other, "SHOW ssl").await, |ssl| ssl == "on").await;

    server.launch().await;
    let sealed = format!(
        "SELECT bool_and(ssl) FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE datname = '{name}' AND client_addr IS NOT NULL"
    );
    assert_eq!(query(&other, &sealed).await, "t");
    server.kill_all().await;
    server.cli(&["certs", "other"]).await;
    let naming = |file: &str| format!("sslrootcert={}", server.work(file).to_str().unwrap().replace('/', "%2F"));
    server.write("saved.crt", format!("\u{feff}{}", server.read("certs/ca.crt").replace('\n', "\r\n")));
    let trusted = format!("{}&sslmode=verify-full", naming("saved.crt"));
    let refused = [
        ("sslmode=require".into(), "with sslrootcert"),
        (naming("other/ca.crt"), "invalid peer certificate"),
        (naming("missing.crt"), "cannot read"),
        (naming("certs/public/tls.key"), "holds no certificate"),
    ];
    for (options, why) in refused {
        server.env.push(("SIDEWORK_STORE_URL".into(), format!("{url}?{options}")));
        assert_has!(server.cli(&["serve", "--listen", "none"]).await.2, why);
    }
    server.env.push(("SIDEWORK_STORE_URL".into(), format!("{url}?{trusted}")));
    server.launch().await;
    server.kill_all().await;
    server.env.push(("SIDEWORK_STORE_URL".into(), format!("{url}?sslmode=require")));
    server.env.push(("SSL_CERT_FILE".into(), server.work("certs/ca.crt").to_str().unwrap().into()));
    assert_eq!(server.launched().await.run(shell("echo checked")).await.1.text, "checked\n");
}

#[tokio::test]
#[ignore = "needs PostgreSQL; .ci/run runs it"]
async fn a_role_that_may_not_make_the_schemas_is_told_what_it_needs() {
    let mut server = Server::prepare("");
    let (url, name, other) = databases(&server);
    query(&other, &format!("CREATE ROLE {name} LOGIN")).await;
    server.env.push(("SIDEWORK_STORE_URL".into(), url.replace("postgres@", &format!("{name}@"))));
    assert_has!(server.cli(&["serve", "--listen", "none"]).await.2, "needs CREATE on the database");
    query(&other, &format!("GRANT CREATE ON DATABASE {name} TO {name}")).await;
    let server = server.launched().await;
    assert_has!(server.cli(&["backup", "copy"]).await.2, "pg_dump");
}
