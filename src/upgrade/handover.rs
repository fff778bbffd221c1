//! The old process's side of an upgrade.

use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::sync::watch;

use super::channel::Channel;
use super::link::Link;
use super::messages::{
    Applied, Batch, Confirmed, Hello, Inheritance, MARKER_VARIABLE, PROTOCOL, Part, PortOrigin, Request,
};
use crate::admin::Migration;
use crate::identity::{Directory, Tokens};
use crate::keyspace::snapshot::Export;
use crate::limiter::{CallError, Limiter, Successor};
use crate::net::Stage;

/// For a step during which requests are served.
const STEP_TIMEOUT: Duration = Duration::from_secs(60);
/// For the step during which they wait.
const PAUSE_TIMEOUT: Duration = Duration::from_secs(5);
/// The pause starts after a batch of changes that took less than this, since the last one will be no slower...
const SHORT_BATCH: Duration = Duration::from_millis(5);
/// ...or after this many batches, if they get no shorter.
const MOST_BATCHES: usize = 8;
/// Lets a new process that has failed say why, and exit.
const TIME_TO_EXIT: Duration = Duration::from_secs(1);

/// The parts of a running process that an upgrade acts on.
#[derive(Clone)]
pub struct Service {
    pub limiter: Arc<Limiter>,
    pub stage: watch::Sender<Stage>,
    /// The admin port's connections, and the runtime of its thread.
    pub admin: Option<(Arc<Migration>, Handle)>,
}

pub struct Handover {
    child: Child,
    control: Arc<Channel>,
    identities: Directory,
}

impl Handover {
    /// Runs this process's command line again. The program is found anew, so a link may point elsewhere by now.
    pub fn start(identities: Directory) -> io::Result<Self> {
        if std::process::id() == 1 {
            return Err(io::Error::other("this is process 1, whose exit would stop its container"));
        }
        let mut arguments = std::env::args_os();
        let program = arguments.next().unwrap_or_default();
        let (ours, theirs) = UnixStream::pair()?;
        let child =
            Command::new(&program).args(arguments).env(MARKER_VARIABLE, "1").stdin(OwnedFd::from(theirs)).spawn();
        let child = child.map_err(|error| io::Error::other(format!("cannot run {}: {error}", program.display())))?;
        Ok(Self { child, control: Arc::new(Channel(ours)), identities })
    }

    pub fn process_id(&self) -> u32 {
        self.child.id()
    }

    /// A function that makes [`Self::run`] fail.
    pub fn canceller(&self) -> impl Fn() + use<> {
        let control = self.control.clone();
        move || _ = control.0.shutdown(Shutdown::Both)
    }

    /// Blocks until the new process has confirmed. After an error it is gone, and `service` serves as before.
    pub fn run(
        mut self,
        service: &Service,
        ports: &[(PortOrigin, OwnedFd)],
        state_lock: Option<BorrowedFd<'_>>,
    ) -> io::Result<Arc<Link>> {
        let (link, their_end) = Link::new().map_err(|error| self.stop_child(error))?;
        let link = Arc::new(link);
        let handed = self.introduce(ports, state_lock, their_end).and_then(|()| self.hand_over(service, &link));
        self.identities.lookups().inspect(|lookups| lookups.track_changes(false));
        if let Err(error) = handed {
            let error = self.stop_child(error);
            self.set_successor(service, None);
            service.admin.iter().for_each(|(admin, _)| admin.send_to(None));
            service.stage.send_replace(Stage::Serving);
            link.fail_with(CallError::TakenBack);
            return Err(error);
        }
        link.fail_with(CallError::Unreachable);
        // Or it would stay a zombie, if it ends first.
        let mut child = self.child;
        _ = std::thread::Builder::new().name("successor".into()).spawn(move || child.wait());
        Ok(link)
    }

    fn introduce(
        &self,
        ports: &[(PortOrigin, OwnedFd)],
        lock: Option<BorrowedFd<'_>>,
        link: UnixStream,
    ) -> io::Result<()> {
        self.control.set_timeout(STEP_TIMEOUT)?;
        let Hello { protocol } = self.control.receive()?;
        if protocol != PROTOCOL {
            return Err(io::Error::new(ErrorKind::Unsupported, "that release needs a restart to replace this one"));
        }
        let (ports, listeners): (_, Vec<_>) =
            ports.iter().map(|(origin, socket)| (origin.clone(), socket.as_fd())).unzip();
        let descriptors: Vec<_> = [link.as_fd()].into_iter().chain(listeners).chain(lock).collect();
        self.control.send(&Inheritance { process_id: std::process::id(), ports }, &descriptors)
    }

    fn hand_over(&self, service: &Service, link: &Arc<Link>) -> io::Result<()> {
        let keyspace = service.limiter.local().keyspace();
        self.control.send(keyspace.clock(), &[])?;
        if let Some(keys) = self.identities.tokens().and_then(Tokens::published_keys) {
            self.control.send(&Part::TokenKeys(keys), &[])?;
        }
        if let Some(lookups) = self.identities.lookups() {
            lookups.track_changes(true);
            lookups.export_all().try_for_each(|answers| self.control.send(&Part::Answers(answers), &[]))?;
        }
        let export = Export::start(keyspace);
        self.send_batch(Batch::More, |out| export.write_all(out))?;
        for _ in 0..MOST_BATCHES {
            let began = Instant::now();
            self.send_batch(Batch::More, |out| export.write_changes(out))?;
            if began.elapsed() < SHORT_BATCH {
                break;
            }
        }
        let pause = self.switch(service, export, link)?;
        tracing::info!(process_id = self.process_id(), pause_ms = pause.as_micros() as f64 / 1e3, "handed over");

        self.control.set_timeout(STEP_TIMEOUT)?;
        self.control.receive().map(|Confirmed| ())
    }

    fn send_batch(&self, batch: Batch, write: impl FnOnce(&UnixStream) -> io::Result<()>) -> io::Result<()> {
        if let Some(lookups) = self.identities.lookups() {
            self.control.send(&Part::Answers(lookups.export_changes()), &[])?;
        }
        self.control.send(&Part::Keys(batch), &[])?;
        write(&self.control.0)?;
        self.control.receive().map(|Applied| ())
    }

    /// Makes the new process the one that decides, and says how long no process did.
    fn switch(&self, service: &Service, export: Export<'_>, link: &Arc<Link>) -> io::Result<Duration> {
        self.control.set_timeout(PAUSE_TIMEOUT)?;
        // A command that only waited for the keyspace would then edit keys that no longer count.
        let _admin_resumes = service.admin.as_ref().map(|(_, runtime)| pause_thread(runtime)).transpose()?;
        let began = Instant::now();
        let mut locked = export.lock();
        let last = Batch::Last { store_lacks_entries: service.limiter.store_lacks_entries() };
        self.send_batch(last, |out| locked.write_changes(out))?;

        self.set_successor(service, Some(link.clone()));
        service.stage.send_replace(Stage::Standby);
        if let Some((admin, _)) = &service.admin {
            let link = link.clone();
            admin.send_to(Some(Arc::new(move |socket, session| link.pass(&Request::AdminConnection(session), socket))));
        }
        Ok(began.elapsed())
    }

    fn set_successor(&self, service: &Service, successor: Option<Arc<dyn Successor>>) {
        self.identities.lookups().inspect(|lookups| lookups.set_successor(successor.clone()));
        service.limiter.local().set_successor(successor);
    }

    /// Returns the best account of what went wrong.
    fn stop_child(&mut self, error: io::Error) -> io::Error {
        let has_hung_up =
            matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset);
        let deadline = Instant::now() + TIME_TO_EXIT;
        while has_hung_up && Instant::now() < deadline && matches!(self.child.try_wait(), Ok(None)) {
            std::thread::sleep(Duration::from_millis(1));
        }
        _ = self.child.kill();
        match self.child.wait() {
            Ok(status) if has_hung_up => io::Error::other(format!("the new process ended ({status})")),
            _ if error.kind() == ErrorKind::WouldBlock => io::Error::other("the new process did not answer in time"),
            _ => error,
        }
    }
}

/// Holds a runtime's only thread between two tasks, until the result is dropped.
fn pause_thread(runtime: &Handle) -> io::Result<mpsc::Sender<()>> {
    let (paused, has_paused) = mpsc::channel();
    let (resume, resumed) = mpsc::channel();
    runtime.spawn(async move {
        _ = paused.send(());
        _ = resumed.recv();
    });
    has_paused.recv_timeout(STEP_TIMEOUT).map_err(|_| io::Error::other("an admin command did not end in time"))?;
    Ok(resume)
}
