//! Unix sockets, and what systemd passes and is told.

use std::fs;
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::process::Command;

use rustix::process::{Signal, kill_process};

use crate::common::{Origin, PATIENCE, Wire, eventually, weirgate};
use crate::service::Service;

#[test]
fn a_unix_socket_has_its_mode_and_stays_until_the_last_process_stops() {
    let mut service = Service::start("listen = 'unix:proxy.sock'\nsocket_mode = '666'\npolicy.api.limit = '1/h'");
    let path = service.path("proxy.sock");
    let status = || Wire::connect(&format!("unix:{}", path.display())).ask("GET /", &[], b"").status();
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o666);
    assert_eq!(status(), 200);
    let new = service.upgrade();
    assert!(service.gate.wait().success());
    assert_eq!(status(), 429);
    kill_process(new, Signal::TERM).unwrap();
    eventually("the file has gone", || !path.exists());
}

#[test]
fn a_mode_that_was_read_as_decimal_is_refused() {
    let mut command = weirgate();
    let output =
        command.args(["check", "--upstream", "1", "--limit", "1/s"]).env("WEIRGATE_SOCKET_MODE", "432").output();
    assert!(String::from_utf8_lossy(&output.unwrap().stderr).contains("a mode in quotes"));
}

#[test]
fn systemd_passes_the_listener_and_learns_of_each_main_process() {
    let folder = tempfile::tempdir().unwrap();
    let manager = UnixDatagram::bind(folder.path().join("notify")).unwrap();
    manager.set_read_timeout(Some(PATIENCE)).unwrap();
    let told = || {
        let mut message = [0; 1024];
        let length = manager.recv(&mut message).unwrap();
        String::from_utf8_lossy(&message[..length]).into_owned()
    };
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let mut service = Service::with("policy.api.limit = '1/h'", Origin::echo(), |program| {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", r#"LISTEN_PID=$$ LISTEN_FDS=1 exec "$0" "$@" 3<&0 </dev/null"#]).arg(program);
        shell.env("NOTIFY_SOCKET", folder.path().join("notify")).stdin(OwnedFd::from(listener));
        shell
    });
    assert_eq!((&service.address, told().as_str()), (&address, "READY=1"));
    assert_eq!(service.status("GET /", &[]), 200);

    let new = service.upgrade();
    assert!(told().starts_with("RELOADING=1\nMONOTONIC_USEC="));
    assert_eq!(told(), format!("MAINPID={new}\nREADY=1\nSTATUS="));
    assert!(service.gate.wait().success());
    assert_eq!(service.status("GET /", &[]), 429);

    service.install("nowhere");
    kill_process(new, Signal::USR2).unwrap();
    assert!(told().starts_with("RELOADING=1"));
    assert!(told().starts_with("READY=1\nSTATUS=The last upgrade failed: cannot run"));
    kill_process(new, Signal::TERM).unwrap();
    assert_eq!(told(), "STOPPING=1");
}

#[test]
fn the_guide_shows_the_unit_as_it_is() {
    let unit = include_str!("../../examples/deploy/weirgate.service");
    assert!(include_str!("../../docs/guides/upgrade.md").contains(&format!("```ini\n{unit}```")));
}
