//! The one `sidework` binary: the keepers' nursery, a script's interpreter, a service, the launcher of all three, or the command line.

mod backup;
mod certs;
mod health;
mod init;
mod serve;
mod supervise;

use std::{path::PathBuf, process::ExitCode};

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

// Only the chosen subcommand's options are built.
#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Run the server, or one of its services
    Serve(serve::Serve),
    #[command(flatten)]
    Client(sidework_cli::Command),
    /// Exit with 0 if the services of this state folder are serving, and else with 1
    Health,
    /// Make the certificates for TLS, and for services that run apart
    Certs(certs::Certs),
    /// Copy the state folder to a new one; the server may be running
    Backup { to: PathBuf },
    /// Fill an empty state folder from a backup
    Restore { from: PathBuf },
    /// Print a script that completes sidework's commands in a shell
    Completions { shell: clap_complete::Shell },
}

fn main() -> ExitCode {
    // Before anything else, so that keepers inherit as little memory as can be.
    let helper = match std::env::args_os().next() {
        Some(name) if name == sidework_keeper::PROGRAM_NAME => Some(sidework_keeper::run_nursery()),
        Some(name) if name == sidework_subagent::INTERPRETER_NAME => Some(sidework_subagent::run_interpreter()),
        _ => None,
    };
    if let Some(outcome) = helper {
        return outcome.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    use_built_in_name_services();
    let Arguments { options, command } = Arguments::parse();
    if std::process::id() == 1 && matches!(command, Command::Serve(_)) {
        return init::run().unwrap_or_else(|error| sidework_cli::report(&error)).into();
    }
    let outcome =
        tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Into::into).and_then(|runtime| {
            let outcome = runtime.block_on(async {
                match command {
                    Command::Serve(serve) => Box::pin(serve.run(options.state_dir())).await.map(|()| 0),
                    Command::Client(command) => Box::pin(sidework_cli::run(options, command)).await,
                    // Container engines reserve the codes above 1.
                    Command::Health => Ok(health::check(&options.state_dir())
                        .await
                        .unwrap_or_else(|error| sidework_cli::report(&error).min(1))),
                    Command::Certs(certs) => certs.run(),
                    Command::Backup { to } => backup::back_up(&options.state_dir(), &to),
                    Command::Restore { from } => backup::restore(&from, &options.state_dir()),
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

/// A static binary that is copied to another system would crash on loading that system's name service modules.
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
fn use_built_in_name_services() {
    unsafe extern "C" {
        fn __nss_configure_lookup(
            database: *const std::ffi::c_char,
            sources: *const std::ffi::c_char,
        ) -> std::ffi::c_int;
    }
    for (database, sources) in [(c"passwd", c"files"), (c"group", c"files"), (c"hosts", c"files dns")] {
        // SAFETY: both strings are static, and no other thread has started.
        unsafe { __nss_configure_lookup(database.as_ptr(), sources.as_ptr()) };
    }
}
