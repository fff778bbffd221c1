//! `weirgate check`.

use std::io::{self, Write};

use super::Error;
use super::flags::SettingsFlags;
use crate::config::{self, Config, Purpose, Watched};

pub(super) fn run(flags: &SettingsFlags) -> Result<(), Error> {
    let config = Config::load(&flags.sources(), Purpose::Serve, &mut Watched::default())?;
    write!(io::stdout(), "{}", config.listing().map_err(io::Error::other)?)?;
    for warning in config::warnings(&config.policies) {
        writeln!(io::stderr(), "warning: {warning}")?;
    }
    Ok(writeln!(io::stderr(), "The settings are valid.")?)
}
