//! Sentinel, Cluster and TLS. `scripts/interop.d/store` runs these on Redis and on Valkey.

use std::time::Instant;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustix::process::Signal;

use crate::common::{Gate, Redis, eventually, free_port};
use crate::fleet::{API, Fleet, LIMIT, complaint, passes, replica, scan, section};

fn is_primary(server: &Redis) -> bool {
    server.try_ask::<String>("INFO replication").is_ok_and(|info| info.contains("role:master"))
}

fn wait_until_following(replica: &Redis) {
    eventually("it follows", || replica.ask::<String>("INFO replication").contains("master_link_status:up"));
}

fn addresses(servers: &[Redis]) -> String {
    servers.iter().map(Redis::address).collect::<Vec<_>>().join(",")
}

#[test]
#[ignore = "needs Sentinel: run by scripts/interop"]
fn replicas_follow_the_primary_that_sentinels_name() {
    let quick = "repl-diskless-sync-delay 0\n";
    let mut first = Redis::with(quick, &[]);
    let others = [(); 2].map(|()| Redis::with(&format!("{quick}replicaof 127.0.0.1 {}", first.port), &[]));
    others.iter().for_each(wait_until_following);
    let watch = format!(
        "sentinel monitor main 127.0.0.1 {} 2\nsentinel down-after-milliseconds main 1000\n\
         sentinel failover-timeout main 3000\nrequirepass watchword",
        first.port
    );
    let sentinels = [(); 3].map(|()| Redis::with(&watch, &["--sentinel"]));
    let sentinel = |command: &str| {
        let mut connection = sentinels[0].connect()?;
        redis::cmd("AUTH").arg("watchword").exec(&mut connection)?;
        redis::cmd("SENTINEL").arg(command).arg("main").query::<redis::Value>(&mut connection)
    };
    eventually("the sentinels have met", || {
        ["SENTINELS", "REPLICAS"].iter().all(|list| sentinel(list).unwrap().as_sequence().unwrap().len() == 2)
    });
    let url = format!("redis+sentinel://{}/main", addresses(&sentinels));
    assert!(complaint(&section(&url)).contains("sentinel_password"));
    let fleet = Fleet::start(&format!("{API}{}sentinel_password = \"watchword\"", section(&url)));

    let restarts =
        || fleet.gates.iter().map(|gate| gate.metric("weirgate_store_restarts_total")).fold(f64::MAX, f64::min);
    let named = || sentinel("GET-MASTER-ADDR-BY-NAME").unwrap();
    fleet.survive("primary-killed", |_| {
        let before = named();
        first.kill();
        eventually("the sentinels name another", || named() != before);
    });
    others.iter().filter(|server| !is_primary(server)).for_each(wait_until_following);
    // The old primary stays up and writable, with its sockets open.
    fleet.survive("forced-failover", |_| {
        let before = restarts();
        eventually("the failover starts", || sentinel("FAILOVER").is_ok());
        eventually("every replica has noticed", || restarts() > before);
    });
}

/// Three primaries, and a replica of the first.
fn cluster() -> [Redis; 4] {
    let settings = "cluster-enabled yes\ncluster-port {port}\ncluster-node-timeout 2000\nrepl-diskless-sync-delay 0\n\
                    cluster-require-full-coverage no";
    let nodes = [(); 4].map(|()| Redis::with(settings, &[]));
    let (_, bus): (String, u16) = nodes[0].ask("CONFIG GET cluster-port");
    for (epoch, (node, slots)) in (1..).zip(nodes.iter().zip(["0 5460", "5461 10922", "10923 16383"])) {
        node.ask::<()>(&format!("CLUSTER SET-CONFIG-EPOCH {epoch}"));
        node.ask::<()>(&format!("CLUSTER ADDSLOTSRANGE {slots}"));
    }
    nodes[1..].iter().for_each(|node| node.ask(&format!("CLUSTER MEET 127.0.0.1 {} {bus}", nodes[0].port)));
    eventually("the replica knows its primary", || {
        nodes[3].try_ask::<()>(&format!("CLUSTER REPLICATE {}", id(&nodes[0]))).is_ok()
    });
    wait_until_following(&nodes[3]);
    eventually("all know of the replica", || {
        nodes.iter().all(|node| node.ask::<String>("CLUSTER NODES").contains("slave"))
    });
    eventually("all know of every slot", || {
        nodes.iter().all(|node| node.ask::<String>("CLUSTER INFO").contains("cluster_slots_assigned:16384"))
    });
    wait_until_whole(&nodes);
    nodes
}

fn id(node: &Redis) -> String {
    node.ask("CLUSTER MYID")
}

fn wait_until_whole(nodes: &[Redis]) {
    eventually("the cluster is whole", || {
        nodes.iter().all(|node| node.ask::<String>("CLUSTER INFO").contains("cluster_state:ok"))
    });
}

fn cluster_fleet(nodes: &[Redis], policies: &str) -> Fleet {
    Fleet::start(&(policies.to_owned() + &cluster_section(nodes)))
}

fn cluster_section(nodes: &[Redis]) -> String {
    section(&format!("redis+cluster://{}", addresses(nodes)))
}

/// As `redis-cli --cluster reshard` does it.
fn move_slot(slot: u16, from: &Redis, to: &Redis) {
    to.ask::<()>(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", id(from)));
    from.ask::<()>(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", id(to)));
    while let Some(key) = from.ask::<Vec<String>>(&format!("CLUSTER GETKEYSINSLOT {slot} 1")).pop() {
        from.ask::<()>(&format!("MIGRATE 127.0.0.1 {} {key} 0 5000", to.port));
    }
    [to, from].iter().for_each(|node| node.ask(&format!("CLUSTER SETSLOT {slot} NODE {}", id(to))));
}

#[test]
#[ignore = "needs a Cluster: run by scripts/interop"]
fn load_survives_resharding_a_frozen_node_and_failovers_on_a_cluster() {
    let mut nodes = cluster();
    let fleet = cluster_fleet(&nodes, API);
    fleet.survive("resharded", |_| {
        // The slot of whichever client is sending now.
        for _ in 0..40 {
            let log = format!("t:rate:api:{}", fleet.origin.last().header("x-key").unwrap());
            let owner = || nodes[..3].iter().position(|node| node.try_ask::<()>(&format!("EXISTS {log}")).is_ok());
            let Some(from) = owner() else { continue };
            move_slot(nodes[0].ask(&format!("CLUSTER KEYSLOT {log}")), &nodes[from], &nodes[(from + 1) % 3]);
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
    });
    fleet.survive("node-frozen", |traffic| {
        nodes[1].signal(Signal::STOP);
        fleet.wait_until_shared(false);
        traffic();
        nodes[1].signal(Signal::CONT);
        wait_until_whole(&nodes);
    });
    fleet.survive("node-restarted", |_| {
        nodes[2].kill();
        nodes[2].revive();
        wait_until_whole(&nodes);
    });
    fleet.survive("node-killed", |_| {
        nodes[0].kill();
        eventually("its replica takes over", || is_primary(&nodes[3]));
        wait_until_whole(&nodes[1..]);
    });
}

#[test]
#[ignore = "needs a Cluster: run by scripts/interop"]
fn clients_in_many_slots_share_calls_and_stay_exact_when_their_slots_move() {
    const CLIENTS: usize = 300;
    let nodes = cluster();
    let fleet = cluster_fleet(&nodes, API);
    let [a, b, _] = &fleet.gates;
    // One take for each client, in one pipeline. Every other client has a weighted log.
    let cost_of = |client: usize| 1 + client % 2;
    let take_all = |gate: &Gate| -> Vec<(u8, usize)> {
        let mut takes = redis::pipe();
        (0..CLIENTS).for_each(|client| _ = takes.cmd("RL.TAKE").arg("api").arg(client).arg(cost_of(client)));
        let mut connection = redis::Client::open(format!("redis://{}", gate.admin)).unwrap().get_connection().unwrap();
        let answers: Vec<(u8, usize, i64, redis::Value)> = takes.query(&mut connection).unwrap();
        answers.into_iter().map(|(allowed, remaining, ..)| (allowed, remaining)).collect()
    };
    let after = |rounds: usize| (0..CLIENTS).map(|client| (1, LIMIT - rounds * cost_of(client))).collect::<Vec<_>>();
    let calls = |node: &Redis| -> usize {
        let stats = node.ask::<String>("INFO commandstats");
        stats.split_once("cmdstat_evalsha:calls=").unwrap().1.split_once(',').unwrap().0.parse().unwrap()
    };
    assert_eq!(take_all(a), after(1));
    let before: usize = nodes[..3].iter().map(calls).sum();
    assert_eq!(take_all(b), after(2));
    assert!(nodes[..3].iter().map(calls).sum::<usize>() - before < CLIENTS / 2);

    // All in one direction, so that the nodes' epochs cannot undo a move.
    let logs = (0..CLIENTS).step_by(5).map(|client| format!("t:rate:api:{client}"));
    for log in logs.filter(|log| nodes[1].try_ask::<()>(&format!("EXISTS {log}")).is_ok()) {
        move_slot(nodes[0].ask(&format!("CLUSTER KEYSLOT {log}")), &nodes[1], &nodes[2]);
    }
    assert!(take_all(a) == after(3) && take_all(b) == after(4));

    a.admin::<()>("RL.BAN api 5 1h");
    let refused = take_all(&fleet.gates[2]).into_iter().enumerate().filter(|(_, (allowed, _))| *allowed == 0);
    assert_eq!(refused.map(|(client, _)| client).collect::<Vec<_>>(), [5]);
    assert!(fleet.gates.iter().all(|gate| gate.metric("weirgate_store_fallback_decisions_total") == 0.0));
}

#[test]
#[ignore = "needs a Cluster: run by scripts/interop"]
fn blocks_bans_and_rankings_span_a_cluster() {
    let nodes = cluster();
    let fleet = cluster_fleet(&nodes, API);
    let [a, b, _] = &fleet.gates;
    for client in 0..12 {
        assert_eq!(passes(a, 1, &client.to_string()), 1);
        a.admin::<()>(&format!("RL.BAN api {client} 1h"));
    }
    let rows = |command| b.admin::<Vec<redis::Value>>(command).len();
    assert_eq!(rows("RL.TOP 99 BY SHARE"), 12);
    a.admin::<()>("RL.BLOCK 127.0.0.0/8 1h");
    eventually("every replica blocks", || fleet.gates.iter().all(|gate| gate.status("GET /", &[]) == 403));
    assert_eq!(rows("RL.BANS"), 13);
    assert_eq!(b.admin::<u8>("RL.UNBLOCK 127.0.0.0/8"), 1);
    eventually("no replica blocks", || fleet.gates.iter().all(|gate| gate.status("GET /", &[]) != 403));
}

#[test]
#[ignore = "needs a Cluster: run by scripts/interop"]
fn several_policies_hold_together_on_a_cluster() {
    let nodes = cluster();
    let all = "[policy.all]\nmatch = { path = \"/\" }\nkey = \"global\"\nlimit = \"70/h\"\nconcurrent = 100\n";
    let slow =
        "[policy.slow]\nmatch = { path = \"/slow\" }\nlimit = \"1/2s\"\nmax_wait = \"1min\"\ncount_status = 200\n";
    let fleet = cluster_fleet(&nodes, &format!("{API}count_status = 200\n{all}{slow}"));
    let [a, b, _] = &fleet.gates;
    let entries = |log: &str| a.admin::<usize>(&format!("ZCARD rate:{log}"));
    let mut total = 0;
    for client in ["a", "b", "c", "d", "e"] {
        let admitted = fleet.race(client);
        total += admitted;
        assert!(admitted <= LIMIT && total <= 70);
        // What a refused request reserved in another slot is given back.
        eventually("the logs hold what was admitted", || {
            (entries(&format!("api:{client}")), entries("all:all")) == (admitted, total)
        });
    }
    eventually("the rest of the quota can be spent", || {
        total += passes(a, 1, "f");
        total >= 70
    });
    assert_eq!((total, passes(b, 5, "g")), (70, 0));

    // A wait in one slot moves the entry in the other, where it can still be given back.
    let started = Instant::now();
    assert_eq!(
        [200, 200, 500].map(|status| a.status("GET /slow", &["X-Key: h", &format!("X-Status: {status}")])),
        [200, 200, 500]
    );
    eventually("the last is given back", || entries("api:h") == 2);
    let times: Vec<(String, u64)> = a.admin("ZRANGE rate:api:h 0 -1 WITHSCORES");
    // Each node scores by when it was asked, so the entries are only roughly a window apart.
    assert!(started.elapsed().as_millis() >= 3900 && times[1].1 - times[0].1 >= 1000, "{times:?}");

    a.admin::<()>("RL.BAN api a 1h");
    a.admin::<()>("RL.OVERRIDE api b 9/h 1h");
    assert_eq!(scan(b, "rate:api:[ab]*"), ["rate:api:a", "rate:api:a:ban", "rate:api:b", "rate:api:b:override"]);
    assert!(format!("{:?}", b.admin::<redis::Value>("RL.TOP 1")).contains("70/h"));
    assert_eq!((b.admin("ZCARD rate:api:a:ban"), b.admin("RL.RESET api a")), (1, 2));
    assert!(nodes[..3].iter().all(|node| node.ask::<Vec<String>>("KEYS *").iter().all(|key| key.starts_with("t:"))));
    assert_eq!(a.metric("weirgate_store_fallback_decisions_total"), 0.0);
}

#[test]
#[ignore = "needs a Cluster: run by scripts/interop"]
fn a_failed_primary_takes_only_its_own_slots_with_it() {
    let mut nodes = cluster();
    assert!(complaint(&nodes[0].section()).contains("redis+cluster://"));
    let holder = |log: &str| nodes[0].ask::<usize>(&format!("CLUSTER KEYSLOT t:{log}")) * 3 / 16384;
    let clients_on = |node| {
        let clients = (0..).map(|number| format!("c{number}"));
        clients.filter(|client| holder(&format!("rate:api:{client}")) == node).take(4).collect::<Vec<_>>()
    };
    let clients = [0, 1, 2].map(clients_on);
    // A second policy for `/both`, whose one log is on the primary that is killed.
    let other = (0..).map(|number| format!("p{number}")).find(|it| holder(&format!("rate:{it}:all")) == 2).unwrap();
    let policies = format!("{API}[policy.{other}]\nmatch = {{ path = '/both' }}\nkey = 'global'\nlimit = '1000/h'\n");
    let fleet = cluster_fleet(&nodes, &policies);
    let stored = |log: &str| fleet.gates[0].admin::<usize>(&format!("ZCARD rate:{log}"));
    let in_turn = |request: &str, client: &str| -> usize {
        fleet.gates.iter().map(|gate| gate.passes(30, request, &[&format!("X-Key: {client}")])).sum()
    };

    nodes[1].signal(Signal::STOP);
    assert_eq!((in_turn("GET /", &clients[1][0]), fleet.race(&clients[2][0])), (3 * LIMIT, LIMIT));
    nodes[1].signal(Signal::CONT);
    wait_until_whole(&nodes);
    fleet.wait_until_shared(true);
    eventually("it has what it missed", || stored(&format!("api:{}", clients[1][0])) == 3 * LIMIT);

    nodes[2].kill();
    assert_eq!((in_turn("GET /", &clients[2][1]), fleet.race(&clients[0][1])), (3 * LIMIT, LIMIT));
    assert_eq!(in_turn("GET /both", &clients[1][1]), LIMIT);
    let late = replica(&(policies + &cluster_section(&nodes)), &fleet.origin);
    late.wait_for_log("limits are shared");
    assert_eq!([&clients[1][1], &clients[2][2]].map(|client| passes(&late, 30, client)), [0, LIMIT]);
    nodes[2].revive();
    fleet.wait_until_shared(true);
    let logs = [&clients[2][0], &clients[2][1], &clients[2][2]].map(|client| format!("api:{client}"));
    eventually("it has all again", || logs.each_ref().map(|log| stored(log)) == [LIMIT, 3 * LIMIT, LIMIT]);
    eventually("and the other part of each request", || stored(&format!("{other}:all")) == LIMIT);
}

#[test]
#[ignore = "needs a server with TLS: run by scripts/interop"]
fn tls_checks_the_server_and_presents_a_certificate() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, pem: String| {
        std::fs::write(folder.path().join(name), pem).unwrap();
        format!("{:?}", folder.path().join(name))
    };
    let [authority, stranger] = [(); 2].map(|()| {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(rcgen::DnType::CommonName, "authority");
        CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
    });
    let key = KeyPair::generate().unwrap();
    let cert = CertificateParams::new(["127.0.0.1".into()]).unwrap().signed_by(&key, &authority).unwrap();
    let (ca, cert, key) = (write("ca", authority.pem()), write("cert", cert.pem()), write("key", key.serialize_pem()));
    let port = free_port();
    let redis =
        Redis::with(&format!("tls-port {port}\ntls-cert-file {cert}\ntls-key-file {key}\ntls-ca-cert-file {ca}"), &[]);
    let store = section(&format!("rediss://127.0.0.1:{port}/2"));
    let settings = |ca: &str| format!("{API}{store}ca_file = {ca}\ncert_file = {cert}\nkey_file = {key}");
    assert_eq!(Fleet::start(&settings(&ca)).race("a"), LIMIT);
    // The log, and the clock.
    assert!(redis.ask::<String>("INFO keyspace").contains("db2:keys=2"));
    assert!(complaint(&format!("{store}ca_file = {}", write("stranger", stranger.pem()))).contains("not trusted"));
    assert!(complaint(&section(&format!("redis://127.0.0.1:{port}"))).contains("needs TLS"));
}
