//! The new process's side of an upgrade.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use ahash::AHashSet;

use super::channel::Channel;
use super::messages::{Applied, Batch, Confirmed, Hello, Inheritance, MARKER_VARIABLE, PROTOCOL, Part, PortOrigin};
use super::predecessors::Predecessors;
use crate::identity::Directory;
use crate::keyspace::{Clock, Companion, Keyspace, LogName, snapshot};
use crate::limiter::{Limiter, slots_in};

/// What a process starts with.
pub struct Inherited {
    pub ports: Vec<(PortOrigin, OwnedFd)>,
    pub state_lock: Option<File>,
    pub clock: Clock,
}

pub struct Takeover {
    control: Channel,
    link: Channel,
    old_process_id: u32,
    identities: Directory,
    /// The logs that have had requests in flight.
    busy_logs: AHashSet<Vec<u8>>,
}

/// Until it is confirmed, the old process takes the service back if this one ends.
pub struct Probation(Channel);

impl Takeover {
    /// `None` unless an upgrade started this process.
    pub fn begin(identities: &Directory) -> io::Result<Option<(Self, Inherited)>> {
        if std::env::var_os(MARKER_VARIABLE).is_none() {
            return Ok(None);
        }
        let control = Channel(io::stdin().as_fd().try_clone_to_owned()?.into());
        control.send(&Hello { protocol: PROTOCOL }, &[])?;
        let (Inheritance { process_id, ports }, descriptors) = control.receive_with_descriptors()?;
        let mut descriptors = descriptors.into_iter();
        let link = Channel(descriptors.next().ok_or(io::ErrorKind::InvalidData)?.into());
        let ports = ports.into_iter().zip(descriptors.by_ref()).collect();
        let inherited = Inherited { ports, state_lock: descriptors.next().map(File::from), clock: control.receive()? };
        let identities = identities.clone();
        Ok(Some((
            Self { control, link, old_process_id: process_id, identities, busy_logs: AHashSet::new() },
            inherited,
        )))
    }

    /// The old process serves on until [`Self::finish`], so all slow preparations belong before that.
    pub fn receive_keys(&mut self, keyspace: &Keyspace) -> io::Result<()> {
        self.receive_batch(keyspace, |_| {}).map(drop)
    }

    /// Catches up with the old process. After this, serve at once: requests are waiting.
    pub fn finish(mut self, limiter: &Limiter, predecessors: &Arc<Predecessors>) -> io::Result<Probation> {
        let local = limiter.local();
        loop {
            self.control.send(&Applied, &[])?;
            // A window may be longer in the new settings.
            let batch = self.receive_batch(local.keyspace(), |name| local.extend_expiry(name))?;
            if let Batch::Last { store_lacks_entries } = batch {
                if store_lacks_entries {
                    limiter.resend_entries();
                }
                break;
            }
        }
        predecessors.add(self.link, self.old_process_id, slots_in(local.keyspace(), self.busy_logs))?;
        self.control.send(&Applied, &[])?;
        Ok(Probation(self.control))
    }

    fn receive_batch(&mut self, keyspace: &Keyspace, on_key: impl Fn(&[u8])) -> io::Result<Batch> {
        let batch = loop {
            match self.control.receive()? {
                Part::Answers(answers) => _ = self.identities.lookups().map(|lookups| lookups.import(answers)),
                Part::TokenKeys(keys) => _ = self.identities.tokens().map(|tokens| tokens.inherit(keys)),
                Part::Keys(batch) => break batch,
            }
        };
        snapshot::import(keyspace, &self.control.0, |name| match LogName::parse(name) {
            Some(LogName { log, companion: Some(Companion::Busy), .. }) => _ = self.busy_logs.insert(log.into()),
            _ => on_key(name),
        })?;
        Ok(batch)
    }
}

impl Probation {
    pub fn confirm(self) {
        // If the old process has gone, nobody needs to know.
        _ = self.0.send(&Confirmed, &[]);
    }
}
