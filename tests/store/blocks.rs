//! Blocks, bans and the rankings that find whom to block, on both stores.

use std::collections::HashMap;
use std::thread;

use serde_json::{Value as Json, json};

use crate::commands::{ask, on_both_stores};
use crate::common::{Gate, Origin, Redis, eventually};
use crate::fleet::{Fleet, passes, refusal, replica};

const SITE: &str = r#"
trusted_proxies = "127.0.0.1"
exempt = { path = "/healthz" }

[policy.site]
match = { path = "/" }
limit = "3/h"
ban = "1h"

[policy.keyed]
match = { path = "/keyed" }
key = "header:X-User"
hash_key = false
limit = ["2/min", "100/h"]

[policy.queue]
match = { path = "/queue" }
limit = "1/h"
max_wait = "2h"
"#;

on_both_stores!(
    a_block_refuses_its_network_until_it_is_lifted,
    raw_commands_see_and_change_the_blocks,
    a_list_is_loaded_as_it_was_saved_and_only_scores_end_it,
    a_block_ends_by_itself,
    a_waiting_request_is_refused_once_its_network_is_blocked,
    bans_are_listed_with_their_reason_and_lifted,
    rankings_group_by_network_and_order_by_share,
    the_ranking_follows_a_change_of_plan_without_a_request,
    mistakes_about_blocks_are_named
);

fn start(store: &str) -> (Gate, Origin) {
    let origin = Origin::echo();
    (replica(&format!("{SITE}{store}"), &origin), origin)
}

fn status(gate: &Gate, path: &str, ip: &str) -> u16 {
    gate.status(&format!("GET {path}"), &[&format!("X-Forwarded-For: {ip}")])
}

/// On a path that no policy limits.
fn is_blocked(gate: &Gate, ip: &str) -> bool {
    status(gate, "/other", ip) == 403
}

fn column(gate: &Gate, command: &str, names: &[&str]) -> Json {
    let rows = ask(gate, command);
    rows.as_array().unwrap().iter().map(|row| names.iter().map(|name| row[name].clone()).collect::<Json>()).collect()
}

/// Blocks 10.0.0.0/24, 10.0.1.0/24 and so on.
fn add_many(count: u32) -> String {
    (0..count).fold("ZADD rate:blocks".into(), |all, n| format!("{all} +inf 10.{}.{}.0/24", n >> 8, n & 255))
}

fn a_block_refuses_its_network_until_it_is_lifted(store: &str) {
    let (gate, _origin) = start(store);
    for block in ["203.0.113.9/24 1h a scraper", "2001:db8:1::/48 2h", "::ffff:192.0.2.1 3h"] {
        assert_eq!(ask(&gate, &format!("RL.BLOCK {block}")), "OK");
    }
    for ip in ["203.0.113.0", "203.0.113.255", "64:ff9b::cb00:7107", "2001:db8:1:ffff::1", "192.0.2.1"] {
        assert!(is_blocked(&gate, ip), "{ip}");
    }
    for ip in ["203.0.112.255", "203.0.114.0", "2001:db8:2::1", "192.0.2.2"] {
        assert!(!is_blocked(&gate, ip), "{ip}");
    }
    assert_eq!([status(&gate, "/", "203.0.113.7"), status(&gate, "/healthz", "203.0.113.7")], [403, 200]);
    assert_eq!(gate.admin::<u64>("ZCARD rate:site:203.0.113.7"), 0);
    assert_eq!(gate.metric(r#"weirgate_refusals_total{policy="",reason="block"}"#), 6.0);
    assert_eq!(
        ask(&gate, "RL.BANS 1"),
        json!([{ "kind": "block", "network": "203.0.113.0/24", "left_ms": true, "reason": "a scraper" }])
    );

    assert_eq!(ask(&gate, "RL.BLOCK 203.0.113.0/24 1d still there"), "OK");
    assert_eq!(column(&gate, "RL.BANS", &["reason"]), json!([[null], [null], ["still there"]]));
    assert_eq!((ask(&gate, "RL.UNBLOCK 203.0.113.7"), is_blocked(&gate, "203.0.113.7")), (json!(0), true));
    assert_eq!((ask(&gate, "RL.UNBLOCK 203.0.113.0/24"), is_blocked(&gate, "203.0.113.7")), (json!(1), false));
    assert_eq!(gate.metric("weirgate_blocks"), 2.0);
}

fn raw_commands_see_and_change_the_blocks(store: &str) {
    let (gate, _origin) = start(store);
    gate.admin::<()>("RL.BLOCK 203.0.113.0/24 1h scraper");
    assert_eq!(gate.admin::<Vec<String>>("ZRANGE rate:blocks 0 -1"), ["203.0.113.0/24 scraper"]);
    gate.admin::<()>("ZADD rate:blocks +inf 192.0.2.1 +inf nonsense 1 192.0.2.2");
    assert_eq!([is_blocked(&gate, "192.0.2.1"), is_blocked(&gate, "192.0.2.2")], [true, false]);
    assert_eq!((ask(&gate, "RL.UNBLOCK 192.0.2.1/32"), is_blocked(&gate, "192.0.2.1")), (json!(1), false));
    gate.admin::<()>("DEL rate:blocks");
    assert!(!is_blocked(&gate, "203.0.113.7"));

    gate.admin::<()>(&add_many(5000));
    gate.admin::<()>("RL.BLOCK 198.51.100.0/24 1h");
    eventually("a long list is in force", || is_blocked(&gate, "10.19.135.1"));
    assert_eq!([is_blocked(&gate, "198.51.100.1"), is_blocked(&gate, "10.19.136.1")], [true, false]);
    gate.admin::<()>("RL.BAN site 192.0.2.9 1h");
    assert_eq!(
        column(&gate, "RL.BANS 2", &["network", "client"]),
        json!([["198.51.100.0/24", null], [null, "192.0.2.9"]])
    );
}

fn a_list_is_loaded_as_it_was_saved_and_only_scores_end_it(store: &str) {
    let (gate, _origin) = start(store);
    gate.admin::<()>("ZADD rate:blocks +inf \u{feff}192.0.2.1\r +inf 192.0.2.2/32\r +inf 192.0.2.3\tscraper\r +inf \r");
    assert_eq!([1, 2, 3, 4].map(|host| is_blocked(&gate, &format!("192.0.2.{host}"))), [true, true, true, false]);
    assert_eq!(column(&gate, "RL.BANS", &["reason"]), json!([[null], ["scraper"], [null]]));
    let rows: Vec<HashMap<String, redis::Value>> = gate.admin("RL.BANS");
    assert!(rows.iter().all(|row| row["left_ms"] == redis::Value::Int(-1)), "{rows:?}");
    assert_eq!((ask(&gate, "RL.UNBLOCK 192.0.2.2"), is_blocked(&gate, "192.0.2.2")), (json!(1), false));

    for command in ["EXPIRE", "PEXPIRE", "EXPIREAT", "PEXPIREAT"] {
        assert!(refusal(&gate, &format!("{command} rate:blocks 1")).contains("cannot expire"));
    }
    assert_eq!(gate.admin::<i64>("TTL rate:blocks"), -1);
    gate.admin::<()>("ZADD rate:blocks +inf 192.0.2.5,");
    gate.wait_for_log("they block nothing example=192.0.2.5,");
}

fn a_block_ends_by_itself(store: &str) {
    let (gate, _origin) = start(store);
    gate.admin::<()>("RL.BLOCK 203.0.0.0/16 1h");
    gate.admin::<()>("RL.BLOCK 203.0.113.0/24 50ms");
    gate.admin::<()>("RL.BLOCK 192.0.2.0/24 50ms");
    eventually("the ended blocks are removed", || gate.admin::<u64>("ZCARD rate:blocks") == 1);
    assert_eq!([is_blocked(&gate, "203.0.113.7"), is_blocked(&gate, "192.0.2.1")], [true, false]);
}

fn a_waiting_request_is_refused_once_its_network_is_blocked(store: &str) {
    let (gate, _origin) = start(store);
    assert_eq!(status(&gate, "/queue", "203.0.113.7"), 200);
    thread::scope(|scope| {
        let waiter = scope.spawn(|| status(&gate, "/queue", "203.0.113.7"));
        eventually("it waits", || gate.metric("weirgate_waiting") == 1.0);
        gate.admin::<()>("RL.BLOCK 203.0.113.0/24 1h");
        assert_eq!(waiter.join().unwrap(), 403);
    });
    eventually("its reservation is given back", || gate.admin::<u64>("ZCARD rate:queue:203.0.113.7") == 1);
    assert_eq!(gate.metric(r#"weirgate_refusals_total{policy="",reason="block"}"#), 1.0);
}

fn bans_are_listed_with_their_reason_and_lifted(store: &str) {
    let (gate, _origin) = start(store);
    assert_eq!([(); 4].map(|()| status(&gate, "/", "192.0.2.1")), [200, 200, 200, 429]);
    assert_eq!(status(&gate, "/", "192.0.2.2"), 200);
    gate.admin::<()>("RL.BAN site 192.0.2.2 2h ticket 7");
    gate.admin::<()>("RL.BAN keyed bob 3h");
    assert_eq!(
        column(&gate, "RL.BANS", &["kind", "policy", "client", "left_ms", "reason"]),
        json!([
            ["ban", "keyed", "bob", true, "by an operator"],
            ["ban", "site", "192.0.2.2", true, "ticket 7"],
            ["ban", "site", "192.0.2.1", true, "over the limit"]
        ])
    );
    assert_eq!(status(&gate, "/", "192.0.2.2"), 429);
    assert_eq!([(); 2].map(|()| gate.admin::<u8>("RL.UNBAN site 192.0.2.2")), [1, 0]);
    assert_eq!([(); 3].map(|()| status(&gate, "/", "192.0.2.2")), [200, 200, 429], "the log is kept");
}

fn rankings_group_by_network_and_order_by_share(store: &str) {
    let (gate, _origin) = start(store);
    let spread = (1..=6).map(|host| (format!("203.0.113.{host}"), 1));
    let others = [("203.0.7.7", 5), ("2001:db8:1:1::1", 1), ("2001:db8:1:2::1", 1)].map(|(ip, n)| (ip.to_owned(), n));
    for (ip, count) in spread.chain(others) {
        (0..count).for_each(|_| _ = status(&gate, "/", &ip));
    }
    let fields = ["network", "clients", "used", "percent", "block_left_ms"];
    gate.admin::<()>("RL.BLOCK 203.0.112.0/23 1h");
    assert_eq!(
        column(&gate, "RL.TOP BY NETWORK", &fields),
        json!([
            ["203.0.113.0/24", 6, 6, 54, true],
            ["203.0.7.0/24", 1, 3, 27, null],
            ["2001:db8:1::/48", 2, 2, 18, null]
        ])
    );
    assert_eq!(column(&gate, "rl.top site 1 by network 16,32", &fields), json!([["203.0.0.0/16", 7, 9, 81, null]]));
    assert_eq!(column(&gate, "RL.REFUSED BY NETWORK 8", &["network", "refused"]), json!([["203.0.0.0/8", 2]]));

    // A client that names itself as another's address must not get that network blocked.
    assert_eq!(gate.passes(2, "GET /keyed", &["X-User: 198.51.100.1"]), 2);
    assert_eq!(status(&gate, "/keyed", "192.0.2.1"), 200);
    assert_eq!(column(&gate, "RL.TOP keyed BY NETWORK", &["network", "percent"]), json!([["192.0.2.0/24", 33]]));

    gate.admin::<()>("RL.OVERRIDE site 203.0.7.7 300/h 1h");
    assert_eq!(
        column(&gate, "RL.TOP 3 BY SHARE", &["client", "used", "limit", "percent"]),
        json!([["198.51.100.1", 2, "2/min", 100], ["@192.0.2.1", 1, "2/min", 50], ["2001:db8:1:1::/64", 1, "3/h", 33]])
    );
}

fn the_ranking_follows_a_change_of_plan_without_a_request(store: &str) {
    let origin = Origin::echo();
    let folder = tempfile::tempdir().unwrap();
    let accounts = folder.path().join("keys.csv");
    let give_acme = |plan: &str| std::fs::write(&accounts, format!("key,account,plan\nk1,acme,{plan}\nk2,bob,free\n"));
    give_acme("free").unwrap();
    let settings = format!(
        "accounts = {{ from = 'header:X-Key', file = 'keys.csv' }}\n\
         policy.api = {{ key = 'account', limit = '4/h', tier = [{{ name = 'pro', plan = 'pro', limit = '100/h' }}] }}{store}"
    );
    let gate = Gate::start_in(folder.into(), &settings, &origin.address);
    assert_eq!([passes(&gate, 3, "k1"), passes(&gate, 2, "k2")], [3, 2]);
    let ranking = |command| column(&gate, command, &["client", "limit"]);
    assert_eq!(ranking("RL.TOP 1 BY SHARE"), json!([["acme", "4/h"]]));
    give_acme("pro").unwrap();
    gate.admin::<()>("RL.RELOAD");
    assert_eq!(ranking("RL.TOP 1 BY SHARE"), json!([["bob", "4/h"]]));
    assert_eq!(ranking("RL.TOP 1"), json!([["acme", "100/h"]]));
}

fn mistakes_about_blocks_are_named(store: &str) {
    let (gate, _origin) = start(store);
    for (command, cause) in [
        ("RL.BLOCK example.com 1h", "not an address or a network"),
        ("RL.BLOCK 10.0.0.0/33 1h", "not an address or a network"),
        ("RL.BLOCK 10.0.0.0/8 0", "above zero"),
        ("RL.BLOCK 10.0.0.0/8 scraper", "duration"),
        ("RL.BLOCK 10.0.0.0/8 1h \u{1b}[2J", "one line of text"),
        ("RL.BANS 0", "above zero"),
        ("RL.TOP BY NETWORK 33", "prefix lengths"),
        ("RL.REFUSED BY SHARE", "syntax"),
    ] {
        assert!(refusal(&gate, command).contains(cause), "{command}: {}", refusal(&gate, command));
    }
    assert_eq!(ask(&gate, "RL.BANS"), json!([]));
}

#[test]
#[ignore = "needs redis-server"]
fn blocks_reach_every_replica_and_outlast_the_store() {
    let mut redis = Redis::start();
    let fleet = Fleet::on(&redis, SITE);
    let everywhere = |ip: &str, blocked: bool| {
        let agrees = |gate: &Gate| is_blocked(gate, ip) == blocked;
        eventually(&format!("{ip} is blocked: {blocked}"), || fleet.gates.iter().all(agrees));
    };
    let [a, b, _] = &fleet.gates;
    a.admin::<()>("RL.BLOCK 203.0.113.0/24 1h scraper");
    a.admin::<()>("RL.BLOCK 192.0.2.0/24 1h");
    assert_eq!(b.admin::<u8>("RL.UNBLOCK 192.0.2.0/24"), 1);
    everywhere("203.0.113.7", true);
    everywhere("192.0.2.1", false);
    assert!(is_blocked(&replica(&format!("{SITE}{}", redis.section()), &fleet.origin), "203.0.113.7"), "a new replica");

    redis.ask::<()>(&add_many(3000).replace("rate:", "t:rate:"));
    everywhere("10.11.183.1", true);
    redis.ask::<()>("ZREM t:rate:blocks 10.11.183.0/24");
    everywhere("10.11.183.1", false);

    redis.kill();
    fleet.wait_until_shared(false);
    everywhere("203.0.113.7", true);
    assert!(refusal(a, "RL.BLOCK 192.0.2.0/24 1h").contains("unavailable"));
    redis.revive();
    eventually("the store has them again", || redis.ask::<u64>("ZCARD t:rate:blocks") == 3000);
    fleet.wait_until_shared(true);
    assert_eq!(column(b, "RL.BANS 1", &["reason"]), json!([["scraper"]]));
    assert_eq!(b.admin::<u8>("RL.UNBLOCK 203.0.113.0/24"), 1);
    everywhere("203.0.113.7", false);
}
