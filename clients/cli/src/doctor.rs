//! `doctor`: tries each part, and says how to mend what fails.

use anyhow::Result;
use sidework_client::{
    Reason, Target, call,
    v1::{start_task_request::Spec, *},
};
use sidework_output::one_line;

use crate::{Context, Options, print};

/// The count of what loaded, and each file that did not.
fn files(subject: &str, listed: sidework_client::Result<(usize, Vec<Problem>)>) -> Vec<Check> {
    let (count, problems) = listed.as_ref().cloned().unwrap_or_default();
    let problem = |problem: Problem| Check {
        subject: subject.into(),
        ok: problem.warning,
        detail: format!("{}{}: {}", if problem.warning { "warning: " } else { "" }, problem.path, problem.message),
    };
    [Check::new(subject, listed.map(|_| format!("{count} found from this folder")).map_err(|error| error.message))]
        .into_iter()
        .chain(problems.into_iter().map(problem))
        .collect()
}

async fn examine(context: &Context) -> Result<Vec<Check>> {
    let (client, session_id, cwd) = (&context.client, context.session_id.clone(), context.folder(None)?);
    let mut checks = vec![Check::new("coordinator", Ok("it answers".into()))];
    let spec = ProcessSpec { command: "true".into(), cwd: cwd.clone(), ..Default::default() };
    let ran = client.start(context.start_request(Spec::Process(spec), Some(std::time::Duration::from_secs(10)))).await;
    checks.push(Check::new(
        "runner",
        match ran.map(|ran| ran.task.unwrap_or_default()) {
            Ok(task) if task.status() == TaskStatus::Completed => Ok("it ran a command".into()),
            Ok(task) => Err(format!("`true` did not complete ({}); see the server's log", print::summary(&task))),
            Err(error) => Err(error.message),
        },
    ));
    match call!(client.server.diagnose(DiagnoseRequest::default())).await {
        Ok(diagnosed) => checks.extend(diagnosed.checks),
        Err(error) if error.reason == Reason::NotPermitted => {
            checks.push(Check::new("subagents", Ok(format!("not checked: {}", error.message))))
        }
        Err(error) => checks.push(Check::new("subagents", Err(error.message))),
    }
    let definitions = call!(
        client.agents.list_definitions(ListDefinitionsRequest { session_id: session_id.clone(), cwd: cwd.clone() })
    )
    .await;
    checks.extend(files("definitions", definitions.map(|listed| (listed.definitions.len(), listed.problems))));
    let workflows = call!(client.workflows.list_workflows(ListWorkflowsRequest { session_id, cwd })).await;
    checks.extend(files("workflows", workflows.map(|listed| (listed.workflows.len(), listed.problems))));
    Ok(checks)
}

pub async fn run(options: &Options, target: &Target) -> Result<u8> {
    let checks = match Context::open(options, target).await {
        Ok(context) => {
            examine(&Context { client: context.client.with_patience(std::time::Duration::from_secs(3)), ..context })
                .await?
        }
        Err(error) => vec![Check::new("server", Err(format!("{error:#}")))],
    };
    let healthy = checks.iter().all(|check| check.ok);
    if options.json {
        print::json("DiagnoseResponse", &DiagnoseResponse { checks })?;
    } else {
        for Check { subject, ok, detail } in checks {
            print::line(format_args!(
                "{:<6}{}: {}",
                if ok { "ok" } else { "FAULT" },
                one_line(&subject),
                print::text(&detail)
            ))?;
        }
    }
    Ok((!healthy).into())
}
