//! `weirgate top`.

use std::io::{self, IsTerminal};
use std::time::Duration;

use super::Error;
use super::admin::PortFlags;
use crate::top::{self, Port};

const REPLY_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) fn run(flags: &PortFlags) -> Result<(), Error> {
    if !io::stdout().is_terminal() {
        return Err(Error::Usage(
            "top needs a terminal (with kubectl, `exec -it`); in a script, use `weirgate admin RL.TOP`".into(),
        ));
    }
    let access = flags.access()?;
    let address = access.address.clone();
    Ok(top::run(Port::new(address, Box::new(move || super::admin::connect(&access, Some(REPLY_TIMEOUT)))))?)
}
