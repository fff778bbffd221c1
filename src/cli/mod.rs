//! The command line, one file for each subcommand.

mod admin;
mod check;
mod demo;
mod error;
mod explain;
mod explain_credentials;
mod flags;
mod replay;
mod serve;
mod top;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{Arg, CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::config::Settings;
use error::Error;
use flags::SettingsFlags;

const EXAMPLES: &str = "\
Examples:
  weirgate demo                                        try it, in front of a built-in API
  weirgate --upstream 127.0.0.1:3000 --limit 100/min   limit each address, with no file
  weirgate --config weirgate.toml                      serve the policies in a file
  weirgate check --config weirgate.toml                validate it, and print the effective settings
  weirgate explain --config weirgate.toml -X POST /login
  weirgate replay --limit 100/min access.log           what that limit would have done
  weirgate admin RL.TOP                                the busiest clients
  weirgate top                                         a live view

Flags override the environment (WEIRGATE_ADMIN__PASSWORD), which overrides the file.";

/// A rate-limiting reverse proxy with an exact sliding window.
#[derive(Parser)]
#[command(version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    settings: SettingsFlags,
}

#[derive(Subcommand)]
enum Command {
    /// Serve a built-in echo API behind a small policy, and print what to try
    Demo(SettingsFlags),
    /// Validate the settings and print the effective ones, with secrets hidden
    Check(check::Args),
    /// Show which policies, keys and limits apply to a request, and why
    Explain(explain::Args),
    /// Send one command to a running weirgate's admin port, and print the reply
    Admin(admin::Args),
    /// Show what the policies would have done to the traffic in access logs
    Replay(replay::Args),
    /// Watch a running weirgate: rates, the busiest clients and their logs
    Top(admin::PortFlags),
    /// Print the JSON Schema of a settings file, for editors
    Schema,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

fn parse() -> Cli {
    let mut command = Cli::command();
    let matches = command.get_matches_mut();
    let is_given = |flag: &&Arg| matches.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine);
    let misplaced = command.get_arguments().filter(|flag| flag.get_action().takes_values()).find(is_given);
    if let Some((name, flag)) = matches.subcommand_name().zip(misplaced.and_then(Arg::get_long)) {
        let advice = format!("flags go after the subcommand, as in `weirgate {name} --{flag} ...`");
        command.error(ErrorKind::ArgumentConflict, advice).exit();
    }
    Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
}

pub fn main() -> ExitCode {
    let Cli { command, settings } = parse();
    let result = match command {
        None if settings.sources().is_empty() => Err(Error::Usage(format!("nothing to serve yet\n\n{EXAMPLES}"))),
        None => serve::run(settings.sources(), |_| {}),
        Some(Command::Demo(settings)) => demo::run(&settings),
        Some(Command::Check(args)) => check::run(&args),
        Some(Command::Explain(args)) => explain::run(&args),
        Some(Command::Admin(args)) => admin::run(&args),
        Some(Command::Replay(args)) => replay::run(&args),
        Some(Command::Top(flags)) => top::run(&flags),
        Some(Command::Schema) => writeln!(io::stdout(), "{:#}", Settings::schema()).map_err(Error::Io),
        Some(Command::Completions { shell }) => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "weirgate", &mut script);
            io::stdout().write_all(&script).map_err(Error::Io)
        }
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        // The reader, such as `head`, has seen enough.
        Err(Error::Io(error)) if error.kind() == io::ErrorKind::BrokenPipe => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "error: {error}");
            ExitCode::from(if matches!(error, Error::Usage(_)) { 2 } else { 1 })
        }
    }
}
