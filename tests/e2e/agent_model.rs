//! An agent's life cycle, in seeded random orders on the real server, beside a model small enough to read.

use crate::prelude::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Move {
    /// A message whose turn goes on until something ends it.
    SendSlow,
    /// A message that is answered at once, unless a slow turn is in its way.
    SendQuick,
    /// A slow one with a deadline.
    SendDoomed,
    Interrupt,
    Stop,
    Release,
    Close,
    Wait,
    Acknowledge,
    Restart(&'static str),
}

#[derive(Debug, Default, PartialEq)]
struct Model {
    running: bool,
    released: bool,
    /// Every turn's status, oldest first.
    turns: Vec<TaskStatus>,
    /// The turns whose endings the host is still owed.
    owed: Vec<usize>,
}

impl Model {
    fn end(&mut self, status: TaskStatus, told: bool) {
        if std::mem::take(&mut self.running) {
            *self.turns.last_mut().unwrap() = status;
            self.owed.extend(told.then_some(self.turns.len() - 1));
        }
    }

    fn step(&mut self, action: Move) {
        match action {
            Move::SendSlow | Move::SendQuick | Move::SendDoomed if !self.released && !self.running => {
                self.running = true;
                self.turns.push(TaskStatus::Running);
                match action {
                    Move::SendQuick => self.end(TaskStatus::Completed, true),
                    Move::SendDoomed => self.end(TaskStatus::TimedOut, true),
                    _ => {}
                }
            }
            Move::SendSlow | Move::SendQuick | Move::SendDoomed | Move::Restart(_) => {}
            Move::Interrupt | Move::Stop => self.end(TaskStatus::Killed, true),
            Move::Close => self.end(TaskStatus::Killed, false),
            Move::Release => {
                self.released = true;
                self.end(TaskStatus::Killed, true);
            }
            Move::Wait | Move::Acknowledge => self.owed.clear(),
        }
    }
}

async fn play(server: &Server, seed: u64) {
    let (mut random, session_id) = (fastrand::Rng::with_seed(seed), format!("seed-{seed}"));
    let first = server.spawn(StartTaskRequest { session_id: session_id.clone(), ..agent("", "slow") }).await;
    let (agent_id, mut turns, mut sent) = (agent_id(&first), vec![first.task_id], vec!["slow".to_owned()]);
    let (mut model, mut moves) =
        (Model { running: true, turns: vec![TaskStatus::Running], ..Model::default() }, Vec::new());
    let notified = async || {
        let listed =
            rpc!(server, sessions.list_notifications, ListNotificationsRequest { session_id: session_id.clone() });
        listed.await.unwrap().notifications
    };
    for number in 0..20 {
        use Move::*;
        let common = [SendSlow, SendQuick, SendQuick, SendDoomed, Interrupt, Stop, Close, Wait, Acknowledge];
        let action = match random.u8(..40) {
            0 => Release,
            1..4 => Restart(random.choice(["coordinator", "subagent", "runner"]).unwrap()),
            _ => random.choice(common).unwrap(),
        };
        // A restart would let a waiting message end the slow turn, which the model does not follow.
        let action = if model.running && action == SendQuick { SendSlow } else { action };
        moves.push(action);
        let (agent_id, session_id, was_released) = (agent_id.clone(), session_id.clone(), model.released);
        model.step(action);
        match action {
            SendSlow | SendQuick | SendDoomed => {
                let message = format!("{} {number}", if action == SendQuick { "quick" } else { "slow" });
                let (timeout, request_id) =
                    (millis(if action == SendDoomed { 20 } else { 0 }), sidework_proto::id::unique());
                let sending = rpc!(
                    server,
                    agents.send_message,
                    SendMessageRequest { agent_id, message: message.clone(), timeout, request_id }
                );
                match sending.await {
                    Err(error) => assert!(was_released && error.reason == Reason::Released, "seed {seed}: {error}"),
                    Ok(response) => {
                        turns.push(response.task.unwrap().task_id);
                        turns.dedup();
                        sent.push(message);
                    }
                }
            }
            Interrupt => drop(rpc!(server, agents.interrupt_agent, InterruptAgentRequest { agent_id }).await.unwrap()),
            Stop => drop(server.stop(turns.last().unwrap()).await),
            Release => drop(rpc!(server, agents.release_agent, ReleaseAgentRequest { agent_id }).await.unwrap()),
            Close => drop(rpc!(server, sessions.close_session, CloseSessionRequest { session_id }).await.unwrap()),
            Wait => drop(
                server
                    .client
                    .wait(WaitForRequest { session_id, timeout: millis(0), ..Default::default() })
                    .await
                    .unwrap(),
            ),
            Acknowledge => {
                let ids = notified().await.into_iter().map(|notification| notification.id).collect();
                rpc!(server, sessions.ack_notifications, AckNotificationsRequest { ids }).await.unwrap();
            }
            Restart(service) => server.kill(service).await,
        }
        let last = turns.last().unwrap();
        let answer = if model.running { None } else { Some(server.ended(last).await) };
        if let Some((_, output)) = answer.filter(|(turn, _)| turn.status() == TaskStatus::Completed) {
            assert_eq!(output.text, sent.join(","), "seed {seed}: every message is read once and in order");
        }
        let state = server.agent(&self::agent_id(&server.get(last).await)).await.state();
        let owed = notified()
            .await
            .into_iter()
            .map(|notification| turns.iter().position(|id| notification.id.contains(id)).unwrap());
        let seen = Model {
            running: state == AgentState::Running,
            released: state == AgentState::Released,
            turns: join_all(turns.iter().map(async |id| server.get(id).await.status())).await,
            owed: owed.collect(),
        };
        assert_eq!(seen, model, "seed {seed} after {moves:?}");
    }
}

#[tokio::test]
async fn an_agent_follows_its_model_in_any_order_of_events() {
    let script = |seen: &Seen| {
        let messages: Vec<_> = seen.texts("user").into_iter().flat_map(|text| text.split("\n\n")).collect();
        if messages.last().unwrap().starts_with("quick") { Say::text(messages.join(",")) } else { Say::stall() }
    };
    let (server, _provider) = scripted_with("openai", "", script).await;
    // Side by side, so that each also suffers the others' restarts at moments of no choosing.
    join_all((0..8).map(|seed| play(&server, seed))).await;
}
