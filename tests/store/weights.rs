//! Costs, calendar limits and clocks, through the real binary.

use crate::common::{Origin, Redis, eventually};
use crate::fleet::{Fleet, passes, replica, section};

const KEYED: &str = "[policy.api]\nkey = \"header:X-Key\"\nhash_key = false\n";

fn used(gate: &crate::common::Gate, client: &str) -> Option<i64> {
    type Fields = std::collections::HashMap<String, redis::Value>;
    let mut status: Fields = crate::fleet::try_admin(gate, &format!("RL.STATUS api {client}")).ok()?;
    let mut limits: Vec<Fields> = redis::from_redis_value(status.remove("limits")?).ok()?;
    redis::from_redis_value(limits.pop()?.remove("used")?).ok()
}

#[test]
#[ignore = "needs redis-server"]
fn the_keys_of_the_first_release_open_whole() {
    let redis = Redis::start();
    for line in include_str!("../fixtures/store-v1.redis").lines() {
        let words = line.split('"').enumerate().flat_map(|(at, part)| match at % 2 {
            0 => part.split_whitespace().collect(),
            _ => vec![part],
        });
        redis::Cmd::new().arg(words.collect::<Vec<_>>()).exec(&mut redis.connect().unwrap()).unwrap();
    }
    let gate = replica(&(include_str!("../fixtures/store-v1.toml").to_owned() + &redis.section()), &Origin::echo());
    assert_eq!(["plain", "costly", "banned", "raised"].map(|client| used(&gate, client)), [2, 6, 9, 1].map(Some));
    assert_eq!(gate.passes(2, "GET /three", &["X-Key: costly"]), 1);
    assert_eq!(["plain", "banned", "raised"].map(|client| passes(&gate, 30, client)), [8, 0, 20]);
}

#[test]
#[ignore = "needs redis-server"]
fn a_hundred_costly_requests_at_once_open_no_breaker() {
    let redis = Redis::start();
    let fleet = Fleet::start(&format!("{KEYED}limit = \"100M/h\"\ncost = \"1M\"\n{}", section(&redis.url())));
    assert_eq!((fleet.race("a"), redis.ask("ZCARD t:rate:api:a")), (100, 100));
    assert!(fleet.gates.iter().all(|gate| gate.metric("weirgate_store_outages_total") == 0.0));
}

/// The sliding window keeps entries apart, and the month merges them.
#[test]
#[ignore = "needs redis-server"]
fn weights_count_once_after_a_store_loses_some_or_all_of_them() {
    for limit in ["1M/h", "1M/month"] {
        let mut redis = Redis::start();
        // At noon there, whenever this runs, no month ends during the test.
        let zone =
            format!("Etc/GMT{:+}", jiff::Timestamp::now().to_zoned_datetime(jiff::tz::TimeZone::UTC).hour() - 12);
        let fleet = Fleet::start(&format!(
            "time_zone = \"{zone}\"\n{KEYED}limit = \"{limit}\"\ncost = 1000\n{}",
            section(&redis.url())
        ));
        let spend = |count| fleet.gates.iter().for_each(|gate| assert_eq!(passes(gate, count, "a"), count));
        let expect = |requests: i64| {
            fleet.wait_until_shared(true);
            eventually(&format!("{limit} has {requests}"), || used(&fleet.gates[0], "a") == Some(requests * 1000));
        };
        spend(3);
        redis.ask::<()>("SAVE");
        spend(2);
        redis.kill();
        spend(4);
        redis.revive();
        expect(27);
        redis.kill();
        std::fs::remove_file(redis.folder.path().join("dump.rdb")).unwrap();
        redis.revive();
        expect(27);
        spend(1);
        expect(30);
        assert!(limit == "1M/h" || redis.ask::<usize>("ZCARD t:rate:api:a") == 1);
    }
}

#[test]
#[ignore = "needs redis-server"]
fn one_address_cannot_fill_the_store() {
    let redis = Redis::start();
    let settings =
        format!("max_memory = '256KiB'\ntrusted_proxies = '127.0.0.1'\n{KEYED}limit = '2/day'\n{}", redis.section());
    let gate = replica(&settings, &Origin::echo());
    let mut wire = gate.connect();
    let mut ask = |key: u32, from: &str| {
        wire.ask("GET /", &[&format!("X-Key: {key}"), &format!("X-Forwarded-For: {from}")], b"").status()
    };
    let started = (0..3000).filter(|key| ask(*key, "192.0.2.1") == 200).count();
    assert!((1000..1500).contains(&started), "{started}");
    assert_eq!(redis.ask::<Vec<String>>("KEYS t:rate:*").len(), started);
    assert_eq!([ask(0, "192.0.2.1"), ask(3000, "192.0.2.1"), ask(3000, "192.0.2.2")], [200, 503, 200]);
    assert_eq!(gate.metric("weirgate_memory_share_refusals_total"), (3001 - started) as f64);
}

#[test]
fn what_an_outage_admits_stays_within_max_memory() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let store =
        format!("[store]\nurl = \"redis://{}\"\nprefix = \"t:\"\non_failure = \"allow\"", silent.local_addr().unwrap());
    let gate =
        replica(&format!("max_memory = \"256KiB\"\n{KEYED}limit = \"1M/h\"\ncost = 1000\n{store}"), &Origin::echo());
    let mut wire = gate.connect();
    for request in 0..12_000 {
        let client = if request % 4 == 0 { request } else { 0 };
        assert_eq!(wire.ask("GET /", &[&format!("X-Key: {client}")], b"").status(), 200);
    }
    assert!(
        gate.metric("weirgate_memory_bytes") <= 262_144.0 * 1.02 && gate.metric("weirgate_merged_entries_total") > 0.0
    );
    gate.wait_for_log("merging entries");
}

#[test]
#[ignore = "needs redis-server"]
fn an_edit_makes_a_log_last_as_long_as_what_it_adds() {
    let (redis, origin) = (Redis::start(), Origin::echo());
    for store in [String::new(), redis.section()] {
        let gate = replica(&format!("{KEYED}limit = \"3/h\"\n{store}"), &origin);
        assert_eq!(passes(&gate, 1, "a"), 1);
        let later = gate.admin::<i64>("PEXPIRETIME rate:api:a") - 1_800_000;
        gate.admin::<()>(&format!("ZADD rate:api:a {later} x {later} y"));
        assert_eq!((gate.admin("PEXPIRETIME rate:api:a"), passes(&gate, 1, "a")), (later + 3_600_000, 0));
        gate.admin::<()>("PEXPIRE rate:api:a 600000");
        assert!(gate.admin::<i64>("PTTL rate:api:a") <= 600_000);
    }
}

#[test]
fn quota_headers_and_check_speak_of_the_calendar() {
    let settings = format!(
        "time_zone = \"Asia/Tokyo\"\nquota_headers = [\"ietf\", \"x-ratelimit\"]\n{KEYED}limit = [\"50G/s\", \"2.5M/month\"]"
    );
    let gate = replica(&settings, &Origin::echo());
    let response = gate.ask("GET /", &["X-Key: a"]);
    let reset = jiff::Timestamp::from_second(response.header("x-ratelimit-reset").unwrap().parse().unwrap()).unwrap();
    let reset = reset.in_tz("Asia/Tokyo").unwrap();
    assert_eq!((reset.day(), reset.time()), (1, jiff::civil::Time::midnight()));
    let seconds = i64::from(reset.yesterday().unwrap().days_in_month()) * 86_400;
    assert_eq!(
        response.header("ratelimit-policy").unwrap(),
        format!("\"api-1s\";q=50000000000;w=1, \"api-month\";q=2500000;w={seconds}")
    );

    let check =
        crate::common::weirgate().args(["check", "--upstream", "127.0.0.1:1", "--limit", "1M/30d"]).output().unwrap();
    assert!(
        String::from_utf8_lossy(&check.stdout).contains("policy.default: one client can take 19.1 MiB"),
        "{check:?}"
    );
}
