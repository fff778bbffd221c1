use weirgate::config::{Config, Purpose, Sources, Watched};

use super::*;

const SETTINGS: &str = "[accounts]\nfrom = 'header:X-Api-Key'\nfile = 'keys.csv'
    [policy.api]\nkey = 'account'\nlimit = '2/h'\ntier = [{ plan = 'pro', limit = '5/h' }]";

#[test]
fn the_file_reloads_live_and_a_broken_one_changes_nothing() {
    let (gate, _origin) = start_with(SETTINGS, &[("keys.csv", "key,account,plan\nsecret-1,Acme Inc,free\n")]);
    assert_eq!(gate.passes(4, "GET /", &["X-Api-Key: secret-1"]), 2);

    replace_file(&gate, "keys.csv", "\u{feff}Account;Plan;Key\r\nAcme Inc;PRO;secret-2\r\n");
    gate.wait_for_log("reloaded the settings");
    assert_eq!(gate.passes(2, "GET /", &["X-Api-Key: secret-2"]), 2);

    replace_file(&gate, "keys.csv", "key,account,plan\nsecret-2,a,\nsecret-2,b,\n");
    gate.wait_for_log("rows 2 and 3 list one key for two accounts");
    assert_eq!(gate.passes(4, "GET /", &["X-Api-Key: secret-2"]), 1);
    assert_eq!(gate.passes(4, "GET /", &["X-Api-Key: secret-1"]), 2);
    assert_eq!(gate.keys(), ["rate:api:@127.0.0.1", "rate:api:Acme%20Inc"]);
    assert!(!gate.log().contains("secret-"));
}

#[test]
fn an_unchanged_file_is_not_read_again() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("weirgate.toml");
    fs::write(&file, SETTINGS).unwrap();
    fs::write(folder.path().join("keys.csv"), "key,account,plan\nk,acme,\n").unwrap();
    let sources = Sources { file: Some(file), ..Sources::default() };
    let [first, second] = [(); 2].map(|()| Config::load(&sources, Purpose::Inspect, &mut Watched::default()).unwrap());
    assert!(std::ptr::eq(first.identities.account(b"k").unwrap().name, second.identities.account(b"k").unwrap().name));
}

#[test]
fn settings_that_cannot_work_name_their_cause() {
    let keys = [("keys.csv", "key,account\nk,a\n")];
    assert!(complaint(SETTINGS, &[]).contains("accounts.file: cannot read"));
    assert!(complaint(SETTINGS, &keys).contains("no `plan` column"));
    for from in ["account", "ip", "jwt:sub"] {
        assert!(complaint(&SETTINGS.replace("header:X-Api-Key", from), &keys).contains("accounts.from"), "{from}");
    }
}
