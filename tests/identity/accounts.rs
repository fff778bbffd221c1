use weirgate::config::{Config, Purpose, Sources, Watched};
use weirgate::policy::Identities;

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
    let [first, second] = [first.identities.current(), second.identities.current()];
    assert!(std::ptr::eq(first.account(b"k").unwrap().name, second.account(b"k").unwrap().name));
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

#[test]
fn a_file_that_is_replaced_five_times_a_second_is_still_read() {
    let (gate, _origin) = start_with(SETTINGS, &[("keys.csv", "key,account,plan\nk,old,\n")]);
    common::eventually("the new account is in force", || {
        replace_file(&gate, "keys.csv", "key,account,plan\nk,new,\n");
        std::thread::sleep(std::time::Duration::from_millis(200));
        gate.status("GET /", &["X-Api-Key: k"]);
        gate.keys().contains(&"rate:api:new".into())
    });
}

#[test]
fn a_request_in_flight_across_a_reload_has_no_table_of_its_own() {
    let settings = SETTINGS.replace("header:X-Api-Key", "form:key");
    let (gate, _origin) = start_with(&settings, &[("keys.csv", "key,account,plan\nk,old,\n")]);
    let head = ["Content-Type: application/x-www-form-urlencoded", "Content-Length: 5", "Expect: 100-continue"];
    let mut wire = gate.connect();
    assert_eq!(wire.ask("POST /", &head, b"").status(), 100);
    replace_file(&gate, "keys.csv", "key,account,plan\nk,new,\n");
    gate.wait_for_log("reloaded the settings");
    assert_eq!(wire.write("key=k").read().unwrap().status(), 200);
    assert_eq!(gate.keys(), ["rate:api:new"]);
}

#[test]
fn a_key_counts_once_in_whichever_sources_it_comes() {
    let settings = SETTINGS.replace("'header:X-Api-Key'", "['bearer', 'header:X-Api-Key']").replace("2/h", "4/h");
    let (gate, _origin) = start_with(&settings, &[("keys.csv", "key,account,plan\nk1,acme,\nk2,acme,\nk3,other,\n")]);
    let bearer = bearer("k1");
    assert_eq!(gate.status("GET /", &[&bearer]), 200);
    assert_eq!(gate.status("GET /", &["X-Api-Key: k1", "Authorization: Bearer stale"]), 200);
    assert_eq!(gate.status("GET /", &["X-Api-Key: k2", &bearer]), 200);
    assert_eq!(gate.passes(3, "GET /", &["X-Api-Key: k3", &bearer]), 1, "each of two accounts is charged");
    assert_eq!(gate.keys(), ["rate:api:acme", "rate:api:other"]);
    assert!(complaint(&SETTINGS.replace("'header:X-Api-Key'", "[]"), &[]).contains("at least one source"));
}
