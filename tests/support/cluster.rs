//! More runners for a server, which join it over mutual TLS, and callers with tokens of their own.

use std::{fs, path::PathBuf, process::Stdio};

use sidework_client::Client;
use sidework_proto::v1::*;

use super::{eventually, server::Server};
use crate::rpc;

/// Killed when it is dropped, which leaves its commands running.
pub struct JoinedRunner {
    pub id: String,
    pub folder: PathBuf,
    pub process: tokio::process::Child,
}

impl Server {
    /// Makes certificates for the tenants `local` and `acme`, and opens the internal address.
    pub async fn clustered(mut self) -> Server {
        let certs = self.root.join("certs");
        assert_eq!(self.cli(&["certs", certs.to_str().unwrap(), "--tenant", "local", "--tenant", "acme"]).await.0, 0);
        self.env.push(("SIDEWORK_CLUSTER_CREDENTIALS".into(), certs.join("coordinator").to_str().unwrap().into()));
        self.env.push(("SIDEWORK_CLUSTER_LISTEN".into(), "127.0.0.1:0".into()));
        self.launched().await
    }

    /// The address that the server logged as `key=…`.
    pub fn logged(&self, key: &str) -> String {
        self.log().split_once(&format!("{key}=")).unwrap().1.split_whitespace().next().unwrap().into()
    }

    /// Its state and workspace are under `name`, so the same name gives the same runner again.
    pub fn runner_command(&self, name: &str, tenant: &str, variables: &[(&str, &str)]) -> tokio::process::Command {
        let (folder, mut command) = (self.root.join(name), self.command());
        fs::create_dir_all(folder.join("work")).unwrap();
        command
            .args(["serve", "runner"])
            .current_dir(folder.join("work"))
            .env("SIDEWORK_STATE_DIR", folder.join("state"));
        command
            .env("SIDEWORK_CLUSTER_COORDINATORS", self.logged("cluster"))
            .env("SIDEWORK_RUNNER_LISTEN", "127.0.0.1:0");
        command.env("SIDEWORK_CLUSTER_CREDENTIALS", self.root.join(format!("certs/runner-{tenant}")));
        command.env("SIDEWORK_RUNNER_TENANT", tenant).envs(variables.iter().copied());
        let mut command = tokio::process::Command::from(command);
        command.kill_on_drop(true);
        command
    }

    pub async fn join(&self, name: &str, tenant: &str, variables: &[(&str, &str)]) -> JoinedRunner {
        let process = self.runner_command(name, tenant, variables).stderr(Stdio::null()).spawn().unwrap();
        let folder = self.root.join(name);
        let id = eventually(async || fs::read_to_string(folder.join("state/runner-id")), Result::is_ok).await.unwrap();
        self.runner_in_state(id.trim(), RunnerState::Connected).await;
        JoinedRunner { id: id.trim().into(), folder, process }
    }

    pub async fn runner_in_state(&self, runner_id: &str, state: RunnerState) {
        let list = async || rpc!(self, admin.list_runners, ListRunnersRequest {}).await.unwrap().runners;
        eventually(list, |runners| {
            runners.iter().any(|runner| runner.runner_id == runner_id && runner.state() == state)
        })
        .await;
    }

    pub async fn issue(&self, tenant: &str, role: Role) -> Holder {
        let issued = rpc!(
            self,
            admin.issue_token,
            IssueTokenRequest { tenant: tenant.into(), role: role.into(), name: "ci".into() }
        );
        let IssueTokenResponse { token, secret } = issued.await.unwrap();
        let client = Client::connect_remote(&self.address, &secret, None).await.unwrap();
        Holder { client, token_id: token.unwrap().token_id, secret }
    }
}

pub struct Holder {
    pub client: Client,
    pub token_id: String,
    pub secret: String,
}
