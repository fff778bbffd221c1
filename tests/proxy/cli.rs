//! The commands that do not serve, and the demo.

use std::fs;

use crate::common::{Gate, weirgate};

/// The exit status, and all that it printed.
fn run(settings: &str, arguments: &[&str]) -> (i32, String) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("w.toml"), settings).unwrap();
    let output = weirgate().current_dir(&folder).env("WEIRGATE_CONFIG", "w.toml").args(arguments).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn the_demo_admits_and_then_refuses() {
    let mut command = weirgate();
    command.args(["demo", "--listen", "127.0.0.1:0"]);
    let gate = Gate::spawn(command, tempfile::tempdir().unwrap().into());
    assert_eq!(gate.ask("GET /hello", &[]).json()["target"], "/hello");
    assert_eq!((gate.passes(6, "GET /hello", &[]), gate.admin::<u32>("ZCARD rate:default:127.0.0.1")), (4, 5));
}

#[test]
fn bad_settings_exit_2_with_the_file_and_the_key() {
    for command in [&[][..], &["check"]] {
        let (status, output) = run("upstream = 'a:1'\n[policy.api]\nlimt = '1/s'", command);
        assert_eq!(status, 2);
        assert!(
            output.starts_with("error: w.toml: policy.api.limt: unknown setting; did you mean `limit`?"),
            "{output}"
        );
    }
}

#[test]
fn a_flag_before_its_subcommand_is_told_where_it_goes() {
    let (status, output) = run(SETTINGS, &["-c", "w.toml", "check"]);
    assert!(status == 2 && output.contains("`weirgate check --config ...`"), "{output}");
}

const SETTINGS: &str = "upstream = 'a:1'
    trusted_proxies = '10.0.0.0/8'
    exempt.path = '/healthz'
    admin.password = 'hunter2'
    policy.login = { match = { path = '/login', method = 'post' }, limit = '5 per 15 minutes', ban = '60m' }
    [policy.api]
    key = 'header:X-Api-Key'
    unless.header.X-Internal = 'hunter2'
    limit = '10/s'
    tier = [{ name = 'acme', clients = ['hunter2'], limit = '200/s' }]";

#[test]
fn check_prints_settings_that_are_valid_again_without_secrets() {
    let (status, output) = run(SETTINGS, &["check"]);
    assert!(status == 0 && !output.contains("hunter2") && output.contains(r#"limit = ["5/15min"]"#), "{output}");
    assert!(output.contains("warning: policy.api: a client can escape it"), "{output}");
    assert_eq!(run(output.split("warning:").next().unwrap(), &["check"]), (0, output));
}

#[test]
fn explain_names_each_policys_log_and_limit_or_why_it_does_not_apply() {
    let (_, output) = run(
        SETTINGS,
        &[
            "explain",
            "-X",
            "POST",
            "--ip",
            "10.0.0.1",
            "-H",
            "X-Forwarded-For: 192.0.2.9",
            "-H",
            "X-Api-Key: hunter2",
            "/LOGIN/",
        ],
    );
    for expected in ["rate:api:f52fbd32b2b3b86f", "200/s (acme)", "rate:login:192.0.2.9", "5/15min"] {
        assert!(output.contains(expected), "{output}");
    }
    assert!(run(SETTINGS, &["explain", "/"]).1.contains("policy login: does not apply"));
    assert!(run(SETTINGS, &["explain", "/healthz"]).1.contains("exempt"));
}

#[test]
fn admin_works_while_the_file_is_broken_and_never_takes_a_flag_or_a_credential_for_a_name() {
    let folder = std::sync::Arc::new(tempfile::tempdir().unwrap());
    fs::write(folder.path().join("keys.csv"), "key,account\nhunter2,acme\n").unwrap();
    let settings = "accounts.file = 'keys.csv'\npolicy.a = { key = 'account', limit = '1/h' }\npolicy.b = { key = 'bearer', limit = '1/h' }";
    let gate = Gate::start_in(folder, settings, "unix:/nonexistent");
    let admin = |command: &str| {
        run(
            "policy.a.limt = 1",
            &[&["admin", "--admin", &gate.admin][..], &command.split(' ').collect::<Vec<_>>()].concat(),
        )
    };
    assert_eq!(admin("RL.CLIENT a hunter2"), (0, "acme\n".into()));
    for command in ["RL.BAN a hunter2 1h", "RL.STATUS b hunter2", "RL.RESET b hunter2"] {
        assert!(admin(command).1.contains("RL.CLIENT turns"), "{command}");
    }
    assert_eq!(admin("DEL x --admin 1"), (2, "error: --admin must come before the command\n".into()));
}
