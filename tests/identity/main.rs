//! Accounts, tokens, body fields and metered cost, through the real binary; and the library.

#![allow(clippy::unwrap_used)]

#[path = "../common/mod.rs"]
mod common;

mod accounts;
mod application;
mod examples;
mod issuers;
mod layer;
mod library;
mod lookups;
mod metering;
mod tokens;
mod usage;

use std::fs;
use std::sync::Arc;

use common::{Gate, Origin};

/// weirgate in front of an echoing upstream, with `files` beside its settings.
fn start_with(settings: &str, files: &[(&str, &str)]) -> (Gate, Origin) {
    let (folder, origin) = (Arc::new(tempfile::tempdir().unwrap()), Origin::echo());
    files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
    (Gate::start_in(folder, settings, &origin.address), origin)
}

fn replace_file(gate: &Gate, name: &str, text: &str) {
    fs::write(gate.path("next"), text).unwrap();
    fs::rename(gate.path("next"), gate.path(name)).unwrap();
}

fn bearer(credential: &str) -> String {
    format!("Authorization: Bearer {credential}")
}

/// What `weirgate check` says of settings that it must refuse.
fn complaint(settings: &str, files: &[(&str, &str)]) -> String {
    let folder = tempfile::tempdir().unwrap();
    let settings = format!("upstream = '127.0.0.1:1'\n{settings}");
    for (name, text) in files.iter().chain(&[("weirgate.toml", settings.as_str())]) {
        fs::write(folder.path().join(name), text).unwrap();
    }
    let output = common::weirgate().current_dir(&folder).args(["check", "--config", "weirgate.toml"]).output().unwrap();
    assert_eq!(output.status.code(), Some(2), "{settings}");
    String::from_utf8(output.stderr).unwrap()
}
