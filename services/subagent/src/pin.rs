//! The pin: all that an agent was started with, stored before it starts, so that it resumes as the same agent.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use sidework_output::prefix;
use sidework_proto::{
    Reason, Result, fail,
    runner::SourceFile,
    subagent::{Lineage, PrepareAgentRequest, PrepareAgentResponse},
    v1::AgentSpec,
};
use sidework_settings::{EFFORTS, is_effort};

use crate::{
    Service,
    definitions::{self, Definition, FORK, Library},
    routes::{Models, Route, Selector},
    transcript::{self, Block, Entry, Reply},
};

const VERSION: u32 = 1;
const DEFAULT_TTL_MS: i64 = 15 * 60 * 1000;
/// For each instructions file.
const LONGEST_INSTRUCTIONS: usize = 64 << 10;

/// Readers pass over fields that they do not know.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Pin {
    version: u32,
    #[serde(rename = "childId")]
    pub agent_id: String,
    pub parent_session_id: String,
    pub label: String,
    pub created_at: i64,
    /// `None` for an agent with no definition file to change.
    pub definition: Option<Named>,
    pub model_selector: Selector,
    pub via_alias: bool,
    /// What the selector was resolved on top of.
    pub inherited: Route,
    pub effective: Route,
    /// Those in its allow and deny lists that existed at the start.
    pub tool_names: Vec<String>,
    /// The whole system prompt.
    pub persona: String,
    /// The command of an agent that is another program, and so has no model here.
    pub acp: Option<String>,
    pub max_turns: Option<i64>,
    pub token_budget: Option<i64>,
    pub output_schema: Option<Value>,
    pub workspace: Workspace,
    pub resume: Verdict,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Named {
    pub agent_type: String,
    pub path: String,
    pub fingerprint: String,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Workspace {
    pub cwd: String,
    pub git_dir: String,
    pub git_common_dir: String,
    pub branch: String,
}

/// The gate's last word. Only a record: each resume is judged anew.
#[derive(Default, Deserialize, Serialize)]
pub struct Verdict {
    pub blocked: Option<String>,
    /// The route in use in place of the pinned one.
    pub overlay: Option<Route>,
    /// How many times it has been judged.
    pub count: u64,
}

impl Pin {
    pub async fn load(service: &Service, agent_id: &str) -> Result<Pin> {
        let fault = match service.records.document::<Pin>(agent_id).await {
            Ok(Some(pin)) if pin.version == VERSION => return Ok(pin),
            Ok(Some(pin)) => format!("has the unknown version {}", pin.version),
            Ok(None) => "is missing".into(),
            Err(error) if error.reason == Reason::RecordUnreadable => format!("is damaged ({})", error.message),
            Err(error) => return Err(error),
        };
        fail!(
            PinUnreadable,
            "the pin of {agent_id} {fault}, and no setting overrides that; restore the store from a backup, or start a new agent"
        )
    }

    pub fn route(&self) -> &Route {
        self.resume.overlay.as_ref().unwrap_or(&self.effective)
    }
}

/// The route that the parent has now.
pub async fn inherited_route(service: &Service, models: &Models, lineage: &Lineage) -> Result<Route> {
    match lineage.parent_agent_id.as_str() {
        "" => Ok(models.root(&lineage.session_model)),
        parent => Ok(Pin::load(service, parent).await?.route().clone()),
    }
}

pub async fn prepare(service: &Service, request: PrepareAgentRequest) -> Result<PrepareAgentResponse> {
    let (spec, survey, lineage) =
        (request.spec.unwrap_or_default(), request.survey.unwrap_or_default(), request.lineage.unwrap_or_default());
    let (definition, path) = match spec.definition.as_str() {
        "" => Library::read(survey.definitions).await?.choose(&spec.subagent_type)?,
        _ if !spec.subagent_type.is_empty() => fail!(InvalidArgument, "give subagent_type or definition, not both"),
        text => (definitions::inline(text)?, None),
    };
    let (filter, mut notices) = definition.filter(&request.tools);
    let one_shot = request.one_shot;
    let ephemeral = definition.is_ephemeral() && !one_shot;
    let worktree = match spec.isolation.as_str() {
        "" => definition.worktree,
        "worktree" => true,
        other => fail!(InvalidArgument, "isolation {:?} is unknown; the only one is \"worktree\"", prefix(other, 100)),
    };
    if ephemeral && worktree {
        fail!(
            InvalidArgument,
            "{} is a one-shot, which gets no worktree; put `ephemeral: false` in its definition",
            definition.name
        );
    }
    if ephemeral && definition.background {
        notices.push("Its definition says `background: true`, but a one-shot runs in the foreground; `ephemeral: false` would allow it.".into());
    }

    let models = Models::new(&service.settings.load()?);
    let model_selector = selector(&spec, &definition)?;
    let inherited = inherited_route(service, &models, &lineage).await?;
    let effective = match &definition.acp {
        Some(_) if !spec.output_schema.is_empty() => {
            fail!(InvalidArgument, "{} is another program, which cannot be held to a schema", definition.name)
        }
        Some(_) => Route { provider: "acp".into(), model: definition.name.clone(), ..Route::default() },
        None => models.resolve(&model_selector, inherited.clone()),
    };
    if definition.acp.is_none() {
        models.endpoint(&effective)?;
    }
    let place = survey.workspace.unwrap_or_default();
    let named = |path: &String| Named {
        agent_type: definition.name.clone(),
        path: path.clone(),
        fingerprint: definition.fingerprint(),
    };
    let pin = Pin {
        version: VERSION,
        agent_id: request.agent_id,
        parent_session_id: request.session_id,
        label: request.label,
        created_at: sidework_proto::time::now(),
        definition: path.as_ref().map(named),
        via_alias: models.is_alias(&model_selector),
        model_selector,
        inherited,
        effective,
        tool_names: filter
            .allow
            .iter()
            .map(|grant| &grant.tool)
            .chain(&filter.deny)
            .filter(|tool| request.tools.contains(tool))
            .cloned()
            .collect(),
        // Another program has a system prompt of its own, and reads the project's instructions itself.
        persona: if definition.acp.is_some() {
            definition.persona.clone()
        } else {
            system_prompt(&definition, &place.cwd, &survey.instructions)
        },
        acp: definition.acp.clone(),
        max_turns: Some(spec.max_steps.into()).filter(|steps| *steps > 0).or(definition.max_turns),
        token_budget: Some(spec.token_budget).filter(|tokens| *tokens > 0),
        output_schema: (!spec.output_schema.is_empty()).then(|| check_schema(&spec.output_schema)).transpose()?,
        workspace: Workspace {
            cwd: place.cwd,
            git_dir: place.git_dir,
            git_common_dir: place.git_common_dir,
            branch: place.branch,
        },
        resume: Verdict::default(),
    };
    let opening = if definition.name == FORK { forked(service, &spec, &lineage).await? } else { vec![Entry::Opened] };
    service.records.create(&pin.agent_id, &pin, &opening).await?;
    Ok(PrepareAgentResponse {
        subagent_type: definition.name,
        definition_path: path.unwrap_or_default(),
        route: Some(pin.effective.to_wire()),
        filter: Some(filter),
        permission_mode: definition.permission_mode.unwrap_or_default(),
        background: definition.background,
        worktree,
        is_program: pin.acp.is_some(),
        ephemeral_ttl_ms: ephemeral.then(|| definition.ephemeral_ttl_ms.unwrap_or(DEFAULT_TTL_MS)),
        auto_release_ms: definition.auto_release_ms,
        notices,
    })
}

fn selector(spec: &AgentSpec, definition: &Definition) -> Result<Selector> {
    let asked_effort = Some(spec.effort.trim().to_lowercase()).filter(|effort| !effort.is_empty());
    if asked_effort.as_ref().is_some_and(|effort| !is_effort(effort)) {
        fail!(InvalidArgument, "effort must be one of {}, or a number of tokens", EFFORTS.join(", "));
    }
    let raw = Some(spec.model.clone()).filter(|model| !model.trim().is_empty()).or(definition.model.clone());
    Ok(Selector { raw: raw.unwrap_or("inherit".into()), asked_effort, own_effort: definition.effort.clone() })
}

fn check_schema(text: &str) -> Result<Value> {
    let schema: Value = serde_json::from_str(text)
        .map_err(|error| Reason::InvalidArgument.error(format_args!("the schema is not JSON: {error}")))?;
    if !schema.is_object() || schema.get("type").is_some_and(|kind| kind != "object") {
        fail!(InvalidArgument, "the schema's root must have type \"object\"");
    }
    match jsonschema::validator_for(&schema) {
        Ok(_) => Ok(schema),
        Err(error) => fail!(InvalidArgument, "the schema is not valid JSON Schema: {error}"),
    }
}

/// The finished steps of the calling agent, or the history that a host has sent.
async fn forked(service: &Service, spec: &AgentSpec, lineage: &Lineage) -> Result<Vec<Entry>> {
    if spec.history.is_empty() && !lineage.parent_agent_id.is_empty() {
        let mut entries = transcript::load(&service.records, &lineage.parent_agent_id).await?;
        entries.truncate(transcript::open_step(&entries).map_or(entries.len(), |(at, _)| at));
        return Ok(entries);
    }
    let entry = |message: &sidework_proto::v1::HistoryMessage| match message.role.to_lowercase().as_str() {
        "user" => Ok(Entry::User { text: message.text.clone(), inbox_position: 0 }),
        "assistant" => {
            Ok(Entry::Assistant(Reply { blocks: vec![Block::Text(message.text.clone())], ..Reply::default() }))
        }
        _ => Err(Reason::InvalidArgument.error("each role in history must be `user` or `assistant`")),
    };
    if spec.history.is_empty() {
        fail!(
            InvalidArgument,
            "a fork starts from the caller's history, and the host sent none; use general-purpose with a full prompt"
        );
    }
    [Ok(Entry::Opened)].into_iter().chain(spec.history.iter().map(entry)).collect()
}

fn system_prompt(definition: &Definition, cwd: &str, instructions: &[SourceFile]) -> String {
    let mut prompt = format!(
        "{}\n\n{}\n\nYour workspace is {cwd}, on Linux.",
        definition.persona,
        include_str!("definitions/bundled/conduct.txt").trim()
    );
    for file in instructions.iter().filter(|file| !definition.omit_instructions && !file.text.trim().is_empty()) {
        let cut =
            if file.text.len() > LONGEST_INSTRUCTIONS { "\n[The rest is left out; read the file for it.]" } else { "" };
        let text = prefix(&file.text, LONGEST_INSTRUCTIONS).replace("\r\n", "\n");
        prompt += &format!("\n\nThe project's instructions, from {}:\n\n{}{cut}", file.path, text.trim());
    }
    prompt.trim_start().into()
}
