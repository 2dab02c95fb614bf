//! Reads the file, lays the `SIDEWORK_*` variables over it, and names whatever is wrong.

use std::{fs, path::PathBuf};

use sidework_proto::{Reason, Result, fail};
use toml::{Table, Value};

use crate::{EFFORTS, Settings, is_effort};

/// Where the settings come from. It is kept so that they can be read afresh.
#[derive(Clone, Debug)]
pub struct Source {
    /// Unset: `sidework/config.toml` in the user's configuration folder, if it exists.
    pub file: Option<PathBuf>,
}

impl Source {
    pub fn load(&self) -> Result<Settings> {
        let variables = std::env::vars_os().filter_map(|(k, v)| Some((k.into_string().ok()?, v.into_string().ok()?)));
        let Some(path) = self.file.clone().or_else(|| usual_file().filter(|path| path.exists())) else {
            return parse("", variables);
        };
        let text = fs::read_to_string(&path).map_err(|error| Reason::BadSettings.error(error));
        text.and_then(|text| parse(&text, variables))
            .map_err(|error| error.reason.error(format_args!("{} (settings file: {})", error.message, path.display())))
    }
}

impl Settings {
    pub fn snapshot(&self) -> String {
        toml::to_string(self).expect("settings are valid TOML")
    }

    pub fn from_snapshot(snapshot: &str) -> Result<Settings> {
        parse(snapshot, std::iter::empty())
    }
}

fn usual_file() -> Option<PathBuf> {
    let folder = std::env::var_os("XDG_CONFIG_HOME").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    Some(folder.or_else(|| Some(std::env::home_dir()?.join(".config")))?.join("sidework/config.toml"))
}

fn parse(text: &str, variables: impl Iterator<Item = (String, String)>) -> Result<Settings> {
    let mut table: Table = text.parse().map_err(|error| Reason::BadSettings.error(error))?;
    if let Some(Value::Table(models)) = table.get_mut("models") {
        for (_, model) in models {
            if model.is_str() {
                *model = Table::from_iter([("model".to_owned(), model.clone())]).into();
            }
            if let Some(budget @ Value::Integer(_)) = model.get_mut("reasoning_effort") {
                *budget = budget.to_string().into();
            }
        }
    }
    let defaults = Value::try_from(Settings::default()).expect("the defaults are valid TOML");
    let mut overridden = Vec::new();
    for (name, text) in variables {
        if let Some((path, value)) = setting_of(&defaults, &name, text)? {
            set(&mut table, &path, value);
            overridden.push((path.join("."), name));
        }
    }
    fold_choices(&mut table);
    let settings: Settings = serde_path_to_error::deserialize(Value::Table(table)).map_err(|error| {
        let key = error.path().to_string();
        let origin = overridden.iter().find(|(path, _)| *path == key).map(|(_, name)| format!(" (from {name})"));
        Reason::BadSettings.error(format_args!("{key}{}: {}", origin.unwrap_or_default(), error.inner().message()))
    })?;
    check(&settings)?;
    Ok(settings)
}

/// Where a value is one of a few words, its letter case does not matter.
fn fold_choices(table: &mut Table) {
    for (key, value) in table {
        match value {
            Value::Table(inner) if key != "env" => fold_choices(inner),
            Value::String(word)
                if ["api", "format", "reasoning_effort"].contains(&key.as_str()) || key.starts_with("on_") =>
            {
                word.make_ascii_lowercase()
            }
            _ => {}
        }
    }
}

fn check(settings: &Settings) -> Result<()> {
    for (alias, model) in &settings.models {
        if let Some(effort) = model.reasoning_effort.as_deref().filter(|effort| !is_effort(effort)) {
            fail!(BadSettings, "models.{alias}.reasoning_effort: {effort:?} is none of {}", EFFORTS.join(", "));
        }
    }
    for (name, provider) in &settings.providers {
        if provider.base_url.as_ref().is_some_and(|url| !url.starts_with("http://") && !url.starts_with("https://")) {
            fail!(BadSettings, "providers.{name}.base_url must begin with http:// or https://");
        }
    }
    for (name, server) in &settings.mcp_servers {
        if server.command.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
        {
            fail!(BadSettings, "mcp_servers.{name} needs a command, and a name of letters, digits, `_` and `-`");
        }
    }
    let named = settings.tenants.keys().map(|name| ("tenants", name));
    for (key, name) in named.chain([("runner.tenant", &settings.runner.tenant)]) {
        if !sidework_proto::id::is_prefix(name) {
            fail!(BadSettings, "{key}: a tenant's name is up to 32 of a-z, 0-9 and inner hyphens, and {name:?} is not");
        }
    }
    let cluster = &settings.cluster;
    if settings.server.tls_cert.is_empty() != settings.server.tls_key.is_empty() {
        fail!(BadSettings, "server.tls_cert and server.tls_key go together; set both or neither");
    }
    let addresses = || cluster.coordinators.iter().chain(&cluster.subagents);
    if cluster.credentials.is_empty() && (addresses().next().is_some() || !cluster.listen.is_empty()) {
        fail!(
            BadSettings,
            "cluster.credentials is not set, and services that run apart need it; `sidework certs` makes the folders"
        );
    }
    let advertised = Some(&settings.runner.advertise).filter(|address| !address.is_empty());
    for address in addresses().chain(advertised) {
        if address.contains('/') || address.rsplit_once(':').is_none_or(|(_, port)| port.parse::<u16>().is_err()) {
            fail!(BadSettings, "{address:?}, in [cluster] or runner.advertise, is not a host:port address");
        }
    }
    for (key, span) in
        [("ping", cluster.ping), ("lease", cluster.lease), ("runner_lost_after", cluster.runner_lost_after)]
    {
        if span.millis() < 50 {
            fail!(BadSettings, "cluster.{key} must be at least 50ms");
        }
    }
    let url = &settings.store.url;
    if !url.is_empty() && !url.starts_with("postgres://") && !url.starts_with("postgresql://") {
        fail!(BadSettings, "store.url must begin with postgres://; leave it unset for SQLite");
    }
    Ok(())
}

/// The key that a variable sets. Variables outside every section, like `SIDEWORK_ADDR`, set none.
fn setting_of(defaults: &Value, name: &str, text: String) -> Result<Option<(Vec<String>, Value)>> {
    let Some(key) = name.strip_prefix("SIDEWORK_") else { return Ok(None) };
    let key = key.to_ascii_lowercase().replace("__", "_");
    let mut splits = key.match_indices('_').map(|(at, _)| (&key[..at], &key[at + 1..]));
    let Some((section, rest)) = splits.find(|(section, _)| defaults.get(section).is_some()) else {
        return Ok(None);
    };
    let entry = |fields: &[&str]| {
        let split =
            |field: &&str| Some([section, rest.strip_suffix(field)?.strip_suffix('_')?, field].map(String::from));
        fields.iter().find_map(split).map(Vec::from)
    };
    let found = match section {
        "providers" => entry(&["api", "base_url", "api_key_env"]).map(|path| (path, None)),
        "tenants" => entry(&["max_tasks", "max_agents", "max_sessions", "max_daily_tokens"]).map(|mut path| {
            path[1] = path[1].replace('_', "-");
            (path, None)
        }),
        "models" => entry(&["model", "reasoning_effort", "max_tokens", "context_window"])
            .or_else(|| Some(vec![section.into(), rest.into(), "model".into()]))
            .map(|path| (path, None)),
        _ => find(defaults, &key).map(|(path, default)| (path, Some(default))),
    };
    let Some((path, default)) = found else { fail!(BadSettings, "{name} names no setting in [{section}]") };
    let value = match (default, text.trim().to_ascii_lowercase().as_str()) {
        (Some(Value::Boolean(_)), "true" | "1") => true.into(),
        (Some(Value::Boolean(_)), "false" | "0") => false.into(),
        (Some(Value::Array(_)), _) => {
            text.split(',').map(str::trim).filter(|item| !item.is_empty()).collect::<Vec<_>>().into()
        }
        _ => text.into(),
    };
    Ok(Some((path, value)))
}

/// The path of the setting whose keys, joined by underscores, spell `key`.
fn find<'a>(defaults: &'a Value, key: &str) -> Option<(Vec<String>, &'a Value)> {
    defaults.as_table()?.iter().find_map(|(name, value)| {
        let (rest, leaf) = match key.strip_prefix(name.as_str())? {
            "" if !value.is_table() => (Vec::new(), value),
            rest => find(value, rest.strip_prefix('_')?)?,
        };
        Some(([vec![name.clone()], rest].concat(), leaf))
    })
}

fn set(table: &mut Table, path: &[String], value: Value) {
    match path {
        [] => {}
        [key] => drop(table.insert(key.clone(), value)),
        [key, rest @ ..] => {
            if let Value::Table(inner) = table.entry(key).or_insert_with(|| Table::new().into()) {
                set(inner, rest, value);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(text: &str, variables: &[(&str, &str)]) -> Result<Settings> {
        parse(text, variables.iter().map(|(name, value)| (name.to_string(), value.to_string())))
    }

    #[test]
    fn variables_win_over_the_file_in_every_sort_of_section() {
        let variables = [
            ("SIDEWORK_TASKS_MAX_RUNNING", "7"),
            ("SIDEWORK_TASKS_AUTO_DETACH", "FALSE"),
            ("SIDEWORK_SUBAGENTS_RESUME_ON_WORKSPACE_CHANGED", "block"),
            ("SIDEWORK_PROVIDERS_MY_BOX_API", "anthropic"),
            ("SIDEWORK_MODELS_OPUS_MAX_TOKENS", "99"),
            ("SIDEWORK_TOOLS_DISABLED", "Write, Edit"),
            ("SIDEWORK_STATE_DIR", "/elsewhere"),
        ];
        let settings = load("[tasks]\nmax_running = 3\nkill_grace = 0\n[models]\nopus = 'a/b'", &variables).unwrap();
        assert_eq!((settings.tasks.max_running.0, settings.tasks.kill_grace.millis()), (7, 0));
        assert!(!settings.tasks.auto_detach);
        assert_eq!(settings.subagents.resume.on_workspace_changed, crate::OnChange::Block);
        assert_eq!(settings.providers["my_box"].api, crate::Api::Anthropic);
        assert_eq!(settings.models["opus"].model.as_deref(), Some("a/b"));
        assert_eq!(settings.models["opus"].max_tokens.unwrap().0, 99);
        assert_eq!(settings.tools.disabled, ["Write", "Edit"]);
    }

    #[test]
    fn a_file_saved_on_windows_reads_the_same() {
        let settings = load("\u{feff}[output]\r\n\r\nmax_per_task = \"1 mib\"\r\n", &[]).unwrap();
        assert_eq!(settings.output.max_per_task.0, 1 << 20);
        let settings = load(
            "[log]\nformat = 'JSON'\n[mcp_servers.a]\ncommand = ['a']\nenv = { format = 'X' }",
            &[("SIDEWORK_PROVIDERS_A_API", "OpenAI")],
        )
        .unwrap();
        assert_eq!((settings.log.format, settings.providers["a"].api), (crate::LogFormat::Json, crate::Api::Openai));
        assert_eq!(settings.mcp_servers["a"].env["format"], "X");
    }

    #[test]
    fn each_fault_is_named() {
        let fault = |text, variables| load(text, variables).unwrap_err().message;
        assert!(fault("[tasks]\nmax_runing = 1", &[]).contains("max_runing"));
        assert!(fault("[tasks]\nmax_running = 0", &[]).starts_with("tasks.max_running"));
        assert!(fault("[tasks]\nkill_grace = 5", &[]).contains("like \"5s\""));
        assert!(fault("[models]\na = { modle = 'x' }", &[]).contains("modle"));
        assert!(fault("", &[("SIDEWORK_OUTPUT_MAX_TOTAL", "lots")]).contains("SIDEWORK_OUTPUT_MAX_TOTAL"));
        assert!(fault("", &[("SIDEWORK_TASKS_NOPE", "1")]).contains("SIDEWORK_TASKS_NOPE"));
        assert!(fault("", &[("SIDEWORK_MCP_SERVERS_A_COMMAND", "x")]).contains("[mcp_servers]"));
    }
}
