//! `weirgate admin`.

use std::fs;
use std::process::Command;

use tempfile::TempDir;
use weirgate::admin::Settings;
use weirgate::net::{Alpn, ServerTls, TlsSlot};

use crate::harness::Port;

/// The exit status, and all that it printed.
fn admin(port: &Port, flags: &[&str], command: &str) -> (i32, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_weirgate"))
        .args(["admin", "--admin", &format!("unix:{}", port.path().display())])
        .args(flags.iter().copied().chain(command.split(' ')))
        .output()
        .unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn it_prints_replies_as_redis_cli_does() {
    let port = Port::start();
    assert_eq!(admin(&port, &[], "ZADD a -1 --raw 2 \x1b\""), (0, "2\n".into()));
    assert_eq!(admin(&port, &[], "ZRANGE a -inf 0 BYSCORE WITHSCORES"), (0, "--raw\n-1\n".into()));
    let nested = "1) \"a\"\n2) 1) 1) \"\\x1b\\\"\"\n      2) \"2\"\n";
    assert_eq!(admin(&port, &["--no-raw"], "ZMPOP 1 a MAX"), (0, nested.into()));
    assert_eq!(admin(&port, &[], "ZADD a x y"), (1, "error: ERR value is not a valid float\n".into()));
}

#[test]
fn it_takes_the_password_and_the_certificate_from_the_settings() {
    let folder = TempDir::new().unwrap();
    let file = |name: &str, text: &str| {
        fs::write(folder.path().join(name), text).unwrap();
        folder.path().join(name)
    };
    let [ours, other] = [(); 2].map(|()| rcgen::generate_simple_self_signed(["weirgate.example".into()]).unwrap());
    let cert = file("cert.pem", &ours.cert.pem());
    let key = file("key.pem", &ours.signing_key.serialize_pem());
    let tls = TlsSlot::new(Some(&ServerTls::load(&cert, &key, Alpn::None).unwrap()));
    let port = Port::with_tls(Settings { password: Some("sesame".into()), ..Settings::default() }, tls);
    let text = "[admin]\npassword_file = 'password'\ntls = { cert_file = 'cert.pem', key_file = 'key.pem' }";
    let settings = file("weirgate.toml", text);
    let ping = || admin(&port, &["--config", settings.to_str().unwrap()], "PING");
    file("password", "sesame\n");
    assert_eq!(ping(), (0, "PONG\n".into()));
    assert!(matches!(admin(&port, &[], "PING"), (1, text) if text.contains("`admin.tls`")));
    file("password", "wrong");
    assert!(matches!(ping(), (1, text) if text.contains("WRONGPASS")));
    file("cert.pem", &other.cert.pem());
    assert!(matches!(ping(), (1, text) if text.contains("not the one in the settings")));
}
