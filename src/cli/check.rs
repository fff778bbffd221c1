//! `weirgate check`.

use std::io::{self, Write};

use bytesize::ByteSize;

use super::Error;
use super::flags::SettingsFlags;
use crate::config::{self, Config, Purpose, Watched};
use crate::limiter;

pub(super) fn run(flags: &SettingsFlags) -> Result<(), Error> {
    let config = Config::load(&flags.sources(), Purpose::Serve, &mut Watched::default())?;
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
    Ok(writeln!(io::stderr(), "The settings are valid.")?)
}
