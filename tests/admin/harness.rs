//! A port in this process, a real Redis beside it, and a client that shows replies exactly.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{fmt, thread};

use tempfile::TempDir;
use weirgate::admin::{self, Settings};
use weirgate::keyspace::{Clock, Keyspace};
use weirgate::limiter::Limiter;
use weirgate::net::{Address, BoundPort, TlsSlot};
use weirgate::zset::EntryId;

use crate::common::eventually;

pub const START: u64 = 1_800_000_000_000;
const TIMEOUT: Duration = Duration::from_secs(120);

pub struct Port {
    pub keyspace: Arc<Keyspace>,
    folder: TempDir,
}

impl Port {
    pub fn start() -> Self {
        Self::with(Settings::default())
    }

    pub fn with(settings: Settings) -> Self {
        Self::with_tls(settings, TlsSlot::default())
    }

    pub fn with_tls(settings: Settings, tls: TlsSlot) -> Self {
        let keyspace = Arc::new(Keyspace::new(Clock::virtual_at(START), 256 << 20));
        let port = Self { keyspace: keyspace.clone(), folder: TempDir::new().unwrap() };
        let address = Address::Unix(port.path());
        let (ready, is_ready) = mpsc::channel();
        thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            tokio::task::LocalSet::new().block_on(&runtime, async {
                let listener = BoundPort::new(&address, tls).unwrap().listen().unwrap();
                ready.send(()).unwrap();
                admin::serve(listener, settings, Limiter::new(keyspace), Arc::new(|| Ok("OK".into()))).await;
            });
        });
        is_ready.recv().unwrap();
        port
    }

    pub fn path(&self) -> PathBuf {
        self.folder.path().join("socket")
    }

    pub fn connect(&self) -> Peer {
        Peer::connect(&self.path())
    }

    /// Writes to a log as the limiter does.
    pub fn admit(&self, log: &str, sequence: u128, count: u32) -> EntryId {
        self.admit_after(0, log, sequence, count)
    }

    /// As for a request that waits `delay` milliseconds for its slot.
    pub fn admit_after(&self, delay: u64, log: &str, sequence: u128, count: u32) -> EntryId {
        let key = self.keyspace.key(log.as_bytes());
        let mut locked = self.keyspace.lock(key.shard().into());
        let id = EntryId::new(locked.now() + delay, sequence);
        locked.update(key, |record| {
            (0..count)
                .for_each(|step| record.set.record(EntryId::new(id.millis(), id.sequence() + u128::from(step)).into()))
        });
        id
    }
}

/// A reply: its type byte, and its text or its items.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Frame {
    pub kind: char,
    pub text: String,
    pub items: Vec<Frame>,
}

/// Such as `[a :1 nil -ERR no]`.
impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            '_' | 'n' | 'N' => f.write_str("nil"),
            '$' | '+' => f.write_str(&self.text),
            '*' | '%' | '~' => write!(f, "[{}]", self.items.iter().map(Self::to_string).collect::<Vec<_>>().join(" ")),
            kind => write!(f, "{kind}{}", self.text),
        }
    }
}

pub struct Peer(BufReader<UnixStream>);

pub fn encode(words: &[impl AsRef<[u8]>]) -> Vec<u8> {
    let mut command = redis::Cmd::new();
    words.iter().for_each(|word| _ = command.arg(word.as_ref()));
    command.get_packed_command()
}

impl Peer {
    pub fn connect(path: &Path) -> Self {
        let stream = UnixStream::connect(path).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        stream.set_write_timeout(Some(TIMEOUT)).unwrap();
        Self(BufReader::new(stream))
    }

    pub fn write(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
    }

    /// Sends an inline command, and does not wait.
    pub fn send(&mut self, line: &str) {
        self.write(format!("{line}\r\n"));
    }

    pub fn ask(&mut self, line: &str) -> String {
        self.send(line);
        self.read().to_string()
    }

    pub fn call(&mut self, words: &[impl AsRef<[u8]>]) -> Frame {
        self.write(encode(words));
        self.read()
    }

    /// Each line is `command => reply`; a reply that ends in `*` is a prefix.
    #[track_caller]
    pub fn expect(&mut self, dialogue: &str) {
        for (command, expected) in dialogue.trim().lines().map(|line| line.trim().split_once(" => ").unwrap()) {
            let reply = self.ask(command);
            let fits = expected.strip_suffix('*').map_or(reply == expected, |prefix| reply.starts_with(prefix));
            assert!(fits, "{command}\n  gave {reply}\n  not  {expected}");
        }
    }

    pub fn read(&mut self) -> Frame {
        let mut line = Vec::new();
        assert!(self.0.read_until(b'\n', &mut line).unwrap() > 0, "the connection closed");
        let kind = char::from(line[0]);
        let text = String::from_utf8_lossy(&line[1..line.len() - 2]).into_owned();
        let mut frame = Frame { kind, text: String::new(), items: Vec::new() };
        match (kind, text.parse::<usize>()) {
            ('$', Err(_)) => frame.kind = 'n',
            ('*', Err(_)) => frame.kind = 'N',
            ('$' | '=', Ok(length)) => {
                let mut bytes = vec![0; length + 2];
                self.0.read_exact(&mut bytes).unwrap();
                frame.text = bytes[..length].iter().copied().map(char::from).collect();
            }
            ('*' | '~', Ok(length)) => frame.items = (0..length).map(|_| self.read()).collect(),
            ('%', Ok(length)) => frame.items = (0..2 * length).map(|_| self.read()).collect(),
            _ => frame.text = text,
        }
        frame
    }

    /// Everything until the server closes the connection.
    pub fn rest(&mut self) -> String {
        let mut rest = String::new();
        self.0.read_to_string(&mut rest).unwrap();
        rest
    }

    pub fn await_blocked(&mut self, clients: usize) {
        eventually("the clients are blocked", || {
            self.ask("INFO clients").contains(&format!("blocked_clients:{clients}\r"))
        });
    }
}
