//! Stores as operators and cloud providers set them up: restricted, sharded behind one endpoint, or unusable.

use crate::common::{Origin, Redis, eventually, weirgate};
use crate::fleet::{API, Fleet, LIMIT, complaint, passes, replica, scan, section};

/// The rule that the docs of the first release gave.
const FIRST_ACL: &str = "ACL SETUSER weirgate on >PASSWORD ~t:* +@sortedset +@keyspace +@scripting +@connection \
                         -@dangerous +time +info +role +cluster|slots +memory|usage";
const LOGIN: &str = "user = 'weirgate'\npassword = 'PASSWORD'";

fn documented_acl() -> String {
    let manual = include_str!("../../docs/fleets.md");
    manual.lines().find(|line| line.starts_with("ACL SETUSER")).unwrap().replace("orders:", "t:")
}

/// Shares a quota, and does all that an operator does, without the store ever failing.
fn works_in_full(redis: &Redis, login: &str) -> Fleet {
    let policies = format!("{API}concurrent = 50\nban = '1h'\n[policy.bulk]\nlimit = '1M/month'\ncost = 7\n");
    let fleet = Fleet::start(&format!("{policies}{}{login}", redis.section()));
    let gate = &fleet.gates[0];
    assert!(fleet.race("a") == LIMIT && !gate.log().contains("PASSWORD"));
    assert!(scan(gate, "rate:api:*").contains(&"rate:api:a".into()));
    let on_log =
        ["MEMORY USAGE", "OBJECT ENCODING", "TYPE", "EXISTS", "TTL", "EXPIRETIME", "PERSIST", "ZPOPMAX", "DEL"];
    on_log.iter().for_each(|command| gate.admin(&format!("{command} rate:api:a")));
    for command in ["EXPIRE rate:api:a 9", "RL.TOP", "RL.OVERRIDE api a 5/d 1h", "RL.STATUS api a", "RL.RESET api a"] {
        gate.admin::<()>(command);
    }
    assert!(fleet.gates.iter().all(|gate| gate.metric("weirgate_store_outages_total") == 0.0));
    fleet
}

#[test]
#[ignore = "needs redis-server"]
fn the_documented_acl_and_that_of_the_first_release_suffice() {
    for rule in [&documented_acl(), FIRST_ACL] {
        let redis = Redis::start();
        redis.ask::<()>(rule);
        redis.ask::<()>("ACL SETUSER default -@all +acl");
        works_in_full(&redis, LOGIN);
        // Newer clients announce themselves, which they may well be denied.
        let denied: Vec<redis::Value> = redis.ask("ACL LOG");
        assert!(denied.iter().all(|entry| format!("{entry:?}").contains("client|setinfo")), "{denied:?}");
    }
}

#[test]
#[ignore = "needs redis-server"]
fn the_documented_acl_cannot_touch_what_is_anothers() {
    let redis = Redis::start();
    redis.ask::<()>(&documented_acl());
    let others = ["FUNCTION FLUSH", "FUNCTION LOAD x", "FUNCTION DELETE x", "FCALL f 0", "SCRIPT FLUSH", "SCRIPT KILL"];
    for command in others.into_iter().chain(["FLUSHDB", "RANDOMKEY", "KEYS *", "CLIENT PAUSE 1", "DEL other"]) {
        let verdict: String = redis.ask(&format!("ACL DRYRUN weirgate {command}"));
        assert!(verdict.contains("no permissions"), "{command}: {verdict}");
    }
}

#[test]
#[ignore = "needs redis-server"]
fn a_store_without_time_is_shared_and_its_clock_is_used() {
    for (settings, login) in [("rename-command TIME \"\"", ""), ("", LOGIN)] {
        let redis = Redis::with(settings, &[]);
        if !login.is_empty() {
            redis.ask::<()>(&documented_acl().replace(" +time", ""));
        }
        let fleet = works_in_full(&redis, login);
        let before = jiff::Timestamp::now().as_millisecond();
        assert_eq!(passes(&fleet.gates[1], 1, "b"), 1);
        let [(_, score)]: [(String, i64); 1] =
            redis.ask::<Vec<_>>("ZRANGE t:rate:api:b 0 -1 WITHSCORES").try_into().unwrap();
        assert!((before - 50..=jiff::Timestamp::now().as_millisecond()).contains(&score));
        assert_eq!(redis.ask::<Vec<String>>("KEYS t:sums:*"), ["t:sums:rate:bulk:127.0.0.1"]);
    }
}

/// A Cluster of one node checks slots and never redirects, as such an endpoint does.
#[test]
#[ignore = "needs redis-server"]
fn one_endpoint_that_checks_slots_is_shared() {
    let redis = Redis::with("cluster-enabled yes\ncluster-port {port}", &[]);
    redis.ask::<()>("CLUSTER ADDSLOTSRANGE 0 16383");
    eventually("it serves", || redis.ask::<String>("CLUSTER INFO").contains("cluster_state:ok"));
    let fleet = works_in_full(&redis, "");
    fleet.gates[0].admin::<()>("RL.BAN api b 1h");
    assert_eq!((passes(&fleet.gates[1], 1, "b"), redis.ask("EXISTS t:{t:rate:api:b}:ban")), (0, 1));
}

#[test]
#[ignore = "needs redis-server"]
fn a_rotated_password_is_used_whether_the_file_or_the_server_changes_first() {
    let (redis, origin, folder) = (Redis::start(), Origin::echo(), tempfile::tempdir().unwrap());
    let file = folder.path().join("password");
    redis.ask::<()>(&documented_acl());
    std::fs::write(&file, "PASSWORD\r\n").unwrap();
    let gate = replica(&format!("{API}{}user = 'weirgate'\npassword_file = {file:?}", redis.section()), &origin);
    let connects = |times| eventually("it connects", || gate.log().matches("limits are shared").count() >= times);
    connects(1);

    std::fs::write(&file, "SECOND").unwrap();
    gate.wait_for_log("do not work yet");
    assert_eq!(passes(&gate, 5, "a"), 5);
    redis.ask::<()>("ACL SETUSER weirgate resetpass >SECOND");
    connects(2);
    assert_eq!((passes(&gate, 5, "a"), gate.metric("weirgate_store_outages_total")), (5, 0.0));

    redis.ask::<()>("ACL SETUSER weirgate resetpass >THIRD");
    redis.ask::<()>("CLIENT KILL USER weirgate");
    gate.wait_for_log("still unavailable");
    assert_eq!(passes(&gate, 5, "a"), 5);
    std::fs::write(&file, "THIRD").unwrap();
    eventually("the store has all", || redis.ask::<usize>("ZCARD t:rate:api:a") == 15);
    assert!(["restart is needed", "SECOND", "THIRD"].iter().all(|text| !gate.log().contains(text)));
}

#[test]
#[ignore = "needs redis-server"]
fn a_store_that_can_never_work_stops_the_start_and_names_the_cause() {
    let acl = |change: &str| format!("user weirgate on >PASSWORD ~t:* +@all {change}");
    for (server, url, settings, cause) in [
        ("requirepass other", "redis://{}", "", "needs a password"),
        ("requirepass other", "redis://{}", "password = 'PASSWORD'", "rejects the user or the password"),
        ("requirepass other", "redis+cluster://{}", "password = 'PASSWORD'", "rejects the user or the password"),
        ("", "redis://{}", "password = 'PASSWORD'", "has no password"),
        (&acl("-zrank -unlink"), "redis://{}", LOGIN, "refuses ZRANK, UNLINK"),
        (&acl("-eval"), "redis://{}", LOGIN, "'eval'"),
        (&acl("-evalsha"), "redis://{}", LOGIN, "'evalsha'"),
        (&acl("-scan"), "redis://{}", LOGIN, "'scan'"),
        (&acl("resetkeys ~other:*"), "redis://{}", LOGIN, "store.prefix"),
        ("rename-command EVAL \"\"", "redis://{}", "", "lacks a command"),
        ("", "redis://{}/99", "", "no such database"),
        ("", "redis+cluster://{}", "", "not a Cluster"),
    ] {
        let redis = Redis::with(server, &[]);
        let section = redis.section().replace(&redis.url(), &url.replace("{}", &redis.address()));
        let said = complaint(&(section + settings));
        assert!(said.contains(cause) && !said.contains("PASSWORD"), "{server}: {said}");
    }
    let (primary, web) = (Redis::start(), Origin::echo());
    let follower = Redis::with(&format!("replicaof 127.0.0.1 {}", primary.port), &[]);
    assert!(complaint(&follower.section()).contains("read-only replica"));
    assert!(complaint(&section(&format!("rediss://{}", primary.address()))).contains("no TLS"));
    assert!(complaint(&section(&format!("redis://{}", web.address))).contains("does not speak the Redis protocol"));
}

#[test]
#[ignore = "needs redis-server"]
fn check_tries_the_store_only_on_request_and_leaves_nothing_in_it() {
    let (mut redis, folder) = (Redis::start(), tempfile::tempdir().unwrap());
    let file = folder.path().join("weirgate.toml");
    std::fs::write(&file, format!("upstream = '127.0.0.1:1'\n{API}{}", redis.section())).unwrap();
    let status =
        |flags: &[&str]| weirgate().args(["check", "-c"]).arg(&file).args(flags).output().unwrap().status.code();
    assert_eq!((status(&["--store"]), redis.ask("DBSIZE")), (Some(0), 0));
    redis.kill();
    assert_eq!((status(&[]), status(&["--store"])), (Some(0), Some(1)));
}

#[test]
#[ignore = "needs redis-server"]
fn two_replicas_with_the_example_share_its_login_limit() {
    let (redis, origin) = (Redis::start(), Origin::echo());
    let example = include_str!("../../examples/fleet.toml");
    assert!(include_str!("../../docs/guides/run-a-fleet.md").contains(example));
    let settings = example.replace("redis://127.0.0.1:6379", &redis.url()).replace("100ms", "20s");
    let gates = [(); 2].map(|()| replica(&settings, &origin));
    assert_eq!(gates.each_ref().map(|gate| gate.passes(4, "POST /login", &["X-Status: 401"])), [4, 1]);
}
