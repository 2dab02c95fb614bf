//! Which environment variables a command does not inherit. Clients and runners apply the same rule.

const SECRET_WORDS: [&str; 9] = ["KEY", "KEYS", "PASS", "PWD", "PAT", "AUTH", "DSN", "JWT", "COOKIE"];
const SECRET_PARTS: [&str; 8] =
    ["SECRET", "PASSWORD", "PASSWD", "PASSPHRASE", "CREDENTIAL", "APIKEY", "ACCESSKEY", "PRIVATEKEY"];
/// Names that match a rule above but hold a path or a setting.
const HARMLESS: [&str; 2] = ["PWD", "SSH_AUTH_SOCK"];

/// Whether a variable is sidework's own or looks secret. Such a one reaches a command only through `env`.
pub fn is_withheld(name: &str, value: &str) -> bool {
    let name = name.to_ascii_uppercase();
    let secret_name = SECRET_PARTS.iter().any(|part| name.contains(part))
        || name.split(['_', '-', '.']).any(|word| word.ends_with("TOKEN") || SECRET_WORDS.contains(&word));
    // git fails outright if GIT_CONFIG_COUNT arrives without its GIT_CONFIG_KEY_n.
    let harmless = HARMLESS.contains(&name.as_str()) || name.starts_with("GIT_CONFIG_KEY_");
    name.starts_with("SIDEWORK_") || (secret_name && !harmless) || (has_password(value) && !name.ends_with("_PROXY"))
}

/// This process's environment without what is withheld.
pub fn inheritable() -> std::collections::BTreeMap<String, String> {
    let variables =
        std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    variables.filter(|(name, value)| !is_withheld(name, value)).collect()
}

/// `scheme://user:password@host`.
fn has_password(value: &str) -> bool {
    let authority = value.split_once("://").and_then(|(_, rest)| rest.split('/').next());
    authority.and_then(|authority| authority.rsplit_once('@')).is_some_and(|(user, _)| user.contains(':'))
}

#[cfg(test)]
mod tests {
    use super::is_withheld;

    #[test]
    fn secrets_are_withheld_and_look_alikes_are_not() {
        for name in ["OPENAI_API_KEY", "GH_TOKEN", "npm_config__authToken", "PGPASSWORD", "MYSQL_PWD", "SIDEWORK_ADDR"]
        {
            assert!(is_withheld(name, "x"), "{name}");
        }
        for name in ["PATH", "PWD", "OLDPWD", "SSH_AUTH_SOCK", "TOKENIZERS_PARALLELISM", "KEYBOARD", "GIT_AUTHOR_NAME"]
        {
            assert!(!is_withheld(name, "x"), "{name}");
        }
        assert!(is_withheld("DATABASE_URL", "postgres://app:hunter2@db/app"));
        assert!(!is_withheld("DATABASE_URL", "postgres://app@db:5432/app"));
    }
}
