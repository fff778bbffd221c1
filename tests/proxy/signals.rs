//! The signals that logrotate and operators send.

use std::fs;

use rustix::process::Signal;

use crate::OPEN;
use crate::common::{Gate, eventually, start};

fn wait_for_line(gate: &Gate, file: &str, path: &str) {
    assert_eq!(gate.status(&format!("GET {path}"), &[]), 200);
    eventually("the line is written", || fs::read_to_string(gate.path(file)).unwrap().contains(path));
}

#[test]
fn sigusr1_and_sighup_reopen_the_access_log_and_a_failure_keeps_the_old_file() {
    for signal in [Signal::USR1, Signal::HUP] {
        let (gate, _origin) = start(&format!("log.access = 'access.log'{OPEN}"));
        wait_for_line(&gate, "access.log", "/first");
        fs::rename(gate.path("access.log"), gate.path("access.log.1")).unwrap();

        fs::create_dir(gate.path("access.log")).unwrap();
        gate.signal(signal);
        gate.wait_for_log("cannot reopen");
        wait_for_line(&gate, "access.log.1", "/second");

        fs::remove_dir(gate.path("access.log")).unwrap();
        gate.signal(signal);
        gate.wait_for_log("reopened the access log");
        wait_for_line(&gate, "access.log", "/third");
        assert_eq!(fs::read_to_string(gate.path("access.log.1")).unwrap().lines().count(), 2);
    }
}

#[test]
fn no_common_signal_loses_the_state() {
    let settings = "state_file = 'state'\npolicy.api.limit = '1/h'";
    let (mut gate, origin) = start(settings);
    for signal in [Signal::USR1, Signal::HUP, Signal::WINCH, Signal::PIPE] {
        gate.signal(signal);
    }
    assert_eq!(gate.status("GET /", &[]), 200);
    gate.signal(Signal::QUIT);
    assert!(gate.wait().success());
    assert_eq!(Gate::start_in(gate.folder.clone(), settings, &origin.address).status("GET /", &[]), 429);
}
