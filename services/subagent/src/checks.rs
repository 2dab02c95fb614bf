//! Whether the settings are sound and each provider can be reached, for `sidework doctor`.

use sidework_proto::v1::Check;

use crate::{
    Service,
    routes::{Models, Route, Selector},
};

pub async fn models(service: &Service) -> Vec<Check> {
    let settings = match service.settings.load() {
        Ok(settings) => settings,
        Err(error) => return vec![Check::new("settings", Err(error.message))],
    };
    let (models, mut checks) = (Models::new(&settings), vec![Check::new("settings", Ok("they are valid".into()))]);
    if !models.has_provider() {
        let advice = "none is set up, so only ACP subagents work; give the server ANTHROPIC_API_KEY, OPENAI_API_KEY or a [providers] entry";
        checks.push(Check::new("providers", Ok(advice.into())));
        return checks;
    }
    let reach = async |provider: &String| {
        let outcome =
            match models.endpoint(&Route { provider: provider.clone(), model: "any".into(), ..Route::default() }) {
                Ok(endpoint) => service.http.probe(&endpoint).await.map(|()| "it answers".into()).map_err(|failure| {
                    format!(
                        "{}; check [providers.{provider}]",
                        sidework_output::one_line(sidework_output::prefix(&failure.to_string(), 300))
                    )
                }),
                Err(error) => Err(error.message),
            };
        Check::new(format!("provider {provider}"), outcome)
    };
    let reaching: Vec<_> = models.provider_names().map(reach).collect();
    checks.extend(futures::future::join_all(reaching).await);
    for alias in
        ["default"].into_iter().chain(settings.models.keys().map(String::as_str).filter(|alias| *alias != "default"))
    {
        let route = models.resolve(&Selector { raw: alias.into(), ..Selector::default() }, models.root(""));
        checks.push(Check::new(
            format!("model {alias}"),
            models.endpoint(&route).map(|_| route.name()).map_err(|error| error.message),
        ));
    }
    checks
}
