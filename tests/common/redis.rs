//! A real server: `redis-server`, or the program that `REDIS_SERVER` names.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};

use redis::{FromRedisValue, RedisResult};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::{PATIENCE, eventually};

/// Below the ports that the system hands out, so that nothing else takes it while its server is down.
pub fn free_port() -> u16 {
    let mut ports = std::iter::repeat_with(|| fastrand::u16(10_000..32_000));
    ports.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}

pub struct Redis {
    pub port: u16,
    pub folder: TempDir,
    arguments: Vec<String>,
    child: Option<Child>,
}

impl Redis {
    pub fn start() -> Self {
        Self::with("", &[])
    }

    /// `settings` are lines of its file, in which `{port}` is a further free port.
    pub fn with(settings: &str, arguments: &[&str]) -> Self {
        // Another test may take a port between our finding it free and the server binding it.
        for _ in 0..10 {
            let (folder, port) = (TempDir::new().unwrap(), free_port());
            let settings = settings.replace("{port}", &free_port().to_string());
            let base = format!("bind 127.0.0.1\nport {port}\nunixsocket \"{}/socket\"\n", folder.path().display());
            std::fs::write(folder.path().join("redis.conf"), base + &settings).unwrap();
            let arguments = if arguments.is_empty() { &["--save", ""] } else { arguments };
            let mut server =
                Self { port, folder, arguments: arguments.iter().map(|it| (*it).into()).collect(), child: None };
            if server.try_revive() {
                return server;
            }
        }
        panic!("the server does not start with: {settings}");
    }

    /// Starts it again, with whatever it has saved.
    pub fn revive(&mut self) {
        eventually("the server has started", || self.try_revive());
    }

    fn try_revive(&mut self) -> bool {
        self.kill();
        let mut command = Command::new(std::env::var("REDIS_SERVER").as_deref().unwrap_or("redis-server"));
        command.current_dir(self.folder.path()).arg("./redis.conf").args(&self.arguments);
        self.child =
            Some(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().expect("redis-server is on PATH"));
        let mut has_ended = false;
        eventually("the server answers or has ended", || {
            has_ended = self.child.as_mut().unwrap().try_wait().unwrap().is_some();
            has_ended || self.try_ask::<()>("PING").err().is_none_or(|error| error.code() == Some("NOAUTH"))
        });
        !has_ended
    }

    pub fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = (child.kill(), child.wait());
        }
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(self.child.as_ref().unwrap()), signal).unwrap();
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.address())
    }

    /// A `[store]` section with the prefix `t:`, and a timeout that a busy machine cannot reach.
    pub fn section(&self) -> String {
        format!("\n[store]\nurl = \"{}\"\nprefix = \"t:\"\ntimeout = \"20s\"\n", self.url())
    }

    pub fn connect(&self) -> RedisResult<redis::Connection> {
        let client = redis::Client::open(format!("unix://{}/socket", self.folder.path().display()))?;
        let connection = client.get_connection()?;
        connection.set_read_timeout(Some(PATIENCE)).map(|()| connection)
    }

    /// One command, as words separated by spaces.
    pub fn try_ask<T: FromRedisValue>(&self, command: &str) -> RedisResult<T> {
        redis::Cmd::new().arg(command.split(' ').collect::<Vec<_>>()).query(&mut self.connect()?)
    }

    #[track_caller]
    pub fn ask<T: FromRedisValue>(&self, command: &str) -> T {
        self.try_ask(command).unwrap()
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        self.kill();
    }
}
