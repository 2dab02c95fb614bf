//! From a model's name in a definition or a call to a provider, a model and their settings.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize};
use sidework_proto::{Result, fail};
use sidework_settings::{Api, Model, Provider, Settings, is_effort};

/// Names that inherit unless the settings give them a meaning.
const TIERS: [&str; 4] = ["haiku", "sonnet", "opus", "fable"];

/// In a pin, `null` means unset and stays unset, while a missing key makes the pin unreadable.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Route {
    pub provider: String,
    pub model: String,
    #[serde(deserialize_with = "present")]
    pub reasoning_effort: Option<String>,
    #[serde(deserialize_with = "present")]
    pub max_tokens: Option<i64>,
    pub context_window: Option<i64>,
}

/// Naming a function turns off serde's habit of reading a missing `Option` as `None`.
fn present<'de, D: Deserializer<'de>, T: Deserialize<'de>>(deserializer: D) -> Result<Option<T>, D::Error> {
    Option::deserialize(deserializer)
}

impl Route {
    pub fn name(&self) -> String {
        format!("{}/{}", self.provider, self.model)
    }

    pub fn to_wire(&self) -> sidework_proto::subagent::Route {
        sidework_proto::subagent::Route {
            model: self.name(),
            reasoning_effort: self.reasoning_effort.clone().unwrap_or_default(),
        }
    }
}

/// What was asked for, kept so that it can be resolved again.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Selector {
    /// An alias, a model id or `inherit`, perhaps followed by `$` and an effort.
    pub raw: String,
    /// The call's, which beats every other.
    pub asked_effort: Option<String>,
    /// The definition's, which a suffix or the alias beats.
    pub own_effort: Option<String>,
}

impl Selector {
    fn parts(&self) -> (&str, Option<&str>) {
        let raw = self.raw.trim();
        raw.rsplit_once('$')
            .filter(|(_, effort)| is_effort(effort))
            .map_or((raw, None), |(name, effort)| (name, Some(effort)))
    }
}

pub struct Endpoint {
    pub api: Api,
    pub base_url: String,
    pub key: Option<String>,
}

pub struct Models {
    providers: BTreeMap<String, Provider>,
    aliases: BTreeMap<String, Model>,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

impl Models {
    pub fn new(settings: &Settings) -> Models {
        let mut providers = settings.providers.clone();
        for (name, api, prefix) in [("anthropic", Api::Anthropic, "ANTHROPIC"), ("openai", Api::Openai, "OPENAI")] {
            let (key, base_url) = (format!("{prefix}_API_KEY"), variable(&format!("{prefix}_BASE_URL")));
            let api_key_env = variable(&key).map(|_| key);
            if api_key_env.is_some() || (api == Api::Openai && base_url.is_some()) {
                // OpenAI's own reasoning models take tools only through Responses, which other servers seldom have.
                let api = if api == Api::Openai && base_url.is_none() { Api::OpenaiResponses } else { api };
                providers.entry(name.into()).or_insert(Provider { api, base_url, api_key_env });
            }
        }
        Models {
            providers,
            aliases: settings.models.iter().map(|(alias, model)| (alias.to_lowercase(), model.clone())).collect(),
        }
    }

    pub fn has_provider(&self) -> bool {
        !self.providers.is_empty()
    }

    pub fn provider_names(&self) -> impl Iterator<Item = &String> {
        self.providers.keys()
    }

    pub fn is_alias(&self, selector: &Selector) -> bool {
        self.aliases.contains_key(&selector.parts().0.to_lowercase())
    }

    /// What a child of the host inherits. Its model is empty if nothing names one.
    pub fn root(&self, session_model: &str) -> Route {
        let named = [("anthropic", "ANTHROPIC_MODEL"), ("openai", "OPENAI_MODEL")]
            .into_iter()
            .filter(|(provider, _)| self.providers.contains_key(*provider));
        let named = named.filter_map(|(provider, model)| Some((provider.to_owned(), variable(model)?))).next();
        let (provider, model) =
            named.unwrap_or_else(|| (self.providers.keys().next().cloned().unwrap_or_default(), String::new()));
        let base = Route { provider, model, ..Route::default() };
        let pick = |raw: &str, base| self.resolve(&Selector { raw: raw.into(), ..Selector::default() }, base);
        pick(session_model, pick("default", base))
    }

    pub fn resolve(&self, selector: &Selector, mut route: Route) -> Route {
        let (name, suffix) = selector.parts();
        let lower = name.to_lowercase();
        let inherits = ["", "inherit", "default"].contains(&lower.as_str()) || TIERS.contains(&lower.as_str());
        let alias = self
            .aliases
            .get(&lower)
            .cloned()
            .unwrap_or_else(|| Model { model: (!inherits).then(|| name.into()), ..Model::default() });
        if let Some(id) = &alias.model {
            let known = id.split_once('/').filter(|(provider, _)| self.providers.contains_key(*provider));
            let (provider, model) =
                known.map_or((route.provider.clone(), id.clone()), |(provider, model)| (provider.into(), model.into()));
            // One model's effort and limits could be more than another accepts.
            if (&provider, &model) != (&route.provider, &route.model) {
                route = Route { provider, model, ..Route::default() };
            }
        }
        let effort = selector
            .asked_effort
            .clone()
            .or(suffix.map(String::from))
            .or(alias.reasoning_effort)
            .or(selector.own_effort.clone());
        route.reasoning_effort = effort.or(route.reasoning_effort);
        route.max_tokens = alias.max_tokens.map(|count| count.0).or(route.max_tokens);
        route.context_window = alias.context_window.map(|count| count.0).or(route.context_window);
        route
    }

    /// Where a route's requests go. The error says what is missing.
    pub fn endpoint(&self, route: &Route) -> Result<Endpoint> {
        let Some(provider) = self.providers.get(&route.provider) else {
            match route.provider.as_str() {
                "" => fail!(
                    ModelUnavailable,
                    "no model provider is set up; give the server ANTHROPIC_API_KEY, OPENAI_API_KEY or a [providers] entry"
                ),
                name => fail!(
                    ModelUnavailable,
                    "the provider {name:?} is not set up; add [providers.{name}] to the settings"
                ),
            }
        };
        if route.model.is_empty() {
            fail!(
                ModelUnavailable,
                "no model is named; set models.default, ANTHROPIC_MODEL or OPENAI_MODEL on the server, or the session's model"
            );
        }
        let key = match provider.api_key_env.as_deref().map(|name| (name, variable(name))) {
            Some((name, None)) => fail!(
                ModelUnavailable,
                "{name}, which providers.{}.api_key_env names, is not set on the server",
                route.provider
            ),
            key => key.and_then(|(_, key)| key),
        };
        let usual =
            if provider.api == Api::Anthropic { "https://api.anthropic.com" } else { "https://api.openai.com/v1" };
        Ok(Endpoint {
            api: provider.api,
            base_url: provider.base_url.as_deref().unwrap_or(usual).trim_end_matches('/').into(),
            key,
        })
    }
}
