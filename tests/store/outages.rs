//! The store is slow, down, empty or demoted.

use std::net::TcpListener;

use rustix::process::Signal;

use crate::common::{Origin, Redis, eventually};
use crate::fleet::{API, Fleet, LIMIT, passes, refusal, replica, section};

fn fleet_on(redis: &Redis, policies: &str) -> Fleet {
    Fleet::start(&(policies.to_owned() + &section(&redis.url())))
}

#[track_caller]
fn wait_for_entries(redis: &Redis, client: &str, entries: usize) {
    let command = format!("ZCARD t:rate:api:{client}");
    eventually(&format!("{client} has {entries} entries"), || redis.ask::<usize>(&command) == entries);
}

#[test]
#[ignore = "needs redis-server"]
fn load_survives_a_store_that_is_killed_frozen_restarted_and_demoted() {
    let mut redis = Redis::start();
    let fleet = fleet_on(&redis, API);
    fleet.survive("killed", |traffic| {
        redis.kill();
        traffic();
        redis.revive();
    });
    fleet.survive("frozen", |traffic| {
        redis.signal(Signal::STOP);
        traffic();
        redis.signal(Signal::CONT);
    });
    fleet.survive("restarted", |_| {
        redis.kill();
        redis.revive();
    });
    let nobody = TcpListener::bind("127.0.0.1:0").unwrap();
    fleet.survive("demoted", |traffic| {
        redis.ask::<()>(&format!("REPLICAOF 127.0.0.1 {}", nobody.local_addr().unwrap().port()));
        fleet.wait_until_shared(false);
        traffic();
        redis.ask::<()>("REPLICAOF NO ONE");
    });
    fleet.survive("full", |traffic| {
        redis.ask::<()>("CONFIG SET maxmemory 1");
        traffic();
        redis.ask::<()>("CONFIG SET maxmemory 0");
    });
}

#[test]
fn a_store_that_never_answers_leaves_the_replica_ready_and_limiting() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let settings = format!("{API}[store]\nurl = \"redis://{}\"\nprefix = \"t:\"", silent.local_addr().unwrap());
    let gate = replica(&settings, &Origin::echo());
    assert_eq!((passes(&gate, 30, "a"), gate.probe("/readyz").status()), (LIMIT, 200));
    assert_eq!(gate.metric("weirgate_store_fallback_decisions_total"), 30.0);
    assert_eq!(gate.metric("weirgate_store_operations_total"), 0.0, "a request waited for the store");
    assert_eq!(refusal(&gate, "RL.RESET api a"), "ERR the shared store is unavailable");
    gate.wait_for_log("this replica enforces the limits alone");
}

#[test]
#[ignore = "needs redis-server"]
fn each_choice_of_on_failure_holds_until_an_absent_store_arrives() {
    let (mut redis, origin) = (Redis::start(), Origin::echo());
    redis.kill();
    let settings = |choice| format!("exempt = {{ path = \"/up\" }}\n{API}{}on_failure = \"{choice}\"", redis.section());
    let [local, allow, deny] = ["local", "allow", "deny"].map(|choice| replica(&settings(choice), &origin));
    assert_eq!((passes(&local, 30, "local"), passes(&allow, 30, "allow")), (LIMIT, 30));
    assert_eq!((deny.status("GET /", &["X-Key: deny"]), deny.status("GET /up", &[])), (503, 200));
    redis.revive();
    deny.wait_for_log("limits are shared");
    for (client, entries) in [("local", LIMIT), ("allow", 30), ("deny", 0)] {
        wait_for_entries(&redis, client, entries);
        assert_eq!(passes(&deny, 30, client), LIMIT.saturating_sub(entries));
    }
}

#[test]
#[ignore = "needs redis-server"]
fn alone_a_replica_starts_from_its_own_admissions_and_the_marks_it_has_met() {
    let mut redis = Redis::start();
    let fleet = fleet_on(&redis, API);
    let [a, b, _] = &fleet.gates;
    b.admin::<()>("RL.BAN api banned 1h");
    b.admin::<()>("RL.OVERRIDE api raised 25/h 1h");
    assert_eq!([passes(a, 15, "plain"), passes(a, 1, "banned"), passes(a, 1, "raised")], [15, 0, 1]);
    redis.kill();
    assert_eq!(["plain", "banned", "raised"].map(|client| passes(a, 30, client)), [5, 0, 24]);
    redis.revive();
    wait_for_entries(&redis, "raised", 25);
    eventually("the ban and the override are back", || {
        redis.ask::<usize>("EXISTS t:rate:api:banned:ban t:rate:api:raised:override") == 2
    });
}

#[test]
#[ignore = "needs redis-server"]
fn a_call_that_timed_out_counts_once_if_admitted_and_not_at_all_if_not() {
    for (on_failure, status, entries) in [("local", 200, 2), ("deny", 503, 1)] {
        let redis = Redis::start();
        let settings =
            format!("{API}concurrent = 5\n{}on_failure = \"{on_failure}\"\nlease = \"1h\"", section(&redis.url()));
        let gate = replica(&settings, &Origin::echo());
        let mut wire = gate.connect();
        assert_eq!(wire.ask("GET /", &["X-Key: a"], b"").status(), 200);
        eventually("the slot is free", || redis.ask::<usize>("ZCARD t:rate:api:a:busy") == 0);
        redis.signal(Signal::STOP);
        assert_eq!(wire.ask("GET /", &["X-Key: a"], b"").status(), status);
        redis.signal(Signal::CONT);
        eventually("the store is back", || gate.metric("weirgate_store_up") == 1.0);
        wait_for_entries(&redis, "a", entries);
        eventually("no slot is left taken", || redis.ask::<usize>("ZCARD t:rate:api:a:busy") == 0);
    }
}

#[test]
#[ignore = "needs redis-server"]
fn resets_and_give_backs_stay_done_when_entries_are_added_back() {
    let mut redis = Redis::start();
    let fleet = fleet_on(&redis, &format!("{API}count_status = 200\n"));
    let [a, b, _] = &fleet.gates;
    for client in ["kept", "reset", "deleted", "deleted-there"] {
        assert_eq!(passes(a, 5, client), 5);
    }
    assert_eq!(a.status("GET /", &["X-Key: kept", "X-Status: 500"]), 500);
    b.admin::<()>("RL.RESET api reset");
    b.admin::<()>("DEL rate:api:deleted");
    redis.ask::<()>("DEL t:rate:api:deleted-there");
    eventually("the replica has learnt of it", || a.metric("weirgate_entries") == 5.0);

    // With nothing in flight, so that only the heartbeat can notice.
    redis.kill();
    redis.revive();
    wait_for_entries(&redis, "kept", 5);
    fleet.wait_until_shared(true);
    assert_eq!(redis.ask::<Vec<String>>("KEYS t:rate:*"), ["t:rate:api:kept"]);
    assert_eq!(a.metric("weirgate_store_restarts_total"), 1.0);
}

#[test]
#[ignore = "needs redis-server"]
fn quota_given_back_during_an_outage_reaches_the_store() {
    let (mut redis, origin) = (Redis::start(), Origin::echo());
    let gate = replica(&format!("{API}count_status = 401\n{}", section(&redis.url())), &origin);
    let mut login = gate.connect();
    login.send("GET /", &["X-Key: a", "X-Hold: 1"], b"");
    origin.wait_for(1);
    assert_eq!(gate.status("GET /", &["X-Key: a", "X-Status: 401"]), 401);
    redis.ask::<()>("SAVE");
    redis.kill();
    origin.release();
    assert_eq!(login.read().unwrap().status(), 200);
    redis.revive();
    eventually("the saved log is corrected", || redis.try_ask("ZCARD t:rate:api:a").ok() == Some(1));
}
