//! `RL.TAKE` and `RL.SETTLE` on the real binary. With a shared store, there are two replicas.

use std::io::{Read, Write};
use std::net::TcpStream;

use redis::{Connection, FromRedisValue, RedisResult};
use rustix::process::Signal;
use weirgate::zset::{Entry, EntryId};

use crate::common::{Gate, Origin, PATIENCE, Redis, eventually, weirgate};

/// Allowed, remaining, the time to retry, and the id.
type Taken = (u8, i64, i64, Option<String>);

macro_rules! on_both_stores {
    ($($name:ident),* $(,)?) => {
        mod embedded {$(
            #[test]
            fn $name() {
                super::$name(None);
            }
        )*}

        mod shared {$(
            #[test]
            #[ignore = "needs redis-server"]
            fn $name() {
                super::$name(Some(&crate::common::Redis::start()));
            }
        )*}
    };
}

on_both_stores!(
    the_example_takes_looks_and_settles,
    a_take_is_settled_once_on_any_replica,
    only_the_id_that_a_take_was_given_settles_anything,
    a_settlement_charges_at_most_the_largest_limit,
    a_take_without_a_plan_has_that_of_its_account,
    unsettled_takes_free_no_slot,
    work_that_outlasts_its_window_is_charged_its_excess,
    a_calendar_take_is_merged_only_after_its_lease,
    a_slot_is_held_until_it_is_settled_or_its_lease_ends,
    bans_overrides_shadows_and_denials_apply,
    a_wait_shares_the_queue_of_requests_and_gives_back_if_it_leaves,
    a_pipeline_is_answered_in_order,
);

struct Fleet {
    gates: Vec<Gate>,
    origin: Origin,
}

impl Fleet {
    fn start(store: Option<&Redis>, settings: &str) -> Self {
        let origin = Origin::echo();
        let section = store.map(|redis| format!("[store]\nurl = '{}'\nprefix = 't:'\ntimeout = '10s'", redis.url()));
        let settings = format!("state_file = 'none'\n{settings}\n{}", section.unwrap_or_default());
        let replica = |_| {
            if !settings.contains("listen = \"none\"") {
                return Gate::start(&settings, &origin.address);
            }
            let folder = tempfile::tempdir().unwrap();
            std::fs::write(folder.path().join("weirgate.toml"), &settings).unwrap();
            let mut command = weirgate();
            command.arg("--config").arg(folder.path().join("weirgate.toml"));
            Gate::spawn(command, folder.into())
        };
        let gates: Vec<Gate> = (0..1 + store.iter().len()).map(replica).collect();
        for gate in gates.iter().filter(|_| store.is_some()) {
            eventually("the store is in use", || gate.metric("weirgate_store_up") == 1.0);
        }
        Self { gates, origin }
    }

    fn first(&self) -> &Gate {
        &self.gates[0]
    }

    fn other(&self) -> &Gate {
        self.gates.last().unwrap()
    }

    fn take(&self, words: &str) -> Taken {
        self.first().admin(&format!("RL.TAKE {words}"))
    }

    fn id(&self, words: &str) -> String {
        self.take(words).3.unwrap()
    }

    fn left(&self, client: &str) -> i64 {
        self.other().admin::<Taken>(&format!("RL.TAKE {client} 0")).1
    }
}

fn settle(gate: &Gate, client: &str, id: &str, cost: u64) -> u8 {
    gate.admin(&format!("RL.SETTLE {client} {id} {cost}"))
}

fn connect(gate: &Gate) -> Connection {
    redis::Client::open(format!("redis://{}", gate.admin)).unwrap().get_connection().unwrap()
}

fn ask<T: FromRedisValue>(connection: &mut Connection, command: &str) -> RedisResult<T> {
    redis::Cmd::new().arg(command.split(' ').collect::<Vec<_>>()).query(connection)
}

fn error(connection: &mut Connection, command: &str) -> String {
    ask::<String>(connection, command).unwrap_err().to_string()
}

/// Sends inline commands, and reads nothing yet.
fn send(gate: &Gate, lines: &str) -> TcpStream {
    let mut stream = TcpStream::connect(&gate.admin).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(format!("{lines}\n").as_bytes()).unwrap();
    stream
}

#[track_caller]
fn expect(stream: &mut TcpStream, start: &str) {
    let mut bytes = vec![0; start.len()];
    stream.read_exact(&mut bytes).unwrap();
    assert_eq!(String::from_utf8_lossy(&bytes), start);
}

fn await_waiting(gate: &Gate, count: u8) {
    eventually(&format!("{count} wait"), || gate.metric("weirgate_waiting") == f64::from(count));
}

fn the_example_takes_looks_and_settles(store: Option<&Redis>) {
    let example = include_str!("../../examples/worker.toml");
    let guide = include_str!("../../docs/guides/limit-a-worker.md");
    assert!(guide.contains(example) && guide.contains(include_str!("../../examples/worker.py")));
    let fleet = Fleet::start(store, example);
    assert_eq!(fleet.first().address, "none");
    assert_eq!(fleet.take("mail a%40example.com 0"), (1, 10, 0, None));
    assert!(matches!(fleet.take("mail a%40example.com"), (1, 9, 0, Some(_))));
    assert!(matches!(fleet.take("mail b 20 plan Pro"), (1, 30, 0, Some(_))));
    assert_eq!(fleet.take("mail c 20 PLAN free"), (0, 10, -1, None));

    let id = fleet.id("exports acme 600000");
    assert_eq!(fleet.other().admin::<Vec<String>>("ZRANGE rate:exports:acme 0 -1"), [format!("{id}:600000")]);
    assert!(matches!(fleet.take("exports acme 600000"), (0, 400_000, 3_000_000..=3_600_000, None)));
    assert_eq!(settle(fleet.first(), "exports acme", &id, 1000), 1);
    assert!(matches!(fleet.take("exports acme 600000"), (1, 399_000, 0, Some(_))));

    let count = |outcome| {
        fleet.first().metric(&format!("weirgate_decisions_total{{policy=\"exports\",outcome=\"{outcome}\"}}"))
    };
    assert_eq!([count("admitted"), count("refused")], [2.0, 1.0]);
    assert!(!fleet.first().log().contains("admin write"));
}

fn a_take_is_settled_once_on_any_replica(store: Option<&Redis>) {
    for limit in ["100/h", "100/month"] {
        let fleet = Fleet::start(store, &format!("policy.p = {{ match = [], limit = '{limit}' }}"));
        let client = &format!("p {}", limit.replace('/', "-"));
        let mut left = 100;
        let ids = [20, 1, 10, 5, 1, 1].map(|cost| (fleet.id(&format!("{client} {cost}")), cost));
        left -= 38;
        for ((id, reserved), cost) in ids.iter().zip([3, 30, 0, 5, 2, 1]) {
            assert_eq!(settle(fleet.other(), "p stranger", id, cost), 0);
            assert_eq!(settle(fleet.other(), client, id, cost), 1);
            left += reserved - cost as i64;
            for (gate, again) in
                [fleet.other(), fleet.first()].into_iter().flat_map(|it| [cost, 0, 50].map(|n| (it, n)))
            {
                assert_eq!(settle(gate, client, id, again), 0);
                assert_eq!(fleet.left(client), left, "{limit}: {reserved} settled at {cost}, then at {again}");
            }
        }
        assert_eq!(fleet.first().status("GET /", &[]), 200);
        assert_eq!(fleet.first().admin::<u8>("EXISTS rate:p:127.0.0.1"), 0);
    }
}

fn only_the_id_that_a_take_was_given_settles_anything(store: Option<&Redis>) {
    let fleet = Fleet::start(store, "policy.p = { key = 'global', limit = '1000/h' }");
    let connection = &mut connect(fleet.other());
    let mut pipeline = redis::pipe();
    (0..200).for_each(|_| _ = pipeline.cmd("RL.TAKE").arg(&["p", "all"]));
    let taken: Vec<Taken> = pipeline.query(connection).unwrap();
    let bits = |id: &str| EntryId::parse(id.as_bytes()).unwrap().bits();
    for id in taken.iter().map(|taken| bits(taken.3.as_ref().unwrap())) {
        for guess in [id - 1, id + 1, id ^ (1 << 60)].into_iter().filter_map(EntryId::from_bits) {
            assert_eq!(ask::<u8>(connection, &format!("RL.SETTLE p all {guess} 0")).unwrap(), 0);
        }
    }
    assert_eq!(fleet.first().status("GET /", &[]), 200);
    let of_request = fleet.origin.last().header("x-request-id").unwrap().to_owned();
    assert!(error(connection, &format!("RL.SETTLE p all {of_request} 0")).contains("not an id"));
    assert_eq!(fleet.left("p all"), 799);
}

fn a_settlement_charges_at_most_the_largest_limit(store: Option<&Redis>) {
    let fleet = Fleet::start(store, "policy.p = { match = [], limit = ['50/min', '100/h'] }");
    fleet.other().admin::<()>("RL.OVERRIDE p b 5000/h 1h");
    for (client, most) in [("a", 100), ("b", 5000)] {
        let id = fleet.id(&format!("p {client} 10"));
        assert_eq!(settle(fleet.other(), &format!("p {client}"), &id, 1 << 53), 1);
        let members = fleet.first().admin::<Vec<String>>(&format!("ZRANGE rate:p:{client} 0 -1"));
        let weight = |member: &String| Entry::parse(member.as_bytes()).unwrap().weight();
        assert_eq!(members.iter().map(weight).sum::<u64>(), most);
    }
}

fn a_take_without_a_plan_has_that_of_its_account(store: Option<&Redis>) {
    let keys = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/keys.csv");
    let settings = format!(
        "accounts = {{ from = 'bearer', file = '{keys}' }}
        policy.p = {{ key = 'account', limit = '5/h', tier = [{{ plan = 'pro', limit = '50/h' }}] }}"
    );
    let fleet = Fleet::start(store, &settings);
    assert_eq!(fleet.other().status("GET /", &["Authorization: Bearer demo-acme-ci"]), 200);
    assert_eq!(["p acme", "p globex PLAN pro", "p globex"].map(|words| fleet.take(words).1), [48, 49, 3]);
    assert!(error(&mut connect(fleet.first()), "RL.TAKE p demo-acme-ci").contains("RL.CLIENT"));
}

/// More than a process remembers of one policy.
fn unsettled_takes_free_no_slot(store: Option<&Redis>) {
    let fleet =
        Fleet::start(store, "policy.p = { match = [], concurrent = 1 }\npolicy.q = { match = [], concurrent = 1 }");
    let held = ["p held", "q held"].map(|client| (client, fleet.id(client)));
    let connection = &mut connect(fleet.first());
    for thousand in 0..101 {
        let mut pipeline = redis::pipe();
        (0..1000).for_each(|number| _ = pipeline.cmd("RL.TAKE").arg("q").arg(thousand * 1000 + number));
        assert!(pipeline.query::<Vec<Taken>>(connection).unwrap().iter().all(|taken| taken.0 == 1));
    }
    for (client, id) in held {
        assert_eq!([fleet.take(client).0, settle(fleet.first(), client, &id, 1), fleet.take(client).0], [0, 1, 1]);
    }
}

#[test]
#[ignore = "needs redis-server"]
fn a_slot_in_a_store_outlasts_its_replica() {
    let redis = Redis::start();
    let mut fleet = Fleet::start(Some(&redis), "policy.p = { match = [], concurrent = 1 }");
    let id = fleet.id("p a");
    assert!(fleet.gates[0].stop().success());
    let is_allowed = || fleet.other().admin::<Taken>("RL.TAKE p a").0;
    assert_eq!([is_allowed(), settle(fleet.other(), "p a", &id, 1), is_allowed()], [0, 1, 1]);
}

fn work_that_outlasts_its_window_is_charged_its_excess(store: Option<&Redis>) {
    let fleet = Fleet::start(store, "policy.p = { match = [], limit = '100/50ms' }");
    let [id, second_id] = ["p a 10"; 2].map(|take| fleet.id(take));
    eventually("it has left the window", || fleet.left("p a") == 100);
    fleet.first().admin::<()>("RL.OVERRIDE p a 100/h 1h");
    fleet.first().admin::<()>("DEL rate:p:a");
    assert_eq!([fleet.first(), fleet.other()].map(|gate| settle(gate, "p a", &id, 50)), [1, 0]);
    assert_eq!(fleet.left("p a"), 60);
    // Another replica does not know what the take reserved, and so charges all but 1.
    assert_eq!([fleet.other(), fleet.first()].map(|gate| settle(gate, "p a", &second_id, 30)), [1, 0]);
    assert_eq!(fleet.left("p a"), if store.is_some() { 31 } else { 40 });
}

fn a_calendar_take_is_merged_only_after_its_lease(store: Option<&Redis>) {
    let fleet = Fleet::start(store, "policy.p = { key = 'global', limit = '100/month', lease = '1s' }");
    let first = fleet.id("p all 10");
    let last = fleet.id("p all 20");
    eventually("the leases have ended", || fleet.first().admin::<u8>("ZCARD rate:p:all:busy") == 0);
    assert!(matches!(fleet.take("p all 0"), (1, 70, ..)));
    assert_eq!(fleet.first().admin::<u8>("ZCARD rate:p:all"), 1);
    // The merged entry is not the last take's to give back.
    assert_eq!([settle(fleet.other(), "p all", &last, 0), settle(fleet.first(), "p all", &first, 15)], [0, 0]);
    assert_eq!(fleet.left("p all"), 70);

    fleet.first().reload("policy.p = { key = 'global', limit = '100/month' }");
    let open = fleet.id("p all 10");
    assert_eq!(fleet.other().passes(5, "GET /", &[]), 5);
    assert_eq!(settle(fleet.other(), "p all", &open, 0), 1);
    assert_eq!(fleet.left("p all"), 65);
}

fn a_slot_is_held_until_it_is_settled_or_its_lease_ends(store: Option<&Redis>) {
    let settings =
        "policy.p = { key = 'global', concurrent = 1 }\npolicy.q = { match = [], concurrent = 1, lease = '300ms' }";
    let fleet = Fleet::start(store, settings);
    let id = fleet.id("p all");
    assert!(matches!(fleet.take("p all"), (0, -1, 1.., None)));
    assert_eq!(fleet.other().status("GET /", &[]), 429);
    let mut waiter = send(fleet.first(), "RL.TAKE p all WAIT 60000");
    await_waiting(fleet.first(), 1);
    assert_eq!(settle(fleet.other(), "p all", &id, 1), 1);
    expect(&mut waiter, "*4\r\n:1\r\n");

    fleet.id("q a");
    assert_eq!(fleet.take("q a WAIT 30000").0, 1);
}

fn bans_overrides_shadows_and_denials_apply(store: Option<&Redis>) {
    let settings =
        "policy.p = { match = [], limit = '1/min', ban = '1h', tier = [{ clients = 'vip', limit = 'unlimited' }] }
        policy.trial = { match = [], limit = '1/h', shadow = true }
        policy.no = { match = [], deny = true }";
    let fleet = Fleet::start(store, settings);
    assert_eq!(fleet.take("p a 2"), (0, 1, -1, None));
    assert!(matches!(fleet.take("p a"), (1, ..)), "a take that can never fit starts no ban");
    assert!(matches!(fleet.take("p a 0"), (0, 0, 1..=60_000, None)), "a look starts no ban");
    assert!(matches!(fleet.take("p a"), (0, 0, 3_000_000.., None)));
    assert!(matches!(fleet.take("p a WAIT 120000"), (0, 0, 3_000_000.., None)));
    assert!(matches!(fleet.take("p vip 1000"), (1, -1, 0, Some(_))));
    fleet.other().admin::<()>("RL.OVERRIDE p b 50/min 1h");
    assert!(matches!(fleet.take("p b 20"), (1, 30, 0, Some(_))));
    assert_eq!([(); 3].map(|()| fleet.take("trial a WAIT 1000").0), [1; 3]);
    assert_eq!(fleet.first().metric("weirgate_decisions_total{policy=\"trial\",outcome=\"shadow_refused\"}"), 2.0);
    assert_eq!(fleet.take("no a"), (0, 0, -1, None));
}

fn a_wait_shares_the_queue_of_requests_and_gives_back_if_it_leaves(store: Option<&Redis>) {
    let settings =
        "policy.p = { key = 'global', limit = '1/h', max_wait = '5h' }\npolicy.q = { match = [], limit = '1/200ms' }";
    let mut fleet = Fleet::start(store, settings);
    let gate = fleet.first();
    let entries = || gate.admin::<Vec<String>>("ZRANGE rate:p:all 0 -1");
    fleet.id("p all");
    assert_eq!([fleet.take("p all").0, fleet.take("p all WAIT 1000").0], [0, 0]);
    let mut waiter = send(gate, "RL.TAKE p all\nRL.TAKE p all WAIT 7200000\nPING");
    expect(&mut waiter, "*4\r\n:0\r\n");
    await_waiting(gate, 1);
    let mut request = gate.connect();
    request.send("GET /", &[], b"");
    await_waiting(gate, 2);
    let before = entries();
    // The request queues behind the take. It must not get the take's id, which would let others settle it.
    let times: Vec<_> = before.iter().map(|id| EntryId::parse(id.as_bytes()).unwrap()).collect();
    assert!(times[1].is_take() && !times[2].is_take() && times[2].millis() == times[1].millis() + 3_600_000);
    drop(waiter);
    eventually("the take's reservation is given back", || entries() == [&*before[0], &*before[2]]);
    assert_eq!(gate.metric("weirgate_wait_duration_seconds_count"), 1.0);

    let mut pipeline = redis::pipe();
    (0..3).for_each(|_| _ = pipeline.cmd("RL.TAKE").arg(&["q", "a", "WAIT", "30000"]));
    let taken: Vec<Taken> = pipeline.query(&mut connect(gate)).unwrap();
    let time = |taken: &Taken| EntryId::parse(taken.3.as_ref().unwrap().as_bytes()).unwrap().millis();
    assert!(taken.windows(2).all(|pair| time(&pair[0]) + 200 <= time(&pair[1])));

    let mut waiter = send(gate, "RL.TAKE p all WAIT 36000000");
    await_waiting(gate, 2);
    assert!(fleet.gates[0].stop().success());
    expect(&mut waiter, "-ERR the rate limiter is shutting down");
    store.inspect(|redis| assert_eq!(redis.ask::<u8>("ZCARD t:rate:p:all"), 1));
}

fn a_pipeline_is_answered_in_order(store: Option<&Redis>) {
    let fleet = Fleet::start(store, "policy.p = { match = [], limit = '1500/h' }");
    let calls = || fleet.first().metric("weirgate_store_call_duration_seconds_count");
    let mut pipeline = redis::pipe();
    (0..2000).for_each(|_| _ = pipeline.cmd("RL.TAKE").arg(&["p", "a"]));
    let taken: Vec<Taken> = pipeline.query(&mut connect(fleet.first())).unwrap();
    let expected = (1..=2000).map(|count| (u8::from(count <= 1500), (1500 - count).max(0)));
    assert!(taken.iter().map(|taken| (taken.0, taken.1)).eq(expected));
    assert!(calls() < 100.0 && (calls() > 0.0) == store.is_some(), "{} calls", calls());

    // Refused takes, whose replies have no id, between all that can interrupt a run of takes.
    let never = "RL.TAKE p c 2000\n";
    let lines = ["RL.TAKE p c x\n", "RL.TAKE p c 0\n", "PING\n", "RL.TAKE\n", "RL.TAKE p c 2000 WAIT 9\n", "*x\n"];
    let mut replies = String::new();
    send(fleet.first(), &lines.map(|line| never.repeat(17) + line).concat()).read_to_string(&mut replies).unwrap();
    let replies = replies.replace("*4\r\n:0\r\n:1500\r\n:-1\r\n$-1\r\n", ".").replace("\r\n", " ");
    assert_eq!(
        replies.replace(&".".repeat(17), "|"),
        "|-ERR the cost must be a whole number from 0 to 2^53 |*4 :1 :1500 :0 $-1 |+PONG \
         |-ERR wrong number of arguments for 'rl.take' command ||.-ERR Protocol error: invalid multibulk length "
    );

    let id = taken[0].3.as_ref().unwrap();
    let lines =
        format!("RL.SETTLE p a {id} 0\nRL.TAKE p a 0\nRL.TAKE p\nRL.TAKE p a x\nRL.TAKE p b 0\nECHO \"a b\"\nQUIT");
    let mut replies = String::new();
    send(fleet.first(), &lines).read_to_string(&mut replies).unwrap();
    assert_eq!(
        replies.replace("\r\n", " "),
        ":1 *4 :1 :1 :0 $-1 -ERR wrong number of arguments for 'rl.take' command \
         -ERR the cost must be a whole number from 0 to 2^53 *4 :1 :1500 :0 $-1 $3 a b +OK "
    );
}

#[test]
#[ignore = "needs redis-server"]
fn a_settlement_in_an_outage_reaches_the_store_afterwards() {
    let mut redis = Redis::start();
    let fleet = Fleet::start(Some(&redis), "policy.p = { match = [], limit = '100/h' }");
    let [lowered, raised] = [(); 2].map(|()| fleet.id("p a 20"));
    redis.kill();
    assert_eq!([settle(fleet.first(), "p a", &lowered, 5), settle(fleet.first(), "p a", &raised, 30)], [1, 1]);
    assert_eq!(fleet.take("p a").1, 64);
    redis.revive();
    eventually("the other replica sees it all", || fleet.left("p a") == 64);
}

#[test]
#[ignore = "needs redis-server"]
fn a_burst_from_many_workers_reaches_the_store_in_calls_of_bounded_size() {
    let redis = Redis::start();
    let fleet = Fleet::start(Some(&redis), "policy.p = { match = [], limit = '5000/h' }");
    let mut pipeline = redis::pipe();
    (0..250).for_each(|_| _ = pipeline.cmd("RL.TAKE").arg("p").arg("a"));
    let mut workers = [(); 40].map(|()| connect(fleet.first()));
    redis.signal(Signal::STOP);
    workers.iter_mut().for_each(|worker| worker.send_packed_command(&pipeline.get_packed_pipeline()).unwrap());
    redis.signal(Signal::CONT);
    let answers = workers.iter_mut().flat_map(|worker| (0..250).map(|_| worker.recv_response().unwrap()));
    assert_eq!(answers.filter(|answer| redis::from_redis_value_ref::<Taken>(answer).unwrap().0 == 1).count(), 5000);
    let metric = |name| fleet.first().metric(name);
    assert!(metric("weirgate_store_operations_total") <= 256.0 * metric("weirgate_store_call_duration_seconds_count"));
}

#[test]
fn bad_arguments_are_refused_and_spend_nothing() {
    let fleet = Fleet::start(
        None,
        "policy.p = { match = [], limit = '5/h' }
        policy.api = { key = 'bearer', limit = '5/h' }",
    );
    let connection = &mut connect(fleet.first());
    for (command, reason) in [
        ("RL.TAKE q a", "no policy"),
        ("RL.TAKE p a -1", "the cost"),
        ("RL.TAKE p a 9007199254740993", "the cost"),
        ("RL.TAKE p a 1 WAIT", "syntax"),
        ("RL.TAKE p a 1 2", "syntax"),
        ("RL.TAKE p a WAIT 86400001", "up to a day"),
        ("RL.TAKE p ", "no client"),
        ("RL.CLIENT p ", "empty"),
        ("RL.TAKE api a-raw-key", "RL.CLIENT"),
        ("RL.SETTLE p a 7 0", "not an id"),
        ("RL.SETTLE p a 01a0c4f2-7b1e-7fd2-9c41-5be0a87f3c16 0", "not an id"),
    ] {
        assert!(error(connection, command).contains(reason), "{command}");
    }
    assert_eq!(settle(fleet.first(), "p a", "01a0c4f2-7b1e-78d2-9c41-5be0a87f3c16", 3), 0);
    ask::<()>(connection, "MULTI").unwrap();
    assert!(error(connection, "RL.TAKE p a").contains("inside a transaction"));
    assert_eq!(fleet.first().keys(), [""; 0]);
}

#[test]
fn any_text_and_its_name_mean_one_log() {
    let fleet = Fleet::start(
        None,
        "policy.p = { match = [], limit = '5/h' }\npolicy.q = { match = [], fold_case = true, limit = '5/h' }",
    );
    let connection = &mut connect(fleet.first());
    let long = "x".repeat(65);
    for policy in ["p", "q"] {
        let odd = ["a:ban", "{a}|b#1d", "a\r\nb", "%61", "a%2fb", "a%", "Straße", "ǅ", &long, &"@".repeat(64)];
        for text in ["a@b.com", "Acme"].into_iter().chain(odd) {
            let name: String = ask(connection, &format!("RL.CLIENT {policy} {text}")).unwrap();
            assert_eq!(fleet.take(&format!("{policy} {name}")).1, 4, "{text}");
            assert_eq!(fleet.take(&format!("{policy} {text}")).1, 3, "{text}");
            assert_eq!(ask::<u8>(connection, &format!("RL.RESET {policy} {text}")).unwrap(), 1, "{text}");
        }
    }
    assert_eq!(fleet.first().keys(), [""; 0]);
}

#[test]
fn a_takes_id_is_its_entrys_and_a_plan_without_a_tier_has_the_base_limits() {
    let fleet =
        Fleet::start(None, "policy.p = { match = [], limit = '50/h', tier = [{ plan = 'pro', limit = '99/h' }] }");
    let (_, left, _, id) = fleet.take("p a 20 PLAN free");
    assert_eq!((left, fleet.first().admin("ZRANGE rate:p:a 0 -1")), (30, vec![format!("{}:20", id.unwrap())]));
    fleet.first().wait_for_log("no tier names the plan 'free'");
}

#[test]
fn a_workers_password_allows_only_taking_settling_and_looking() {
    let settings = "admin = { password = 'boss', worker_password = 'hand' }\npolicy.p = { match = [], limit = '5/h' }";
    let fleet = Fleet::start(None, settings);
    let url = format!("redis://:hand@{}/?protocol=resp3", fleet.first().admin);
    let worker = &mut redis::Client::open(url).unwrap().get_connection().unwrap();
    let check = |worker: &mut Connection| {
        let id = ask::<Taken>(worker, "RL.TAKE p a").unwrap().3.unwrap();
        assert_eq!(ask::<u8>(worker, &format!("RL.SETTLE p a {id} 0")).unwrap(), 1);
        ask::<()>(worker, "RL.STATUS p a").unwrap();
        for command in ["RL.RESET p a", "RL.TOP", "DEL rate:p:a", "KEYS *", "EVAL return 0", "CLIENT LIST", "FLUSHALL"]
        {
            assert!(error(worker, command).contains("a worker's password"), "{command}");
        }
    };
    check(worker);
    ask::<()>(worker, "MULTI").unwrap();
    assert!(error(worker, "FLUSHALL").contains("a worker's password"));
    ask::<()>(worker, "DISCARD").unwrap();
    check(worker);

    // A worker can make the server hold neither a transaction nor a large argument.
    ask::<()>(worker, "MULTI").unwrap();
    assert!(error(worker, "ECHO a").contains("inside a transaction"));
    assert!(error(worker, "EXEC").contains("discarded"));
    let mut large = send(fleet.first(), "AUTH hand\n*2\r\n$4\r\nECHO\r\n$16385\r");
    expect(&mut large, "+OK\r\n-ERR Protocol error: invalid bulk length");

    // The connection moves to the new process, and is still a worker's there.
    let process = |worker: &mut Connection| {
        let info: String = ask(worker, "INFO server").unwrap();
        info.lines().find_map(|line| line.strip_prefix("process_id:")?.parse::<i32>().ok()).unwrap()
    };
    let old = process(worker);
    fleet.first().signal(rustix::process::Signal::USR2);
    eventually("another process serves", || process(worker) != old);
    let _successor = Killed(process(worker));
    check(worker);
    ask::<()>(worker, "AUTH boss").unwrap();
    ask::<()>(worker, "FLUSHALL").unwrap();
}

/// A process that is not our child, and ends with the test.
struct Killed(i32);

impl Drop for Killed {
    fn drop(&mut self) {
        _ = rustix::process::kill_process(
            rustix::process::Pid::from_raw(self.0).unwrap(),
            rustix::process::Signal::KILL,
        );
    }
}

#[test]
fn settings_for_workers_that_cannot_work_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("weirgate.toml");
    for (line, reason) in [
        ("admin.listen = 'none'", "needs an admin port"),
        ("admin.read_only = true", "needs an admin port"),
        ("admin.worker_password = 'a'", "a different `admin.password`"),
        ("admin = { password = 'a', worker_password = 'a' }", "a different `admin.password`"),
        ("policy.p.lease = '0s'", "above zero"),
    ] {
        std::fs::write(&file, format!("listen = 'none'\npolicy.p.limit = '1/s'\n{line}")).unwrap();
        let output = weirgate().args(["check", "--config"]).arg(&file).output().unwrap();
        assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains(reason), "{line}");
    }
}
