//! Answering the old processes that still finish their requests. Each has a thread here.

use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use tokio::runtime::Handle;

use super::channel::Channel;
use super::link::Link;
use super::messages::Request;
use crate::admin::Migration;
use crate::limiter::{Limiter, Predecessor, Slots};

const CHECK_EVERY: Duration = Duration::from_millis(50);

pub struct Predecessors {
    limiter: Arc<Limiter>,
    admin: Option<Arc<Migration>>,
    /// Runs the calls to a shared store.
    runtime: Handle,
    process_ids: Mutex<Vec<u32>>,
    /// Once this process has been replaced too, the links go there.
    successor: OnceLock<Arc<Link>>,
}

impl Predecessors {
    pub fn new(limiter: Arc<Limiter>, admin: Option<Arc<Migration>>) -> Arc<Self> {
        let runtime = Handle::current();
        Arc::new(Self { limiter, admin, runtime, process_ids: Mutex::default(), successor: OnceLock::new() })
    }

    pub fn is_empty(&self) -> bool {
        self.process_ids.lock().is_empty()
    }

    /// Tells each to shut down.
    pub fn terminate(&self) {
        let process_ids = self.process_ids.lock();
        process_ids.iter().filter_map(|id| Pid::from_raw(*id as i32)).for_each(|id| _ = kill_process(id, Signal::TERM));
    }

    pub fn pass_to(&self, successor: Arc<Link>) {
        _ = self.successor.set(successor);
    }

    pub(super) fn add(self: &Arc<Self>, link: Channel, process_id: u32, slots: Slots) -> io::Result<()> {
        let all = self.clone();
        let serve = move || {
            let mut predecessor = Predecessor::new(all.limiter.clone(), slots);
            if all.serve(&link, process_id, &mut predecessor).is_err() {
                predecessor.release_slots();
            }
            all.process_ids.lock().retain(|id| *id != process_id);
        };
        let mut process_ids = self.process_ids.lock();
        std::thread::Builder::new().name("predecessor".into()).spawn(serve)?;
        process_ids.push(process_id);
        Ok(())
    }

    /// Returns once the link has been passed on. It fails when the old process ends.
    fn serve(self: &Arc<Self>, link: &Channel, process_id: u32, predecessor: &mut Predecessor) -> io::Result<()> {
        loop {
            if let Some(successor) = self.successor.get() {
                let slots = std::mem::take(&mut predecessor.slots);
                successor.pass(&Request::Predecessor { process_id, slots }, link.0.as_fd());
                return Ok(());
            }
            if !link.is_readable(CHECK_EVERY) {
                continue;
            }
            let (request, mut descriptors) = link.receive_with_descriptors()?;
            match (request, descriptors.pop()) {
                (Request::Limiter(call), _) => link.send(&self.runtime.block_on(predecessor.answer(call)), &[])?,
                (Request::Predecessor { process_id, slots }, Some(link)) => {
                    predecessor.slots.retain(|slot| !slots.contains(slot));
                    self.add(Channel(link.into()), process_id, slots)?;
                }
                (Request::AdminConnection(session), Some(socket)) => {
                    self.admin.as_ref().inspect(|admin| admin.admit(socket, session));
                }
                (_, None) => tracing::warn!("a connection of the old process was lost: too many files are open"),
            }
        }
    }
}
