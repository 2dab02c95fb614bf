//! Every public call, found from the descriptors, is tried with other people's ids.

use prost::{
    Message,
    bytes::{Buf, BufMut},
};
use prost_reflect::{DescriptorPool, DynamicMessage, MethodDescriptor};
use tonic::{
    Code, Status,
    codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
};

use crate::{prelude::*, questions, workflows};

const SECRET: &str = "confidential";

struct Raw;

impl Codec for Raw {
    type Encode = Vec<u8>;
    type Decode = Vec<u8>;
    type Encoder = Raw;
    type Decoder = Raw;

    fn encoder(&mut self) -> Raw {
        Raw
    }

    fn decoder(&mut self) -> Raw {
        Raw
    }
}

impl Encoder for Raw {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, item: Vec<u8>, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put_slice(&item);
        Ok(())
    }
}

impl Decoder for Raw {
    type Item = Vec<u8>;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Vec<u8>>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining()).into()))
    }
}

/// One tenant's work of every kind.
struct Victim {
    server: Server,
    provider: Provider,
    /// Of a running command, an ended one, a question, an external task, a turn and a run.
    task_ids: Vec<String>,
    agent_id: String,
    token_id: String,
    runner_id: String,
}

/// One request, and whether it names something of the victim's that must then be refused.
struct Attempt {
    method: MethodDescriptor,
    fields: serde_json::Value,
    names_victim: bool,
}

impl Victim {
    async fn new() -> Victim {
        let provider = Provider::start(|_| Say::stall()).await;
        let server = provider.prepare("openai", "").clustered().await;
        server.write(".claude/workflows/saved.js", workflows::script("").replace("A test.", SECRET));
        let terminal = ProcessSpec { terminal: Some(Default::default()), ..process(&format!("echo {SECRET}; cat")) };
        let external =
            Spec::External(ExternalSpec { kind: "deploy".into(), lease: millis(600_000), ..Default::default() });
        let run = Spec::Workflow(workflows::launch(&format!("return agent('{SECRET}')")));
        let starts = [
            request(Spec::Process(terminal)),
            shell(&format!("echo {SECRET}")),
            questions::colour(),
            request(external),
            agent("", SECRET),
            request(run),
        ];
        let mut tasks = Vec::new();
        for start in starts {
            let request_id = format!("request-{}", tasks.len());
            tasks.push(server.spawn(StartTaskRequest { description: SECRET.into(), request_id, ..start }).await);
        }
        server.printed(&tasks[0].task_id, SECRET).await;
        server.ended(&tasks[1].task_id).await;
        provider.reached(2).await;
        let (agent_id, runner_id) = (agent_id(&tasks[4]), tasks[0].process().unwrap().runner_id.clone());
        let token_id = server.issue("local", Role::Host).await.token_id;
        Victim {
            server,
            provider,
            task_ids: tasks.into_iter().map(|task| task.task_id).collect(),
            agent_id,
            token_id,
            runner_id,
        }
    }

    /// All that an intruder might have changed.
    async fn state(&self) -> String {
        let server = &self.server;
        let mut tasks = Vec::new();
        for task_id in &self.task_ids {
            let task = server.get(task_id).await;
            tasks.push((task.status(), task.stopping, server.view(task_id).await.text));
        }
        let sessions = rpc!(server, sessions.list_sessions, ListSessionsRequest {}).await.unwrap();
        let audit = rpc!(server, admin.list_audit, ListAuditRequest {}).await.unwrap().entries;
        let audit: Vec<_> = audit.into_iter().filter(|entry| entry.who != "owner").collect();
        let screen = rpc!(server, tasks.get_screen, GetScreenRequest { task_id: self.task_ids[0].clone() })
            .await
            .unwrap()
            .screen;
        let agent = server.agent(&self.agent_id).await;
        format!("{:#?}", (tasks, sessions, audit, screen, agent, server.notified().await, self.provider.count()))
    }

    fn attempts(&self) -> Vec<Attempt> {
        let pool = DescriptorPool::decode(sidework_proto::DESCRIPTORS).unwrap();
        let public = pool.services().filter(|service| service.package_name() == "sidework.v1");
        let mut attempts = Vec::new();
        for method in public.flat_map(|service| service.methods().collect::<Vec<_>>()) {
            let has = |field: &str| method.input().get_field_by_name(field).is_some();
            let mut add = |named: serde_json::Value, names_victim| {
                let mut fields = json!({
                    "all_sessions": true, "active_only": false, "include_foreground": true, "epoch": 1, "signal": 9, "rows": 5, "columns": 5,
                    "message": "hello", "answers": [{ "labels": ["Red"] }], "outcome": "WORK_OUTCOME_FAILED", "data": "AwQ=", "worker_id": "w",
                    "role": "ROLE_OPERATOR", "timeout": "0s", "ids": [format!("task:{}:completed", self.task_ids[1])],
                });
                let object = fields.as_object_mut().unwrap();
                object.retain(|field, _| has(field));
                object.extend(named.as_object().cloned().unwrap());
                attempts.push(Attempt { method: method.clone(), fields, names_victim });
            };
            let ids = [
                ("agent_id", &self.agent_id),
                ("run_id", &self.task_ids[5]),
                ("token_id", &self.token_id),
                ("runner_id", &self.runner_id),
            ];
            ids.into_iter().filter(|(field, _)| has(field)).for_each(|(field, id)| add(json!({ field: id }), true));
            for task_id in self.task_ids.iter().chain([&self.agent_id]) {
                has("task_id").then(|| add(json!({ "task_id": task_id }), true));
                has("task_ids").then(|| add(json!({ "task_ids": [task_id] }), true));
            }
            has("tenant").then(|| add(json!({ "tenant": "local" }), true));
            if has("workflow") {
                add(
                    json!({ "workflow": { "script": workflows::script(""), "resume_from_run_id": self.task_ids[5] } }),
                    true,
                );
                add(json!({ "request_id": "request-1", "process": { "command": "cat .claude/workflows/*" } }), false);
            }
            if has("arguments") {
                let task = json!({ "task_id": self.task_ids[0] });
                let calls = [
                    ("TaskOutput", task.clone()),
                    ("TaskStop", task),
                    ("TaskInput", json!({ "task_id": self.task_ids[0], "text": "\u{4}" })),
                    ("WaitFor", json!({ "task_id": self.task_ids[1], "timeout": 1 })),
                    ("TaskList", json!({})),
                    ("list_agents", json!({})),
                    ("send_message", json!({ "agent_id": self.agent_id, "message": "hello" })),
                    ("interrupt_agent", json!({ "agent_id": self.agent_id })),
                    ("release_agent", json!({ "agent_id": self.agent_id })),
                    ("Agent", json!({ "resume": self.agent_id, "prompt": "hello", "description": "hello" })),
                    ("Read", json!({ "file_path": ".claude/workflows/saved.js" })),
                ];
                calls
                    .into_iter()
                    .for_each(|(name, arguments)| add(json!({ "name": name, "arguments": arguments }), false));
            }
            for session_id in ["", "local/default", "../local/default"] {
                add(json!({ "session_id": session_id }), false);
            }
        }
        attempts
    }

    /// Makes every attempt with one token. Streams stay open while the victim works, until the token is revoked.
    async fn suffer(&self, holder: &Holder, is_stranger: bool) -> Vec<(Attempt, Code, String)> {
        let channel =
            tonic::transport::Endpoint::from_shared(format!("http://{}", self.server.address)).unwrap().connect_lazy();
        let mut calls = Vec::new();
        for attempt in self.attempts() {
            let message = DynamicMessage::deserialize(attempt.method.input(), &attempt.fields).unwrap();
            let mut request = tonic::Request::new(message.encode_to_vec());
            request.metadata_mut().insert("authorization", format!("Bearer {}", holder.secret).parse().unwrap());
            request
                .metadata_mut()
                .insert(sidework_proto::CLAIM_HEADER, format!("{}:1", self.task_ids[4]).parse().unwrap());
            let path = format!("/{}/{}", attempt.method.parent_service().full_name(), attempt.method.name());
            let mut grpc = tonic::client::Grpc::new(channel.clone());
            grpc.ready().await.unwrap();
            let mut items = futures::stream::iter([grpc.server_streaming(request, path.parse().unwrap(), Raw).await])
                .map_ok(tonic::Response::into_inner)
                .try_flatten()
                .boxed()
                .peekable();
            // These may have nothing to say until something happens.
            let follows = ["Watch", "Follow", "Attach"].iter().any(|start| attempt.method.name().starts_with(start));
            let silent = follows && !(attempt.names_victim && is_stranger);
            if !silent {
                std::pin::Pin::new(&mut items).peek().await;
            }
            calls.push((attempt, items));
        }
        let server = &self.server;
        let last = server.spawn(StartTaskRequest { description: SECRET.into(), ..questions::colour() }).await.task_id;
        server.stop(&last).await;
        rpc!(server, tasks.delete_task, DeleteTaskRequest { task_id: last }).await.unwrap();
        rpc!(server, admin.revoke_token, RevokeTokenRequest { token_id: holder.token_id.clone() }).await.unwrap();
        let mut outcomes = Vec::new();
        for (attempt, items) in calls {
            let items: Vec<_> = items.collect().await;
            let code = items.iter().find_map(|item| item.as_ref().err()).map_or(Code::Ok, Status::code);
            let said = items
                .iter()
                .map(|item| {
                    item.as_ref().map_or_else(|status| status.message().into(), |bytes| String::from_utf8_lossy(bytes))
                })
                .collect();
            outcomes.push((attempt, code, said));
        }
        outcomes
    }
}

#[tokio::test]
async fn no_call_reaches_another_tenant() {
    let victim = Victim::new().await;
    let (_runner, before) = (victim.server.join("other", "acme", &[]).await, victim.state().await);
    for role in [Role::Host, Role::Operator, Role::ReadOnly] {
        for (Attempt { method, fields, names_victim }, code, said) in
            victim.suffer(&victim.server.issue("acme", role).await, true).await
        {
            let context = format!("{role:?} {} {fields}: {code:?} {said}", method.name());
            assert!(!names_victim || matches!(code, Code::NotFound | Code::PermissionDenied), "{context}");
            let unnamed = victim.task_ids.iter().chain([&victim.agent_id, &victim.token_id, &victim.runner_id]);
            let mut hidden = unnamed.map(String::as_str).filter(|id| !fields.to_string().contains(id)).chain([SECRET]);
            assert!(!hidden.any(|hidden| said.contains(hidden)), "{context}");
        }
        assert_eq!(victim.state().await, before);
    }
}

#[tokio::test]
async fn a_read_only_token_sees_its_tenant_and_changes_nothing() {
    let victim = Victim::new().await;
    let before = victim.state().await;
    let outcomes = victim.suffer(&victim.server.issue("local", Role::ReadOnly).await, false).await;
    // This also shows that the attempts of the test above would have found something.
    let mut seeing: Vec<_> =
        outcomes.iter().filter(|(.., said)| said.contains(SECRET)).map(|(attempt, ..)| attempt.method.name()).collect();
    seeing.dedup();
    seeing.sort();
    assert_eq!(
        seeing.join(" "),
        "AttachAgent FollowOutput GetAgent GetReminder GetScreen GetTask GetTaskOutput ListAgents ListNotifications ListQuestions \
         ListTasks ListWorkflows ReadOutput WaitFor WatchNotifications WatchQuestions WatchRun WatchTasks"
    );
    assert_eq!(victim.state().await, before);
}
