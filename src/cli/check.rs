//! `weirgate check`.

use std::io::{self, Write};

use bytesize::ByteSize;

use super::Error;
use super::flags::SettingsFlags;
use crate::config::{self, Config, Purpose, Watched};
use crate::limiter;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    settings: SettingsFlags,
    /// Also connect to the shared store, and try all that weirgate needs of it
    #[arg(long)]
    store: bool,
}

pub(super) fn run(args: &Args) -> Result<(), Error> {
    let config = Config::load(&args.settings.sources(), Purpose::Serve, &mut Watched::default())?;
    write!(io::stdout(), "{}", config.listing().map_err(io::Error::other)?)?;
    writeln!(io::stdout())?;
    for policy in config.policies.all() {
        if let Some(bytes) = limiter::most_bytes_per_client(policy) {
            let merged = if bytes > config.settings.max_memory.bytes() as u64 {
                ", so it will be merged to fit max_memory"
            } else {
                ""
            };
            writeln!(
                io::stdout(),
                "# policy.{}: one client can take {} of memory{merged}",
                policy.name,
                ByteSize(bytes)
            )?;
        }
    }
    for warning in config::warnings(&config) {
        writeln!(io::stderr(), "warning: {warning}")?;
    }
    writeln!(io::stderr(), "The settings are valid.")?;
    if args.store { test_store(&config) } else { Ok(()) }
}

fn test_store(config: &Config) -> Result<(), Error> {
    let store = config.store.as_ref().ok_or_else(|| Error::Usage("--store needs a [store] section".into()))?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(store.test()).map_err(|error| Error::Failed(error.to_string()))?;
    Ok(writeln!(io::stderr(), "The store at {} works.", store.url)?)
}
