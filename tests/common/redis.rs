//! A real server: `redis-server`, or the program that `REDIS_SERVER` names.

use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};

use redis::{FromRedisValue, RedisResult};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::{PATIENCE, eventually};

pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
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
        let (program, socket) = (std::env::var("REDIS_SERVER"), self.folder.path().join("socket"));
        let _ = std::fs::remove_file(&socket);
        let mut command = Command::new(program.as_deref().unwrap_or("redis-server"));
        command.current_dir(self.folder.path()).arg("./redis.conf").args(&self.arguments).stdout(Stdio::null());
        let child = self.child.insert(command.spawn().expect("redis-server is on PATH"));
        eventually("the server listens or has ended", || {
            child.try_wait().unwrap().is_some()
                || (socket.exists() && TcpStream::connect(("127.0.0.1", self.port)).is_ok())
        });
        child.try_wait().unwrap().is_none() && self.try_ask::<()>("PING").err().is_none_or(|error| !error.is_io_error())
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
