//! Connections to the admin port move to the new process.

use std::fs;
use std::process::Command;

use redis::Value;
use rustix::process::Pid;
use weirgate::admin::client::Client;

use crate::common::{Origin, PATIENCE, Wire, eventually};
use crate::service::Service;

fn call(wire: &mut Wire, command: &str) -> String {
    wire.write(format!("{command}\r\n")).line().unwrap()
}

#[test]
fn open_connections_keep_their_state_and_outlive_the_old_process() {
    let mut service = Service::start("policy.api.limit = '1/h'");
    let [mut named, mut queued, mut watching, mut blocked, mut partial] =
        [(); 5].map(|()| Wire::connect(&service.admin));
    assert_eq!(call(&mut named, "CLIENT SETNAME report"), "+OK");
    assert_eq!([call(&mut queued, "MULTI"), call(&mut queued, "ZADD set 1 a")], ["+OK", "+QUEUED"]);
    assert_eq!([call(&mut watching, "WATCH other"), call(&mut watching, "MULTI")], ["+OK", "+OK"]);
    blocked.write("BZPOPMIN jobs 0\r\n");
    partial.write("*4\r\n$4\r\nZADD\r\n$4\r\njobs\r\n$1\r\n1\r\n$3\r\nj");
    eventually("one is blocked", || service.admin::<String>("CLIENT LIST").contains("flags=b"));

    service.upgrade();
    service.upgrade();
    assert!(service.gate.wait().success());
    assert_eq!([call(&mut named, "CLIENT GETNAME"), named.line().unwrap()], ["$6", "report"]);
    assert_eq!([call(&mut queued, "EXEC"), queued.line().unwrap()], ["*1", ":1"]);
    assert_eq!(call(&mut watching, "EXEC"), "*-1");
    assert_eq!(call(&mut partial, "ob"), ":1");
    assert_eq!([(); 5].map(|()| blocked.line().unwrap()), ["*3", "$4", "jobs", "$3", "job"]);
}

#[test]
fn no_write_is_lost_or_repeated() {
    let service = Service::start("policy.api.limit = '1/h'");
    let mut wire = Wire::connect(&service.admin);
    let (stop, stopped) = std::sync::mpsc::channel::<()>();
    let writer = std::thread::spawn(move || {
        for count in (1..1_000_000).take_while(|_| stopped.try_recv().is_err()) {
            call(&mut wire, "ZINCRBY set 1 member");
            assert_eq!(wire.line().unwrap(), count.to_string());
        }
    });
    (0..4).for_each(|_| _ = service.upgrade());
    _ = stop.send(());
    writer.join().unwrap();
}

#[test]
fn a_connection_without_the_password_stays_without_it() {
    let mut service = Service::start("admin.password = 'sesame'\npolicy.api.limit = '1/h'");
    let [mut known, mut stranger] = [(); 2].map(|()| Wire::connect(&service.admin));
    assert_eq!(call(&mut known, "AUTH sesame"), "+OK");
    assert!(call(&mut stranger, "DBSIZE").starts_with("-NOAUTH"));
    service.gate.admin.insert_str(0, ":sesame@");
    service.upgrade();
    assert_eq!(call(&mut known, "DBSIZE"), ":0");
    assert!(call(&mut stranger, "DBSIZE").starts_with("-NOAUTH"));
}

#[test]
fn a_tls_connection_is_relayed_to_the_new_process() {
    let settings = "admin.tls = { cert_file = 'cert.pem', key_file = 'key.pem' }\npolicy.api.limit = '1/h'";
    let service = Service::with(settings, Origin::echo(), |program| {
        let made = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
        fs::write(program.with_file_name("cert.pem"), made.cert.pem()).unwrap();
        fs::write(program.with_file_name("key.pem"), made.signing_key.serialize_pem()).unwrap();
        Command::new(program)
    });
    let address = service.admin.parse().unwrap();
    let connect = || Client::connect(&address, None, Some(&service.path("cert.pem")), Some(PATIENCE)).unwrap();
    let mut open = connect();
    assert_eq!(open.call(&["ZADD", "set", "1", "a"]).unwrap(), Value::Int(1));
    service.begin_upgrade_of(Pid::from_raw(service.pid() as i32).unwrap());
    service.wait_for_log("handed over");
    assert_eq!(open.call(&["ZADD", "set", "2", "b"]).unwrap(), Value::Int(1));
    assert_eq!(connect().call(&["ZCARD", "set"]).unwrap(), Value::Int(2));
}
