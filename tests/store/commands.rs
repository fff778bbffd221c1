//! The `RL.` commands, on both stores.

use redis::Value;
use serde_json::{Value as Json, json};

use crate::common::{Gate, Origin, Redis};
use crate::fleet::{passes, refusal, replica, try_admin};

const POLICIES: &str = r#"
[policy.api]
match = { path = "/" }
key = "header:X-Key"
limit = ["100/min", "3/h"]

[[policy.api.tier]]
name = "gold"
clients = ["acme"]
limit = "5/h"

[policy.export]
match = { path = "/export" }
limit = "100/h"
cost = 10
"#;

macro_rules! on_both_stores {
    ($($name:ident),*) => {
        mod embedded {$(
            #[test]
            fn $name() {
                super::$name("");
            }
        )*}

        mod shared {$(
            #[test]
            #[ignore = "needs redis-server"]
            fn $name() {
                let redis = super::Redis::start();
                super::$name(&redis.section());
            }
        )*}
    };
}
pub(crate) use on_both_stores;

on_both_stores!(
    reports_show_who_used_and_who_was_refused,
    bans_resets_and_overrides_take_effect,
    mistakes_are_named,
    reload_and_read_only
);

fn start(store: &str) -> Gate {
    replica(&format!("{POLICIES}{store}"), &Origin::echo())
}

/// Times, which vary, become whether they are above zero.
pub fn ask(gate: &Gate, command: &str) -> Json {
    fn convert(value: Value) -> Json {
        match value {
            Value::Map(fields) => Json::from_iter(fields.into_iter().map(|(name, value)| {
                match (redis::from_redis_value::<String>(name).unwrap(), value) {
                    (name, Value::Int(time)) if name.contains("_ms") => {
                        (name.clone(), json!(time > 0 || name.ends_with("ago")))
                    }
                    (name, value) => (name, convert(value)),
                }
            })),
            Value::Array(items) => items.into_iter().map(convert).collect(),
            Value::Int(number) => json!(number),
            other => json!(redis::from_redis_value::<Option<String>>(other).unwrap()),
        }
    }
    convert(try_admin(gate, command).unwrap())
}

fn reports_show_who_used_and_who_was_refused(store: &str) {
    let gate = start(store);
    assert_eq!([passes(&gate, 6, "acme"), passes(&gate, 7, "bob"), gate.passes(1, "GET /export", &[])], [5, 3, 1]);
    let [acme, bob] = ["acme", "bob"].map(|key| gate.admin::<String>(&format!("RL.CLIENT api {key}")));
    assert_eq!(bob, "81b637d8fcd2c6da");
    assert_eq!(
        ask(&gate, "RL.POLICIES")[0],
        json!({ "policy": "api", "key": "header:x-key", "limit": "100/min, 3/h", "mode": "enforce",
                "admitted": 8, "refused": 5, "rejected": 0, "shadow_refused": 0, "unavailable": 0 })
    );
    assert_eq!(
        ask(&gate, &format!("RL.STATUS api {acme}")),
        json!({ "tier": "gold", "limits": [{ "limit": "5/h", "used": 5, "remaining": 0, "next_slot_ms": true }],
                "in_flight": 0, "ban_left_ms": null, "override": null, "override_left_ms": null })
    );
    let top = [("export", "127.0.0.1", 10, "100/h"), ("api", &acme, 5, "5/h"), ("api", &bob, 3, "3/h")].map(
        |(policy, client, used, limit)| json!({ "policy": policy, "client": client, "used": used, "limit": limit }),
    );
    for (command, rows) in [("RL.TOP", 0..3), ("RL.TOP 2", 0..2), ("RL.TOP api", 1..3), ("rl.top api 1", 1..2)] {
        assert_eq!(ask(&gate, command), json!(top[rows]), "{command}");
    }
    let refused = json!([{ "policy": "api", "client": bob, "refused": 4, "last_ms_ago": true }]);
    assert_eq!((ask(&gate, "RL.REFUSED api 1"), ask(&gate, "RL.REFUSED export")), (refused, json!([])));
    assert!(matches!(gate.admin(&format!("RL.STATUS api {bob}")), Value::Array(fields) if fields.len() == 12));
}

fn bans_resets_and_overrides_take_effect(store: &str) {
    let gate = start(store);
    let bob: String = gate.admin("RL.CLIENT api bob");
    let run = |command: &str, rest: &str| ask(&gate, format!("{command} api {bob} {rest}").trim_end());
    assert_eq!((passes(&gate, 1, "bob"), run("RL.BAN", "1h"), passes(&gate, 1, "bob")), (1, json!("OK"), 0));
    assert_eq!(run("RL.OVERRIDE", "6/d,9/s 1h"), "OK");
    let status = run("RL.STATUS", "");
    assert_eq!([&status["ban_left_ms"], &status["override"]], [&json!(true), &json!("9/s, 6/d")]);
    assert_eq!((run("RL.RESET", ""), passes(&gate, 9, "bob")), (json!(2), 6));
    assert_eq!((run("RL.OVERRIDE", "unlimited 1h"), passes(&gate, 9, "bob")), (json!("OK"), 9));
    assert_eq!((run("RL.OVERRIDE", "off"), passes(&gate, 1, "bob")), (json!("OK"), 0));
    gate.wait_for_log("detail=\"off\"");
    let logged = gate.log();
    assert_eq!(logged.lines().filter(|line| line.contains("admin write") && line.contains("127.0.0.1:")).count(), 5);
}

#[test]
#[ignore = "needs redis-server"]
fn an_override_whose_announcement_fails_is_in_force_and_logged() {
    let redis = Redis::start();
    let gate = start(&redis.section());
    let bob: String = gate.admin("RL.CLIENT api bob");
    redis.ask::<()>("SET t:edits not-a-sorted-set");
    assert_eq!(ask(&gate, &format!("RL.OVERRIDE api {bob} 6/h 1h")), "OK");
    gate.wait_for_log("the edit is in force, but replicas may learn of it late");
    gate.wait_for_log("detail=\"6/h for 1h\"");
    assert_eq!(passes(&gate, 9, "bob"), 6);
}

fn mistakes_are_named(store: &str) {
    let gate = start(store);
    for (command, cause) in [
        ("RL.STATUS apj x", "no policy is named 'apj'"),
        ("RL.BAN api a-raw-secret 1h", "RL.CLIENT"),
        ("RL.BAN export 2001:db8::1 1h", "RL.CLIENT"),
        ("RL.RESET export 10.0.0.1:override", "RL.CLIENT"),
        ("RL.BAN export 10.0.0.0/8 1h", "RL.BLOCK"),
        ("RL.BAN export 10.0.0.1 60", "needs a unit"),
        ("RL.BAN export 10.0.0.1 0", "above zero"),
        ("RL.OVERRIDE export 10.0.0.1 9/h 1h", "can cost 10"),
        ("RL.OVERRIDE export 10.0.0.1 90/h", "a limit and a duration"),
        ("RL.OVERRIDE export 10.0.0.1 lots 1h", "expected a limit"),
        ("RL.CLIENT export nowhere", "not an address"),
        ("RL.CLIENT api", "expected 1 value"),
        ("RL.TOP api -1", "above zero"),
        ("RL.TOP api 1 1", "syntax"),
    ] {
        assert!(refusal(&gate, command).contains(cause), "{command}: {}", refusal(&gate, command));
    }
    assert_eq!(ask(&gate, "RL.BAN export 2001:db8::/64 1h"), "OK");
    assert!(!gate.log().contains("a-raw-secret"));
}

fn reload_and_read_only(store: &str) {
    let gate = start(store);
    let rewrite = |settings: String| std::fs::write(gate.path("weirgate.toml"), settings).unwrap();
    assert_eq!(passes(&gate, 9, "bob"), 3);
    rewrite(format!("threads = 2\n{}{store}", POLICIES.replace("3/h", "4/h")));
    assert_eq!((ask(&gate, "RL.RELOAD"), passes(&gate, 9, "bob")), (json!("OK"), 1));
    rewrite(format!("threads = 1\n{POLICIES}{store}"));
    assert_eq!(ask(&gate, "RL.RELOAD"), "OK, but a restart is needed for the change to threads");
    rewrite("[policy".into());
    assert!(refusal(&gate, "RL.RELOAD").contains("the earlier settings still serve"));

    let gate = start(&format!("[admin]\nread_only = true\n{store}"));
    for write in ["RL.BAN export 10.0.0.1 1h", "RL.RESET api a", "RL.OVERRIDE api a off", "RL.RELOAD", "DEL rate:api:a"]
    {
        assert!(refusal(&gate, write).starts_with("READONLY"), "{write}");
    }
    assert_eq!(ask(&gate, "RL.TOP export"), json!([]));
}
