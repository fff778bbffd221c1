//! Three replicas on one store, and load to put on them while the store is upset.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use redis::{FromRedisValue, RedisResult};

use crate::common::{Gate, Origin, Redis, eventually, weirgate};

pub const LIMIT: usize = 20;
pub const API: &str = "[policy.api]\nkey = \"header:X-Key\"\nhash_key = false\nlimit = \"20/h\"\n";
const MOST_REQUESTS: usize = 200_000;

/// A `[store]` section whose timeout a frozen server reaches soon, and a busy machine does not. `STORE_TIMEOUT` sets it.
pub fn section(url: &str) -> String {
    let timeout = std::env::var("STORE_TIMEOUT").unwrap_or("1500ms".into());
    format!("\n[store]\nurl = \"{url}\"\nprefix = \"t:\"\ntimeout = \"{timeout}\"\n")
}

pub fn replica(settings: &str, origin: &Origin) -> Gate {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("weirgate.toml");
    std::fs::write(&file, format!("threads = 2\n{settings}")).unwrap();
    let mut command = std::env::var_os("WEIRGATE").map_or_else(weirgate, Command::new);
    command.arg("--config").arg(file).args(["--listen", "127.0.0.1:0", "--upstream", &origin.address]);
    Gate::spawn(command, folder.into())
}

/// What a start with these settings fails with. `check --store` must say the same.
#[track_caller]
pub fn complaint(settings: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("weirgate.toml");
    std::fs::write(&file, format!("upstream = '127.0.0.1:1'\nlisten = '127.0.0.1:0'\n{API}{settings}")).unwrap();
    let ports = ["--admin", "none", "--metrics", "none"];
    let [checked, started] = [&["check", "--store"][..], &ports].map(|arguments| {
        let output = weirgate().args(arguments).arg("--config").arg(&file).output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(1) && said.contains("cannot be used"), "{settings}: {said}");
        said.lines().last().unwrap().to_owned()
    });
    assert_eq!(checked, started);
    started
}

/// One command on the admin port, in RESP3.
pub fn try_admin<T: FromRedisValue>(gate: &Gate, command: &str) -> RedisResult<T> {
    let mut connection = redis::Client::open(format!("redis://{}/?protocol=resp3", gate.admin))?.get_connection()?;
    redis::Cmd::new().arg(command.split(' ').collect::<Vec<_>>()).query(&mut connection)
}

#[track_caller]
pub fn refusal(gate: &Gate, command: &str) -> String {
    let error = try_admin::<redis::Value>(gate, command).and_then(redis::Value::extract_error).expect_err(command);
    format!("{} {}", error.code().unwrap(), error.detail().unwrap())
}

pub fn scan(gate: &Gate, pattern: &str) -> Vec<String> {
    let (mut cursor, mut keys) = (0, std::collections::BTreeSet::new());
    loop {
        let (next, found): (u64, Vec<String>) = gate.admin(&format!("SCAN {cursor} MATCH {pattern}"));
        keys.extend(found);
        if next == 0 {
            return keys.into_iter().collect();
        }
        cursor = next;
    }
}

pub fn passes(gate: &Gate, count: usize, client: &str) -> usize {
    gate.passes(count, "GET /", &[&format!("X-Key: {client}")])
}

pub struct Fleet {
    pub gates: [Gate; 3],
    pub origin: Origin,
}

impl Fleet {
    pub fn on(redis: &Redis, policies: &str) -> Self {
        Self::start(&(policies.to_owned() + &redis.section()))
    }

    pub fn start(settings: &str) -> Self {
        let origin = Origin::echo();
        let fleet = Self { gates: [(); 3].map(|()| replica(settings, &origin)), origin };
        fleet.wait_until_shared(true);
        fleet
    }

    #[track_caller]
    pub fn wait_until_shared(&self, shared: bool) {
        let agrees = |gate: &Gate| (gate.metric("weirgate_store_up") == 1.0) == shared;
        eventually(&format!("every replica has store_up {shared}"), || self.gates.iter().all(agrees));
    }

    /// How many pass of 240 requests, sent on 24 connections to all replicas at once.
    pub fn race(&self, client: &str) -> usize {
        thread::scope(|scope| {
            let senders: Vec<_> =
                self.gates.iter().cycle().take(24).map(|gate| scope.spawn(|| passes(gate, 10, client))).collect();
            senders.into_iter().map(|sender| sender.join().unwrap()).sum()
        })
    }

    /// Runs `upset` under load. It gets a function that waits for some more traffic, and ends with the store back.
    /// The policy must be [`API`].
    pub fn survive(&self, name: &str, upset: impl FnOnce(&dyn Fn())) {
        let (sent, stop, spent) = (AtomicUsize::new(0), AtomicBool::new(false), format!("{name}-spent"));
        assert_eq!(self.race(&spent), LIMIT);
        let send = |gate: &Gate| {
            let (mut wire, mut admitted, mut longest) = (gate.connect(), Vec::new(), Duration::ZERO);
            while !stop.load(SeqCst) && sent.load(SeqCst) < MOST_REQUESTS {
                // Each client sends four times its limit, spread over the replicas.
                let (client, asked) = (format!("{name}-{}", sent.fetch_add(1, SeqCst) / (4 * LIMIT)), Instant::now());
                let status = wire.ask("GET /", &[&format!("X-Key: {client}")], b"").status();
                longest = longest.max(asked.elapsed());
                assert!(matches!(status, 200 | 429), "{status}");
                admitted.extend((status == 200).then_some(client));
                thread::sleep(Duration::from_millis(4));
            }
            (admitted, longest)
        };
        let traffic = || {
            let goal = sent.load(SeqCst) + 12 * LIMIT;
            eventually("requests are answered", || sent.load(SeqCst) >= goal);
        };
        let (mut admitted, mut longest) = (BTreeMap::<String, usize>::new(), Duration::ZERO);
        let recovery = thread::scope(|scope| {
            let senders: Vec<_> = self.gates.iter().cycle().take(6).map(|gate| scope.spawn(|| send(gate))).collect();
            let stopper = Stopper(&stop);
            traffic();
            upset(&traffic);
            let back = Instant::now();
            self.wait_until_shared(true);
            let recovery = back.elapsed();
            traffic();
            drop(stopper);
            for (clients, wait) in senders.into_iter().map(|sender| sender.join().unwrap()) {
                clients.into_iter().for_each(|client| *admitted.entry(client).or_default() += 1);
                longest = longest.max(wait);
            }
            recovery
        });
        let most = admitted.values().max().unwrap();
        assert!(*most <= self.gates.len() * LIMIT, "{admitted:?}");
        for (client, count) in admitted.iter().chain([(&spent, &LIMIT)]) {
            let stored = || try_admin(&self.gates[0], &format!("ZCARD rate:api:{client}")).ok();
            eventually(&format!("the store has {client}'s {count} requests, once each"), || stored() == Some(*count));
        }
        assert_eq!((self.race(&spent), self.race(&format!("{name}-fresh"))), (0, LIMIT));
        let (sent, outages) = (sent.load(SeqCst), self.gates[0].metric("weirgate_store_outages_total"));
        println!(
            "{name}: {sent} requests, longest wait {longest:.0?}, at most {most} of {LIMIT} admitted, \
             shared again after {recovery:.0?}, {outages} outages so far"
        );
    }
}

/// Ends the load even if the test fails.
struct Stopper<'a>(&'a AtomicBool);

impl Drop for Stopper<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}
