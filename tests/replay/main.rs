//! `weirgate replay`, as a user runs it.

#![allow(clippy::unwrap_used)]

#[path = "../common/mod.rs"]
mod common;

mod balancers;
mod counts;
mod formats;

use std::io::Write;
use std::process::{Output, Stdio};

use serde_json::Value;

/// 2024-03-01T00:00:00Z.
const START: u64 = 1_709_251_200;

fn run(settings: &str, files: &[&[u8]], flags: &[&str], stdin: &[u8]) -> Output {
    let folder = tempfile::tempdir().unwrap();
    let mut command = common::weirgate();
    command.current_dir(&folder).arg("replay").args(flags);
    if !settings.is_empty() {
        std::fs::write(folder.path().join("settings.toml"), settings).unwrap();
        command.args(["--config", "settings.toml"]);
    }
    for (number, content) in files.iter().enumerate() {
        std::fs::write(folder.path().join(format!("{number}.log")), content).unwrap();
        command.arg(format!("{number}.log"));
    }
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(stdin).unwrap();
    child.wait_with_output().unwrap()
}

fn report_of(settings: &str, files: &[&[u8]]) -> Value {
    let output = run(settings, files, &["--json"], b"");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn report(settings: &str, log: &str) -> Value {
    report_of(settings, &[log.as_bytes()])
}

fn outcome(report: &Value) -> (u64, u64) {
    (report["admitted"].as_u64().unwrap(), report["refused"].as_u64().unwrap())
}

fn line(second: u64, ip: &str, request: &str, status: u16) -> String {
    let time = jiff::Timestamp::from_second((START + second) as i64).unwrap().strftime("%d/%b/%Y:%H:%M:%S +0000");
    format!("{ip} - - [{time}] \"{request} HTTP/1.1\" {status} 12\n")
}

fn get(second: u64, ip: &str) -> String {
    line(second, ip, "GET /", 200)
}
