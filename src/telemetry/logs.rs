//! Log output. Lines go through a queue to a thread of their own, and are dropped if it is full: a slow disk or a
//! blocked pipe must never hold up a request.

use std::fs::{File, OpenOptions};
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arc_swap::ArcSwap;
use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::{ErrorCounter, NonBlocking, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Layer, fmt};

use crate::config::{LogFormat, LogLevel, LogSettings};

/// The tracing target of the access log's lines.
pub const ACCESS_TARGET: &str = "access";
const QUEUED_MESSAGES: usize = 4096;
const QUEUED_ACCESS_LINES: usize = 32_768;

/// Dropping it writes out what is queued.
#[derive(Default)]
pub struct Logs {
    guards: Vec<WorkerGuard>,
    pub(super) dropped: Vec<ErrorCounter>,
    pub access_file: Option<AccessFile>,
}

/// The access log's file, which can be opened again after it has been moved away.
#[derive(Clone)]
pub struct AccessFile {
    path: PathBuf,
    file: Arc<ArcSwap<File>>,
}

impl AccessFile {
    fn new(path: &Path) -> io::Result<Self> {
        Ok(Self { path: path.into(), file: Arc::new(ArcSwap::from_pointee(open_for_appending(path)?)) })
    }

    /// If that fails, lines go on to the file that is open.
    pub fn reopen(&self) {
        match open_for_appending(&self.path) {
            Ok(file) => {
                self.file.store(Arc::new(file));
                tracing::info!("reopened the access log");
            }
            Err(error) => tracing::error!(%error, "cannot reopen {}, so lines go to the old file", self.path.display()),
        }
    }
}

impl Write for AccessFile {
    /// Takes all of `lines` at once, so that none is split between two files.
    fn write(&mut self, lines: &[u8]) -> io::Result<usize> {
        self.file.load_full().as_ref().write_all(lines).map(|()| lines.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn open_for_appending(path: &Path) -> io::Result<File> {
    OpenOptions::new().append(true).create(true).mode(0o640).open(path)
}

impl Logs {
    /// Fails only if the access log cannot be opened.
    pub fn start(settings: &LogSettings) -> io::Result<Self> {
        let mut logs = Self::default();
        let access = match &*settings.access {
            None => None,
            Some(path) if path == Path::new("stdout") => Some(logs.queue(io::stdout(), QUEUED_ACCESS_LINES)),
            Some(path) => {
                let file = logs.access_file.insert(AccessFile::new(path)?).clone();
                Some(logs.queue(file, QUEUED_ACCESS_LINES))
            }
        };
        let access = access.map(|writer| {
            let lines =
                fmt::layer().json().flatten_event(true).with_level(false).with_target(false).with_writer(writer);
            lines.with_filter(Targets::new().with_target(ACCESS_TARGET, LevelFilter::INFO))
        });
        let level = match *settings.level {
            LogLevel::Error => LevelFilter::ERROR,
            LogLevel::Warn => LevelFilter::WARN,
            LogLevel::Info => LevelFilter::INFO,
            LogLevel::Debug => LevelFilter::DEBUG,
        };
        let messages = fmt::layer().with_target(false).with_writer(logs.queue(io::stderr(), QUEUED_MESSAGES));
        let messages = match *settings.format {
            LogFormat::Text => messages.with_ansi(io::stderr().is_terminal()).boxed(),
            LogFormat::Json => messages.json().flatten_event(true).boxed(),
        };
        // Only our own: libraries' debug lines can hold headers.
        let messages = messages.with_filter(Targets::new().with_target(env!("CARGO_CRATE_NAME"), level));
        tracing_subscriber::registry().with(access).with(messages).try_init().map_err(io::Error::other)?;
        Ok(logs)
    }

    fn queue(&mut self, out: impl Write + Send + 'static, lines: usize) -> NonBlocking {
        let queue = NonBlockingBuilder::default().buffered_lines_limit(lines).lossy(true).thread_name("log");
        let (writer, guard) = queue.finish(io::BufWriter::new(out));
        self.guards.push(guard);
        self.dropped.push(writer.error_counter());
        writer
    }
}
