//! What a subagent may call, and which of its calls a person must approve first.

use sidework_proto::{
    Result, fail,
    subagent::ToolFilter,
    v1::{CallToolResponse, PermissionMode, QuestionItem, QuestionOption, TaskStatus},
};
use sidework_settings::Settings;

use super::{
    Call,
    catalog::{CATALOG, Entry},
};
use crate::{
    caller::Caller,
    calls::{questions, start::Start},
    ledger::task_row::Rights,
};

const ALLOW: &str = "Allow";
/// Builtins that run a substitution even if it is quoted, as in `test -v 'a[$(rm x)]'`.
const EVALUATING: [&str; 12] =
    ["test", "[", "[[", "printf", "read", "let", "declare", "typeset", "export", "readonly", "unset", "wait"];

/// The tools of a caller with these rights; the host has `None`.
pub fn offered<'a>(settings: &'a Settings, rights: Option<&'a Rights>) -> impl Iterator<Item = &'static Entry> + 'a {
    let at_the_bottom = rights.is_some_and(|rights| i64::from(rights.depth) >= settings.agents.max_depth.0);
    CATALOG.iter().filter(move |entry| {
        is_granted(rights, &entry.name)
            && !settings.tools.disabled.contains(&entry.name)
            && !(at_the_bottom && entry.name == "workflow")
    })
}

pub fn is_granted(rights: Option<&Rights>, tool: &str) -> bool {
    filters(rights).all(|filter| grants(filter, tool, |_| true))
}

/// Another program has tools of its own, so only a caller that could run any command unasked may start one.
pub fn check_may_start_program(caller: &Caller, session: PermissionMode) -> Result<()> {
    if session == PermissionMode::Plan {
        fail!(NotPermitted, "that type is another program, which could not be held to the session's plan mode");
    }
    let free = |rights: &Rights| {
        let unasked = session <= PermissionMode::Bypass && rights.mode != PermissionMode::Plan as i32;
        unasked
            && rights
                .filters
                .iter()
                .all(|filter| !filter.restricted && filter.deny.iter().all(|denied| denied == "workflow"))
    };
    if !caller.rights().is_none_or(free) {
        fail!(
            NotPermitted,
            "that type is another program, to which your restrictions and approvals could not be applied"
        );
    }
    Ok(())
}

fn filters(rights: Option<&Rights>) -> impl Iterator<Item = &ToolFilter> {
    rights.into_iter().flat_map(|rights| &rights.filters)
}

/// `fits` judges a grant that covers only part of the tool.
fn grants(filter: &ToolFilter, tool: &str, fits: impl Fn(&str) -> bool) -> bool {
    let allowed = !filter.restricted
        || filter.allow.iter().any(|grant| grant.tool == tool && (grant.only.is_empty() || fits(&grant.only)));
    allowed && !filter.denies(tool)
}

/// A sentence for the description of a tool that is granted only in part.
pub fn explain(rights: Option<&Rights>, tool: &str) -> String {
    let partial = filters(rights).filter(|filter| !grants(filter, tool, |_| false));
    let sentence = |filter: &ToolFilter| {
        let only: Vec<_> =
            filter.allow.iter().filter(|grant| grant.tool == tool).map(|grant| format!("`{}`", grant.only)).collect();
        format!(" You may use it only for: {}.", only.join(", "))
    };
    partial.map(sentence).collect()
}

pub fn check_agent_type(caller: &Caller, subagent_type: &str) -> Result<()> {
    // A workflow starts agents whether or not its owner could, but only of the types that its owner could.
    let limits = filters(caller.rights()).filter(|filter| grants(filter, "Agent", |_| true));
    if !limits.into_iter().all(|filter| grants(filter, "Agent", |only| only.eq_ignore_ascii_case(subagent_type))) {
        fail!(NotPermitted, "you may not start {subagent_type:?}.{}", explain(caller.rights(), "Agent"));
    }
    Ok(())
}

/// `git status` allows that line alone. `git diff:*` and `git diff *` allow further arguments, and `npm run t*`
/// any continuation, but only in a line that the shell cannot read as more than one plain command.
fn command_fits(pattern: &str, command: &str) -> bool {
    let command = command.trim_matches([' ', '\t', '\n']);
    let rest = match pattern.strip_suffix(":*").or(pattern.strip_suffix(" *")) {
        Some(words) => command.strip_prefix(words).filter(|rest| rest.is_empty() || rest.starts_with(' ')),
        None => pattern.strip_suffix('*').and_then(|start| {
            // `git=1 rm x` goes on from `git`, but as an assignment in front of another program.
            let in_program = start.split(' ').rev().skip(1).all(|word| word.contains('='));
            let plain =
                |word: &str| word.chars().all(|character| character.is_alphanumeric() || "-_./".contains(character));
            command.strip_prefix(start).filter(|rest| !in_program || rest.split([' ', '\t']).next().is_some_and(plain))
        }),
    };
    let evaluates = command.contains(['$', '`'])
        && command.split_whitespace().find(|word| !word.contains('=')).is_some_and(|word| EVALUATING.contains(&word));
    command == pattern || (rest.is_some() && !evaluates && is_one_plain_command(command))
}

fn is_one_plain_command(command: &str) -> bool {
    let mut quote = None;
    let harmless = |character: char| match (quote, character) {
        (Some(open), _) if open == character => quote.take().is_some(),
        (Some('\''), _) => true,
        (Some(_), _) => !"$`\\".contains(character),
        (None, '\'' | '"') => quote.replace(character).is_none(),
        // `#` is out because a quote inside a comment opens nothing.
        (None, _) => character.is_alphanumeric() || " \t-_./:=@%+,~^*?[]{}".contains(character),
    };
    command.chars().all(harmless) && quote.is_none()
}

/// Refuses what the caller may not do. A response means that its approval is still pending.
pub(super) async fn authorize(call: &Call<'_>) -> Result<Option<CallToolResponse>> {
    let Some(rights) = call.caller.rights() else { return Ok(None) };
    let (subject, free_up_to) = match call.name {
        "Bash" => ("run this command", PermissionMode::Bypass),
        "TaskInput" => ("type into a command", PermissionMode::Bypass),
        "Write" | "Edit" => ("change a file", PermissionMode::AcceptEdits),
        name if name.starts_with(super::mcp::PREFIX) => ("call this MCP tool", PermissionMode::Bypass),
        _ => return Ok(None),
    };
    let command = call.text("command");
    if call.name == "Bash"
        && !filters(Some(rights)).all(|filter| grants(filter, "Bash", |only| command_fits(only, &command)))
    {
        fail!(
            NotPermitted,
            "you may not run that command.{} Run one command at a time, without redirection or substitution",
            explain(Some(rights), "Bash")
        );
    }
    let session = call
        .caller
        .transact(|ledger, caller| ledger.session_or_default(&caller.session))
        .await?
        .session
        .permission_mode();
    let own = PermissionMode::try_from(rights.mode).unwrap_or(PermissionMode::Plan);
    // Where the session asks for no approval, nobody may be there to give one.
    match if session <= PermissionMode::Bypass && own != PermissionMode::Plan { session } else { session.max(own) } {
        mode if mode <= free_up_to => Ok(None),
        PermissionMode::Plan => {
            fail!(NotPermitted, "you are in plan mode, so you may not {subject}; report what you would do")
        }
        _ if rights.never_ask => {
            fail!(NotPermitted, "to {subject} you need approval, which your permissionMode dontAsk rules out")
        }
        _ => seek_approval(call, subject).await,
    }
}

async fn seek_approval(call: &Call<'_>, subject: &str) -> Result<Option<CallToolResponse>> {
    let fields = call
        .arguments
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(name, _)| call.name != "Bash" || *name != "description");
    let named = call.name.starts_with(super::mcp::PREFIX).then(|| call.name.to_owned());
    let shown = fields
        .map(|(name, value)| format!("{name}: {}", value.as_str().map_or_else(|| value.to_string(), String::from)));
    let shown: Vec<_> = named.into_iter().chain(shown).collect();
    let option = |label: &str| QuestionOption { label: label.into(), description: String::new() };
    let item = QuestionItem {
        question: format!("May {} {subject}?\n{}", call.caller.owner(), shown.join("\n").replace('\0', "\\0")),
        header: call.name.into(),
        options: vec![option(ALLOW), option("Deny")],
        multi_select: false,
    };
    let start = Start { key: call.key.as_ref().map(|key| key.part("approval")), ..Start::default() };
    let (task, _) = questions::ask(call.caller, start, vec![item], true).await?.finish(call.time_left()).await?;
    let answer = task.question().and_then(|question| question.answers.first()).cloned().unwrap_or_default();
    match task.status() {
        TaskStatus::Running => Ok(Some(CallToolResponse {
            text: "Waiting for approval.".into(),
            task: Some(task),
            pending: true,
            is_error: false,
        })),
        TaskStatus::Completed if answer.labels == [ALLOW] => Ok(None),
        _ if answer.text.trim().is_empty() => {
            fail!(NotPermitted, "the user did not allow this; do not try another way to do the same thing")
        }
        _ => fail!(NotPermitted, "the user did not allow this, and said: {}", answer.text.trim()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::command_fits;

    #[test]
    fn a_pattern_admits_arguments_but_never_a_second_command() {
        for command in ["git diff", "git diff HEAD~1 -- 'a; b' \"c (d)\"", " git diff src/*.rs\n"] {
            assert!(command_fits("git diff:*", command), "{command}");
        }
        let smuggled = [
            ";touch x",
            " && touch x",
            " | tee x",
            " >x",
            " $(touch x)",
            " `touch x`",
            "\ntouch x",
            " \"$(touch x)\"",
            " <(touch x)",
            " \\' ; touch x ; \\'",
            " #'\ntouch x\n#'",
            " $'\\''; touch x #'",
            "tool",
        ];
        for rest in smuggled {
            assert!(!command_fits("git diff:*", &format!("git diff{rest}")), "{rest}");
        }
        for (pattern, command) in [
            ("git*", "git=1 touch x"),
            ("ls*", "ls[0]=1 touch x"),
            ("CI=1 npm*", "CI=1 npm=1 touch x"),
            ("test:*", "test -v 'a[$(touch x)]'"),
            ("printf:*", "printf -v 'a[`touch x`]' y"),
        ] {
            assert!(!command_fits(pattern, command), "{command}");
        }
        assert!(command_fits("git*", "git-lfs pull --jobs=2") && command_fits("test:*", "test -e 'a b'"));
        assert!(command_fits("git status", "git status") && !command_fits("git status", "git status -s"));
        assert!(command_fits("npm run t*", "npm run test") && !command_fits("npm run t*", "npm run build"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        /// bash itself says what a line would run. With no PATH it can run nothing but its builtins.
        #[test]
        fn fuzz_an_admitted_line_runs_only_the_granted_program(
            (pattern, program) in prop::sample::select(vec![("probe:*", "probe"), ("probe*", "probe"), ("test *", "test"), ("printf:*", "printf")]),
            parts in prop::collection::vec(prop::sample::select(vec![
                " ", " ", " ", "other", " -v ", "'", "\"", "=", "+=", "[0]", "{a,b}", "{", "}", "~", "*", "\t", "\\", "#", ";", "\n", "\r", "&", "!",
                "'a[$(other)]'", "\"a[`other`]\"", "$(other)", "'\n'", "\u{a0}", "é",
            ]), 0..6),
        ) {
            let command = format!("{program}{}", parts.concat());
            if command_fits(pattern, &command) {
                let spy = "PATH=/nonexistent; exec 3>&1 >/dev/null 2>&1; command_not_found_handle() { echo \"$1\" >&3; }; eval \"$0\"";
                let ran = std::process::Command::new("bash").args(["-c", spy, &command]).output().unwrap().stdout;
                let ran = String::from_utf8_lossy(&ran);
                let expected = usize::from(program == "probe");
                prop_assert!(ran.lines().count() == expected && ran.lines().all(|name| name.starts_with("probe")), "{:?} ran {:?}", command, ran);
            }
        }
    }
}
