//! An upgrade that fails loses nothing.

use std::fs;
use std::time::Duration;

use rustix::process::{Signal, kill_process};

use crate::common::eventually;
use crate::service::{BINARY, Service, has_ended};

const SETTINGS: &str = "state_file = 'state'\npolicy.api.limit = '100/h'";
const FAILED: &str = "cannot upgrade, so this process serves on";

#[test]
fn a_binary_that_is_missing_or_fails_or_rejects_the_settings_leaves_the_old_process_serving() {
    let service = Service::start(SETTINGS);
    let old = service.serving();
    let attempt = || service.next_message(FAILED, || service.signal(Signal::USR2));
    service.install("nowhere");
    assert!(attempt().contains("No such file"));
    service.install("/usr/bin/false");
    assert!(attempt().contains("exit status: 1"));
    service.install(BINARY);
    fs::write(service.path("weirgate.toml"), "policy.api.limit = 'many'").unwrap();
    assert!(attempt().contains("exit status: 2"));
    service.wait_for_log("error: ");
    fs::write(service.path("weirgate.toml"), "state_file = '.'\npolicy.api.limit = '100/h'").unwrap();
    assert!(attempt().contains("exit status: 2"));

    assert_eq!((service.serving(), service.status("GET /", &[])), (old, 200));
    assert_eq!(service.metric("weirgate_upgrade_failures_total"), 4.0);
    fs::write(service.path("weirgate.toml"), SETTINGS).unwrap();
    service.upgrade();
    assert_eq!(service.passes(200, "GET /", &[]), 99);
}

/// `benches/endure` kills it at each system call of the handover.
#[test]
fn the_new_process_may_be_killed_early_or_late() {
    let mut service = Service::start(SETTINGS);
    let old = service.serving();
    let delays = [0, 2, 4, 8, 16, 32].map(Duration::from_millis);
    for delay in delays.map(Some).into_iter().chain([None]) {
        assert_eq!(service.status("GET /", &[]), 200);
        service.next_message(FAILED, || {
            let new = if delay.is_some() { service.begin_upgrade() } else { service.upgrade() };
            std::thread::sleep(delay.unwrap_or_default());
            kill_process(new, Signal::KILL).unwrap();
        });
        assert_eq!(service.serving(), old);
        assert_eq!(service.probe("/readyz").status(), 200);
    }
    assert_eq!(service.ask("GET /", &[]).header("connection"), None);
    assert!(service.gate.stop().success());
    let restarted = crate::common::Gate::start_in(service.folder.clone(), SETTINGS, &service.origin.address);
    assert_eq!(restarted.passes(200, "GET /", &[]), 100 - delays.len() - 2);
}

#[test]
fn a_shutdown_ends_a_new_process_that_hangs() {
    let mut service = Service::start(SETTINGS);
    fs::write(service.path("hang"), "#!/bin/sh\nexec /bin/sleep 60\n").unwrap();
    fs::set_permissions(service.path("hang"), std::os::unix::fs::PermissionsExt::from_mode(0o700)).unwrap();
    service.install("hang");
    let new = service.begin_upgrade();
    assert_eq!(service.status("GET /", &[]), 200);
    assert!(service.gate.stop().success());
    eventually("the new process has gone", || has_ended(new));
}
