//! A running weirgate process.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::{Message, Wire, eventually};

/// The binary, with none of this machine's environment.
pub fn weirgate() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_weirgate"));
    command.env_clear();
    command
}

pub struct Gate {
    pub address: String,
    pub admin: String,
    pub metrics: String,
    /// Holds `weirgate.toml`.
    pub folder: Arc<TempDir>,
    child: Child,
    log: Arc<Mutex<String>>,
}

impl Gate {
    /// Serves the TOML `settings` in front of `upstream`, on free ports.
    pub fn start(settings: &str, upstream: &str) -> Self {
        Self::start_in(tempfile::tempdir().unwrap().into(), settings, upstream)
    }

    /// For settings that name files in `folder`. An empty `upstream` is left to the settings.
    pub fn start_in(folder: Arc<TempDir>, settings: &str, upstream: &str) -> Self {
        let file = folder.path().join("weirgate.toml");
        fs::write(&file, settings).unwrap();
        let mut command = weirgate();
        command.arg("--config").arg(file).args(["--listen", "127.0.0.1:0"]);
        if !upstream.is_empty() {
            command.args(["--upstream", upstream]);
        }
        Self::spawn(command, folder)
    }

    /// Adds free admin and metrics ports to `command`, and waits until it is ready.
    pub fn spawn(mut command: Command, folder: Arc<TempDir>) -> Self {
        command.args(["--admin", "127.0.0.1:0", "--metrics", "127.0.0.1:0"]);
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map_while(Result::ok);
        let log = Arc::new(Mutex::new(String::new()));
        let ready =
            lines.by_ref().inspect(|line| *log.lock() += &format!("{line}\n")).find(|line| line.contains(" is ready"));
        let Some(ready) = ready else { panic!("{:?}: {}", child.wait(), log.lock()) };
        let field = |name: &str| {
            let from_json =
                serde_json::from_str(&ready).map(|json: serde_json::Value| json[name].as_str().unwrap().into());
            from_json
                .unwrap_or_else(|_| ready.split(&format!(" {name}=")).nth(1).unwrap().split(' ').next().unwrap().into())
        };
        let gate = Self {
            address: field("listen"),
            admin: field("admin"),
            metrics: field("metrics"),
            folder,
            child,
            log: log.clone(),
        };
        std::thread::spawn(move || lines.for_each(|line| *log.lock() += &format!("{line}\n")));
        gate
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn connect(&self) -> Wire {
        Wire::connect(&self.address)
    }

    /// One request, such as `GET /a`, on a new connection.
    pub fn ask(&self, request: &str, headers: &[&str]) -> Message {
        self.connect().ask(request, headers, b"")
    }

    pub fn status(&self, request: &str, headers: &[&str]) -> u16 {
        self.ask(request, headers).status()
    }

    /// How many of `count` such requests pass.
    pub fn passes(&self, count: usize, request: &str, headers: &[&str]) -> usize {
        let mut wire = self.connect();
        (0..count).filter(|_| wire.ask(request, headers, b"").status() != 429).count()
    }

    /// One command on the admin port, as words separated by spaces.
    pub fn admin<T: redis::FromRedisValue>(&self, command: &str) -> T {
        let mut connection = redis::Client::open(format!("redis://{}", self.admin)).unwrap().get_connection().unwrap();
        redis::Cmd::new().arg(command.split(' ').collect::<Vec<_>>()).query(&mut connection).unwrap()
    }

    /// The names of all logs and their companions, sorted.
    pub fn keys(&self) -> Vec<String> {
        let mut keys: Vec<String> = self.admin("KEYS rate:*");
        keys.sort();
        keys
    }

    pub fn probe(&self, path: &str) -> Message {
        Wire::connect(&self.metrics).ask(&format!("GET {path}"), &[], b"")
    }

    /// The value of a series, given with its labels; 0 if it is absent.
    pub fn metric(&self, series: &str) -> f64 {
        let page = self.probe("/metrics");
        page.text().lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok()).unwrap_or(0.0)
    }

    pub fn log(&self) -> String {
        self.log.lock().clone()
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        eventually(&format!("the log says {text:?}"), || self.log.lock().contains(text));
    }

    /// Replaces the settings, and waits until the attempt to reload them is over.
    pub fn reload(&self, settings: &str) {
        let attempts = || ["reloaded the settings", "cannot reload"].map(|text| self.log().matches(text).count());
        let before = attempts();
        fs::write(self.path("new.toml"), settings).unwrap();
        fs::rename(self.path("new.toml"), self.path("weirgate.toml")).unwrap();
        self.signal(Signal::HUP);
        eventually("the reload is over", || attempts() != before);
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn wait(&mut self) -> ExitStatus {
        eventually("the process has ended", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap()
    }

    pub fn stop(&mut self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.wait()
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
        if std::thread::panicking() {
            eprintln!("weirgate's log:\n{}", self.log());
        } else {
            assert!(!self.log().contains("panicked"), "{}", self.log());
        }
    }
}
