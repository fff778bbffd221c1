//! Restoring the state at the start, and saving it in the background and at the end.

use std::fs::{self, File};
use std::io;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};

use crate::cli::Error;
use crate::config::StateLocation;
use crate::identity::{Directory, read_answers, write_answers};
use crate::keyspace::snapshot::{Restored, StateError, StateFile};
use crate::keyspace::{Keyspace, Shards};
use crate::proxy::Proxy;

const TICK: Duration = Duration::from_secs(1);
const SAVE_EVERY: Duration = Duration::from_secs(5);
/// After a save, the rest is at least this many times the CPU that it took, so saving costs at most 2% of a core.
const REST_PER_WORK: u32 = 50;
/// Added to the state file's name, for the file with the answers of `lookup_url`.
const ANSWERS: &str = "accounts";

pub(super) fn restore(
    location: &StateLocation,
    keyspace: &Keyspace,
    identities: &Directory,
) -> Result<Option<StateFile>, Error> {
    open_at(location, |path| {
        let mut file = StateFile::open(path)?;
        let shown = file.path().display().to_string();
        match file.restore(keyspace)? {
            Restored::NoFile => tracing::info!(file = shown, "starting with no saved state"),
            Restored::Keys(keys) => tracing::info!(file = shown, keys, "restored the saved state"),
            Restored::SetAside { reason, moved_to } => {
                tracing::error!(
                    "the state file {shown} is damaged: {reason}; moved it to {} and starting empty",
                    moved_to.display()
                );
            }
        }
        if let Some(lookups) = identities.lookups()
            && let Err(error) = file.read_beside(ANSWERS, |saved| read_answers(lookups, saved))
        {
            tracing::warn!("{error}; keys are unknown until the application answers");
        }
        Ok(file)
    })
}

/// After an upgrade the keys come from the old process, and the file is only written.
pub(super) fn take_over(location: &StateLocation, lock: Option<File>) -> Result<Option<StateFile>, Error> {
    open_at(location, |path| StateFile::take_over(path, lock))
}

fn open_at(
    location: &StateLocation,
    open: impl FnOnce(&Path) -> Result<StateFile, StateError>,
) -> Result<Option<StateFile>, Error> {
    let problem = match location {
        StateLocation::Nowhere => return Ok(None),
        StateLocation::Chosen(path) => {
            return open(path).map(Some).map_err(|error| Error::Usage(format!("state_file: {error}")));
        }
        StateLocation::Default(None) => "there is no state directory".into(),
        StateLocation::Default(Some(path)) => match open(path) {
            Ok(file) => return Ok(Some(file)),
            Err(error) => error.to_string(),
        },
    };
    tracing::warn!(
        "{problem}. Serving without it, so quotas will refill at a restart; set `state_file` to a path or to \"none\""
    );
    Ok(None)
}

/// The keyspace, and its file if this process has one.
pub(super) struct State {
    file: Mutex<Option<StateFile>>,
    keyspace: Arc<Keyspace>,
    proxy: Arc<Proxy>,
    /// The version of the application's answers that was last saved.
    saved_answers: Mutex<Option<u64>>,
}

impl State {
    /// Returns false if there was nothing to save. A failure is only reported.
    pub fn save(&self) -> bool {
        self.try_save().inspect_err(|error| tracing::error!("{error}; the last saved state stands")).unwrap_or(true)
    }

    /// Saves nothing while `hand_over` runs with the file's lock, and nothing more if it succeeds.
    pub fn give_away<T>(&self, hand_over: impl FnOnce(Option<BorrowedFd<'_>>) -> io::Result<T>) -> io::Result<T> {
        let mut file = self.file.lock();
        hand_over(file.as_ref().map(StateFile::lock)).inspect(|_| *file = None)
    }

    /// The default name holds `listen` and `upstream`. After a reload changes either, the next start looks elsewhere.
    fn follow_default_name(&self, location: &mut StateLocation) {
        let config = self.proxy.engine.config();
        let (StateLocation::Default(Some(old)), StateLocation::Default(Some(new))) = (&*location, &config.state) else {
            return;
        };
        if old == new {
            return;
        }
        if let Some(file) = self.file.lock().as_mut() {
            match StateFile::open(new).and_then(|mut moved| moved.save(&self.keyspace).map(|_| moved)) {
                Ok(moved) => {
                    let _ = [old.clone(), old.with_added_extension(ANSWERS)].map(fs::remove_file);
                    *file = moved;
                    tracing::info!(file = new.display().to_string(), "moved the state file");
                }
                Err(error) => {
                    tracing::warn!("{error}. The state stays in {}, so a restart will miss it", old.display())
                }
            }
        }
        *self.saved_answers.lock() = None;
        *location = config.state.clone();
    }

    /// They only spare questions, so a failure is not one of the state.
    fn save_answers(&self) -> bool {
        let config = self.proxy.engine.config();
        let file = self.file.lock();
        let Some((file, lookups)) = file.as_ref().zip(config.identities.lookups()) else { return false };
        let version = Some(lookups.version());
        if version == *self.saved_answers.lock() {
            return false;
        }
        match file.replace_beside(ANSWERS, |out| write_answers(lookups, out)) {
            Ok(()) => *self.saved_answers.lock() = version,
            Err(error) => tracing::warn!("{error}; the application's answers are not saved"),
        }
        true
    }

    fn try_save(&self) -> Result<bool, StateError> {
        let saved = self.file.lock().as_mut().map_or(Ok(false), |file| file.save(&self.keyspace));
        if !matches!(saved, Ok(false)) {
            metrics::counter!("weirgate_state_saves_total", "outcome" => if saved.is_ok() { "ok" } else { "failed" })
                .increment(1);
        }
        saved
    }
}

/// The thread for the upkeep that has to wait for operators' sets, which a long command can hold.
pub(super) struct Snapshotter {
    pub state: Arc<State>,
    stop: mpsc::Sender<()>,
    thread: JoinHandle<Result<(), StateError>>,
}

impl Snapshotter {
    pub fn start(file: Option<StateFile>, keyspace: Arc<Keyspace>, proxy: Arc<Proxy>) -> io::Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let mut location = proxy.engine.config().state.clone();
        let state = Arc::new(State { file: Mutex::new(file), keyspace, proxy, saved_answers: Mutex::default() });
        let saved = state.clone();
        let thread = thread::Builder::new().name("state".into()).spawn(move || {
            let [mut keys_due, mut answers_due] = [Instant::now(); 2];
            while stopped.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                saved.keyspace.sweep(Shards::OPERATOR);
                saved.follow_default_name(&mut location);
                save_if_due(&mut keys_due, || saved.save());
                save_if_due(&mut answers_due, || saved.save_answers());
            }
            saved.follow_default_name(&mut location);
            let result = saved.try_save().map(drop);
            saved.save_answers();
            result
        })?;
        Ok(Self { state, stop, thread })
    }

    pub fn finish(self) -> Result<(), Error> {
        drop(self.stop);
        let saved =
            self.thread.join().map_err(|_| Error::Failed("the thread that saves the state has failed".into()))?;
        saved.map_err(|error| Error::Failed(format!("{error}; the last saved state stands")))
    }
}

/// `save` says whether it had anything to do.
fn save_if_due(due: &mut Instant, save: impl FnOnce() -> bool) {
    let before = thread_cpu();
    if Instant::now() >= *due && save() {
        *due = Instant::now() + SAVE_EVERY.max(thread_cpu().saturating_sub(before) * REST_PER_WORK);
    }
}

fn thread_cpu() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
