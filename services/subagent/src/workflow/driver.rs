//! Sees one run through. Each request of the script is answered from the first of three places that can: this
//! run's own journal (after a crash), the journal of the run that it resumes, or the world.

use std::{
    collections::{BTreeMap, HashMap, HashSet, VecDeque},
    time::Duration,
};

use futures::{
    StreamExt,
    stream::{self, BoxStream, SelectAll},
};
use serde_json::json;
use sidework_proto::{
    Reason, Result,
    v1::{RenewClaimRequest, WorkflowProgress},
};
use sidework_serving::crash_point;

use super::{
    Launch,
    calls::{self, Ask, Progress},
    engine::{Engine, Request},
    journal::{Answer, Answered, CallInfo, Journal, Line},
    meta,
};
use crate::claim::{Claim, Outcome};

/// A request that the script is waiting on.
enum Open {
    Agent(Ask),
    Script { name: String, path: String },
    Timer(Duration),
}

struct Run<'a> {
    claim: &'a Claim,
    journal: Journal<'a>,
    /// The answers that this run's script had before a crash, in order.
    replay: VecDeque<Answered>,
    /// How many of the script's phases and log lines are already in the journal.
    told: usize,
    announced: HashSet<i32>,
    /// The resumed run's results by key, each with its place in that journal. Emptied by the first live result,
    /// since that agent may have changed what later calls would find.
    reusable: HashMap<String, (usize, Answer)>,
    /// Requests that will get one of those, by its place, so that they come in their old order.
    reused: BTreeMap<usize, (u32, Answer)>,
    /// Not yet begun, oldest first.
    open: BTreeMap<u32, Open>,
    calls: HashMap<u32, CallInfo>,
    occurrences: HashMap<String, u32>,
    call_count: i32,
    under_way: SelectAll<BoxStream<'static, (u32, Result<Progress>)>>,
    progress: WorkflowProgress,
    token_budget: Option<i64>,
    max_concurrent: i32,
}

/// Returns once the run has settled.
pub async fn run(claim: &Claim) -> Result<()> {
    for _ in 0..super::engine::LIVES {
        if attempt(claim).await? {
            return Ok(());
        }
    }
    claim.settle(Outcome::error("the script's engine keeps dying; check workflows.max_memory"), None).await.map(drop)
}

/// False if the engine died.
async fn attempt(claim: &Claim) -> Result<bool> {
    let (service, settings) = (&claim.service, claim.service.settings.load()?.workflows);
    let launch = service.records.document::<Launch>(&claim.task.task_id).await?;
    let launch = launch.ok_or_else(|| Reason::RecordUnreadable.error("the run's script is no longer stored"))?;
    let (_, body) = meta::read(&launch.script).map_err(|fault| Reason::BadScript.error(fault))?;
    let mut run = Run::open(claim, &launch, settings.max_concurrent.0).await?;
    let mut engine = Engine::start(&settings)?;
    let start = json!({ "body": body, "source": launch.source, "args": launch.args, "total": launch.token_budget, "maxAgents": settings.max_agents.0 });
    let mut step = engine.step("start", start).await;
    let outcome = loop {
        let Ok(done) = &mut step else { break step.map(|_| String::new()) };
        let outcome = done.outcome();
        done.requests.drain(..).for_each(|request| run.note(request));
        if let Some(outcome) = outcome {
            break outcome;
        }
        let Some((id, answer)) = run.next_answer().await? else {
            break Err("the script waits for a promise that nothing can settle".into());
        };
        step = engine.step("deliver", json!({ "id": id, "answer": answer, "spent": run.progress.output_tokens })).await;
    };
    run.journal.flush().await?;
    if engine.has_died {
        return Ok(false);
    }
    drop(engine);
    let under_way = std::mem::take(&mut run.progress.agents_running);
    run.report().await?;
    if under_way > 0 {
        cancel(claim).await?;
    }
    claim.settle(outcome.map_or_else(Outcome::error, Outcome::succeeded), None).await.map(|_| true)
}

/// Notes the end of the agents that a run leaves unfinished. The coordinator stops them. Returns the run's output.
pub async fn cancel(claim: &Claim) -> Result<String> {
    let (mut journal, lines) = Journal::open(&claim.service.records, &claim.task.task_id).await?;
    let mut unfinished = BTreeMap::new();
    for line in lines.into_iter().flatten() {
        match line {
            Line::Started { call, task_id } => drop(unfinished.insert(call.number, Line::Cancelled { call, task_id })),
            Line::Answered(Answered { call: Some(call), .. }) | Line::Cancelled { call, .. } => {
                drop(unfinished.remove(&call.number))
            }
            _ => {}
        }
    }
    unfinished.into_values().for_each(|line| journal.add(line));
    journal.flush().await.map(|()| String::new())
}

impl<'a> Run<'a> {
    async fn open(claim: &'a Claim, launch: &Launch, max_concurrent: i64) -> Result<Run<'a>> {
        let records = &claim.service.records;
        let (mut journal, lines) = Journal::open(records, &claim.task.task_id).await?;
        let mut reusable = HashMap::new();
        if let Some(resumed) = &launch.resume_of {
            for (place, line) in Journal::open(records, resumed).await?.1.into_iter().enumerate() {
                match line {
                    Ok(Line::Answered(Answered { call: Some(call), answer, .. })) if answer.is_result() => {
                        drop(reusable.insert(call.key, (place, answer)))
                    }
                    Err(_) if lines.is_empty() => journal.add(Line::Warning {
                        text: format!(
                            "Line {} of the journal of {resumed} is damaged; its call runs again.",
                            place + 1
                        ),
                    }),
                    _ => {}
                }
            }
        }
        let lines: Vec<Line> = lines.into_iter().collect::<Result<_>>()?;
        Ok(Run {
            claim,
            journal,
            told: lines.iter().filter(|line| matches!(line, Line::Phase { .. } | Line::Log { .. })).count(),
            announced: lines
                .iter()
                .filter_map(|line| if let Line::Started { call, .. } = line { Some(call.number) } else { None })
                .collect(),
            replay: lines
                .into_iter()
                .filter_map(|line| if let Line::Answered(answered) = line { Some(answered) } else { None })
                .collect(),
            reusable,
            reused: BTreeMap::new(),
            open: BTreeMap::new(),
            calls: HashMap::new(),
            occurrences: HashMap::new(),
            call_count: 0,
            under_way: SelectAll::new(),
            progress: WorkflowProgress::default(),
            token_budget: launch.token_budget,
            max_concurrent: max_concurrent.min(i32::MAX.into()) as i32,
        })
    }

    fn note(&mut self, request: Request) {
        match request {
            Request::Log { text } => self.tell(Line::Log { text }),
            Request::Phase { text } => {
                self.progress.phase = text.clone();
                self.tell(Line::Phase { title: text });
            }
            Request::Timer { id, millis } => drop(self.open.insert(id, Open::Timer(Duration::from_millis(millis)))),
            Request::Script { id, name, path } => drop(self.open.insert(id, Open::Script { name, path })),
            Request::Agent { id, label, phase, ask } => {
                let digest = ask.digest();
                let occurrence = self.occurrences.entry(digest.clone()).and_modify(|count| *count += 1).or_insert(1);
                let key = format!("{digest}#{occurrence}");
                match self.reusable.remove(&key) {
                    Some((place, answer)) => drop(self.reused.insert(place, (id, answer))),
                    None => drop(self.open.insert(id, Open::Agent(ask))),
                }
                self.call_count += 1;
                self.calls.insert(id, CallInfo { number: self.call_count, key, label, phase });
            }
        }
    }

    fn tell(&mut self, line: Line) {
        match self.told.checked_sub(1) {
            Some(left) => self.told = left,
            None => self.journal.add(line),
        }
    }

    fn announce(&mut self, id: u32, task_id: String) {
        if let Some(call) = self.calls.get(&id).filter(|call| self.announced.insert(call.number)) {
            self.journal.add(Line::Started { call: call.clone(), task_id });
        }
    }

    /// The next answer for the script, or `None` if none can ever come.
    async fn next_answer(&mut self) -> Result<Option<(u32, Answer)>> {
        let Answered { request, answer, call, cached, tokens, .. } = if let Some(answered) = self.replay.pop_front() {
            answered
        } else if let Some((_, (request, answer))) = self.reused.pop_first() {
            // It is safe in the old journal, so the script need not wait for this copy to be stored.
            self.announce(request, String::new());
            self.record(Answered { request, cached: true, ..answer.into() })
        } else {
            let Some(answered) = self.await_live().await? else { return Ok(None) };
            crash_point("subagent-before-journal");
            let answered = self.record(answered);
            self.journal.flush().await?;
            answered
        };
        self.open.remove(&request);
        self.calls.remove(&request);
        self.reused.retain(|_, (other, _)| *other != request);
        if call.is_some() {
            *(if answer.is_result() {
                &mut self.progress.agents_completed
            } else {
                &mut self.progress.agents_failed
            }) += 1;
            self.progress.agents_cached += i32::from(cached);
            self.progress.output_tokens += tokens;
            if !cached {
                self.reusable.clear();
            }
        }
        Ok(Some((request, answer)))
    }

    fn record(&mut self, mut answered: Answered) -> Answered {
        answered.call = self.calls.get(&answered.request).cloned();
        self.journal.add(Line::Answered(answered.clone()));
        answered
    }

    async fn await_live(&mut self) -> Result<Option<Answered>> {
        self.begin_open();
        loop {
            // Progress is stored only when there is nothing better to do.
            let next = match futures::poll!(self.under_way.next()) {
                std::task::Poll::Ready(next) => next,
                std::task::Poll::Pending => {
                    self.journal.flush().await?;
                    self.report().await?;
                    self.under_way.next().await
                }
            };
            let Some((request, progress)) = next else { return Ok(None) };
            match progress? {
                Progress::Started { task_id } => self.announce(request, task_id),
                Progress::Answered(answered) => {
                    self.progress.agents_running -= i32::from(self.calls.contains_key(&request));
                    return Ok(Some(Answered { request, ..answered }));
                }
            }
        }
    }

    fn begin_open(&mut self) {
        let mut free = self.max_concurrent - self.progress.agents_running;
        let may_begin = |_: &u32, open: &mut Open| {
            free -= i32::from(matches!(open, Open::Agent(_)));
            !matches!(open, Open::Agent(_)) || free >= 0
        };
        for (id, open) in self.open.extract_if(.., may_begin) {
            let acting = self.claim.acting.clone();
            self.progress.agents_running += i32::from(matches!(open, Open::Agent(_)));
            let events = match (open, self.token_budget) {
                // One that a crash cut off is already paid for.
                (Open::Agent(_), Some(budget))
                    if self.progress.output_tokens >= budget && !self.announced.contains(&self.calls[&id].number) =>
                {
                    let text = format!("the budget of {budget} output tokens is used up");
                    stream::iter([Ok(Progress::plain(Answer::Thrown { text, fatal: true }))]).boxed()
                }
                (Open::Agent(ask), _) => {
                    calls::agent(acting, self.calls[&id].number, self.calls[&id].label.clone(), ask).boxed()
                }
                (Open::Script { name, path }, _) => stream::once(calls::script(acting, name, path)).boxed(),
                (Open::Timer(delay), _) => {
                    stream::once(tokio::time::sleep(delay)).map(|()| Ok(Progress::plain(Answer::Elapsed))).boxed()
                }
            };
            self.under_way.push(events.map(move |event| (id, event)).boxed());
        }
    }

    fn report(&self) -> impl Future<Output = Result<sidework_proto::v1::RenewClaimResponse>> + use<'a> {
        self.claim.renew(RenewClaimRequest { progress: Some(self.progress.clone()), ..Default::default() })
    }
}
