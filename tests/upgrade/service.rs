//! A weirgate that is one process after another.

use std::cell::RefCell;
use std::ops::Deref;
use std::path::Path;
use std::process::Command;
use std::{fs, os};

use rustix::process::{Pid, Signal, kill_process, test_kill_process};

use crate::common::{Gate, Origin, eventually};

pub const BINARY: &str = env!("CARGO_BIN_EXE_weirgate");

pub struct Service {
    /// The first process. Its log has the messages of all.
    pub gate: Gate,
    pub origin: Origin,
    successors: RefCell<Vec<Pid>>,
}

impl Deref for Service {
    type Target = Gate;

    fn deref(&self) -> &Gate {
        &self.gate
    }
}

pub fn has_ended(process: Pid) -> bool {
    let is_zombie = fs::read_to_string(format!("/proc/{process}/stat")).is_ok_and(|stat| stat.contains(") Z "));
    is_zombie || test_kill_process(process).is_err()
}

impl Service {
    pub fn start(settings: &str) -> Self {
        Self::with(settings, Origin::echo(), |program| Command::new(program))
    }

    /// `command` is given the program, which is a link to the binary.
    pub fn with(settings: &str, origin: Origin, command: impl FnOnce(&Path) -> Command) -> Self {
        let folder = tempfile::tempdir().unwrap();
        os::unix::fs::symlink(BINARY, folder.path().join("weirgate")).unwrap();
        fs::write(folder.path().join("weirgate.toml"), settings).unwrap();
        let mut command = command(&folder.path().join("weirgate"));
        let variables: Vec<_> =
            command.get_envs().map(|(name, value)| (name.to_owned(), value.unwrap().to_owned())).collect();
        command.env_clear().envs(variables).current_dir(folder.path());
        command.args(["--config", "weirgate.toml", "--upstream", &origin.address]);
        if !settings.starts_with("listen") {
            command.args(["--listen", "127.0.0.1:0"]);
        }
        Self { gate: Gate::spawn(command, folder.into()), origin, successors: RefCell::default() }
    }

    pub fn install(&self, program: impl AsRef<Path>) {
        fs::remove_file(self.path("weirgate")).unwrap();
        os::unix::fs::symlink(program, self.path("weirgate")).unwrap();
    }

    pub fn serving(&self) -> Pid {
        let info: String = self.admin("INFO server");
        number_after("process_id:", &info)
    }

    /// Runs `cause`, and gives the rest of the message that then has `text`.
    pub fn next_message(&self, text: &str, cause: impl FnOnce()) -> String {
        let before = self.log().matches(text).count();
        cause();
        eventually(&format!("the log says {text:?}"), || self.log().matches(text).count() > before);
        self.log().rsplit(text).next().unwrap().lines().next().unwrap().into()
    }

    /// Returns as soon as the new process exists.
    pub fn begin_upgrade(&self) -> Pid {
        self.begin_upgrade_of(self.serving())
    }

    pub fn begin_upgrade_of(&self, old: Pid) -> Pid {
        let message = self.next_message("started a new process", || kill_process(old, Signal::USR2).unwrap());
        let process = number_after("process_id=", &message);
        self.successors.borrow_mut().push(process);
        process
    }

    /// Returns as soon as the new process serves.
    pub fn upgrade(&self) -> Pid {
        let mut process = None;
        self.next_message("handed over", || process = Some(self.begin_upgrade()));
        eventually("the new process serves", || Some(self.serving()) == process);
        process.unwrap()
    }
}

fn number_after(label: &str, text: &str) -> Pid {
    Pid::from_raw(text.split(label).nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()).unwrap()
}

impl Drop for Service {
    fn drop(&mut self) {
        self.successors
            .take()
            .into_iter()
            .filter(|id| !has_ended(*id))
            .for_each(|id| _ = kill_process(id, Signal::KILL));
    }
}
