//! `weirgate replay`.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::Error;
use super::flags::PolicyFlags;
use crate::policy::Prefixes;
use crate::replay::{self, Input};

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    policies: PolicyFlags,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Also list the networks that sent most, at these prefix lengths for IPv4 and IPv6 [default: 24,48]
    #[arg(long, value_name = "PREFIXES", require_equals = true)]
    by_network: Option<Option<Prefixes>>,
    /// Access logs, plain or gzip, in any order; none, or "-", reads standard input
    #[arg(value_name = "LOG")]
    logs: Vec<PathBuf>,
}

pub(super) fn run(args: &Args) -> Result<(), Error> {
    let config = args.policies.load()?;
    if args.logs.is_empty() && io::stdin().is_terminal() {
        return Err(Error::Usage("name an access log, as in `weirgate replay --limit 100/min access.log`".into()));
    }
    let standard_input = [PathBuf::from("-")];
    let paths = if args.logs.is_empty() { &standard_input[..] } else { &args.logs };
    // Years of rotated logs are all open at once.
    let _ = rlimit::increase_nofile_limit(u64::MAX);
    let progress = progress_bar(paths);
    let inputs = paths.iter().enumerate().map(|(at, path)| match paths[..at].contains(path) {
        true => Err(Error::Usage(format!("{} is named twice", path.display()))),
        false => open(path, &progress).map_err(|error| Error::Usage(error.to_string())),
    });
    let report =
        replay::run(config, inputs.collect::<Result<_, _>>()?, args.by_network.map(Option::unwrap_or_default))?;
    drop(progress);

    let mut out = io::stdout().lock();
    if args.json {
        writeln!(out, "{}", serde_json::to_string_pretty(&report).map_err(io::Error::other)?)?;
    } else {
        write!(out, "{report}")?;
    }
    match report.requests == 0 && report.unreadable > 0 {
        true => Err(Error::Failed(
            "no line could be read: expected one request on each line, in a format that docs/replay.md lists".into(),
        )),
        false => Ok(()),
    }
}

fn open(path: &Path, progress: &ProgressBar) -> io::Result<Input<'static>> {
    if path == Path::new("-") {
        return Input::new("standard input".into(), progress.wrap_read(io::stdin()));
    }
    let name = path.display().to_string();
    let file = File::open(path).map_err(|error| io::Error::other(format!("cannot read {name}: {error}")))?;
    Input::new(name, progress.wrap_read(file))
}

/// Drawn only if standard error is a terminal. A pipe has no length.
fn progress_bar(paths: &[PathBuf]) -> ProgressBar {
    let length = paths.iter().map(|path| Some(path.metadata().ok().filter(|found| found.is_file())?.len())).sum();
    let (bar, template) = match length {
        Some(length) => (ProgressBar::new(length), "{wide_bar} {bytes} of {total_bytes}, {eta} left"),
        None => (ProgressBar::no_length(), "{spinner} {bytes} read"),
    };
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}
