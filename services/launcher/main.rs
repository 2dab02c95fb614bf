//! The one `sidework` binary: the keepers' nursery, a service, the launcher of all three, or the command line.

mod serve;
mod supervise;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Runs an AI agent host's background work: commands, subagents, questions and workflows.
#[derive(Parser)]
#[command(name = "sidework", version, max_term_width = 100)]
struct Arguments {
    #[command(flatten)]
    options: sidework_cli::Options,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the server, or one of its services
    Serve(serve::Serve),
    #[command(flatten)]
    Client(sidework_cli::Command),
    /// Print a script that completes sidework's commands in a shell
    Completions { shell: clap_complete::Shell },
}

fn main() -> ExitCode {
    // Before anything else, so that keepers inherit as little memory as can be.
    if std::env::args_os().next().is_some_and(|name| name == sidework_keeper::PROGRAM_NAME) {
        return sidework_keeper::run_nursery().map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let Arguments { options, command } = Arguments::parse();
    let outcome =
        tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Into::into).and_then(|runtime| {
            let outcome = runtime.block_on(async {
                match command {
                    Command::Serve(serve) => Box::pin(serve.run(options.state_dir())).await.map(|()| 0),
                    Command::Client(command) => Box::pin(sidework_cli::run(options, command)).await,
                    Command::Completions { shell } => {
                        clap_complete::generate(
                            shell,
                            &mut <Arguments as clap::CommandFactory>::command(),
                            "sidework",
                            &mut std::io::stdout(),
                        );
                        Ok(0)
                    }
                }
            });
            // A thread that is blocked on stdin, or on a slow disk, must not hold up the exit.
            runtime.shutdown_background();
            outcome
        });
    ExitCode::from(outcome.unwrap_or_else(|error| sidework_cli::report(&error)))
}
