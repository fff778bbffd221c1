//! `[store]`, as `weirgate check` reads it.

use crate::common::{Gate, weirgate};
use crate::fleet::API;

fn check(store: &str) -> (Option<i32>, String) {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("weirgate.toml");
    std::fs::write(&file, format!("upstream = \"127.0.0.1:3000\"\n{API}[store]\n{}", store.replace("; ", "\n")))
        .unwrap();
    let output = weirgate().args(["check", "--config"]).arg(file).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(!text.contains("hunter2"), "{text}");
    (output.status.code(), text)
}

#[test]
fn the_listing_hides_every_password() {
    let (code, text) =
        check("url = 'redis+sentinel://app:hunter2@a,b/main'; prefix = '{a}:'; sentinel_password = 'hunter2'");
    assert!(code == Some(0) && text.contains("app:<hidden>@a:26379,b:26379/main"), "{text}");
}

#[test]
fn mistakes_are_named() {
    for (store, cause) in [
        ("url = 'redis://:hunter2@a'", "store.prefix"),
        ("url = 'redis://a'; prefix = ''", "store.prefix"),
        ("prefix = 'a:'", "store.url"),
        ("url = 'redis://a'; prefix = 'a{'", "hash tag"),
        ("url = 'http://:hunter2@a'; prefix = 'a:'", "redis://"),
        ("url = 'redis://hunter2@a'; prefix = 'a:'", "redis://:password@host"),
        ("url = 'redis+sentinel://:hunter2@a'; prefix = 'a:'", "name the primary"),
        ("url = 'redis://:hunter2@a'; prefix = 'a:'; password = 'hunter2'", "keep one"),
        ("url = 'redis://a'; prefix = 'a:'; password_file = 'absent'", "cannot read"),
        ("url = 'redis://a'; prefix = 'a:'; ca_file = 'weirgate.toml'", "rediss"),
        ("url = 'rediss://a'; prefix = 'a:'; ca_file = 'weirgate.toml'", "nothing in PEM"),
        ("url = 'redis://a'; prefix = 'a:'; timeout = 100", "needs a unit"),
        ("url = 'redis://a'; prefix = 'a:'; on_failure = 'open'", "\"allow\""),
    ] {
        let (code, text) = check(store);
        assert!(code == Some(2) && text.contains(cause), "{store}: {text}");
    }
}

#[test]
fn under_kubernetes_the_embedded_store_says_that_limits_are_per_replica() {
    let mut command = weirgate();
    command.env("KUBERNETES_SERVICE_HOST", "127.0.0.1");
    command.args(["--listen", "127.0.0.1:0", "--upstream", "127.0.0.1:1", "--limit", "1/s"]);
    let gate = Gate::spawn(command, tempfile::tempdir().unwrap().into());
    assert_eq!(gate.log().matches("limits are per replica").count(), 1);
}
