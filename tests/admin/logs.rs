//! The port on the limiter's live logs.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use crate::harness::{Port, START};

#[test]
fn a_log_is_an_ordinary_sorted_set_and_is_compact_again_once_emptied() {
    let port = Port::start();
    let id = port.admit("rate:api:1", 0, 3);
    let mut peer = port.connect();
    peer.expect(&format!(
        "ZRANGE rate:api:1 0 0 WITHSCORES => [{id} {START}]
         OBJECT ENCODING rate:api:1 => log
         ZADD rate:api:1 5 odd => :1
         OBJECT ENCODING rate:api:1 => listpack
         ZRANK rate:api:1 {id} => :1
         ZREMRANGEBYSCORE rate:api:1 -inf +inf => :4"
    ));
    port.admit("rate:api:1", 0, 1);
    peer.expect("OBJECT ENCODING rate:api:1 => log");
}

#[test]
fn heavy_work_on_a_copy_keeps_what_the_limiter_adds_meanwhile() {
    let port = Port::start();
    port.admit("rate:api:1", 0, 25_000);
    let mut peer = port.connect();
    let is_done = AtomicBool::new(false);
    let admitted = thread::scope(|scope| {
        let limiter = scope.spawn(|| {
            let admit = |count: u32| {
                port.admit_after(u64::from(count % 2) * 500, "rate:api:1", (1 << 20) + u128::from(count), 1);
                thread::sleep(std::time::Duration::from_micros(200));
            };
            (0..).take_while(|_| !is_done.load(Relaxed)).map(admit).count()
        });
        let replies = ["ZUNIONSTORE rate:api:1 1 rate:api:1", "ZADD rate:api:1 1 odd"].map(|line| peer.ask(line));
        is_done.store(true, Relaxed);
        assert_eq!(replies[1], ":1");
        limiter.join().unwrap()
    });
    assert_eq!(peer.ask("ZCARD rate:api:1"), format!(":{}", 25_001 + admitted));
}

#[test]
fn a_heavy_transaction_sees_its_own_writes() {
    let port = Port::start();
    port.admit("rate:api:1", 0, 25_000);
    port.connect().expect(
        "MULTI => OK
         ZINTERCARD 1 rate:api:1 => QUEUED
         RENAME rate:api:1 rate:api:2 => QUEUED
         PEXPIRE rate:api:2 5000 => QUEUED
         ZCARD rate:api:2 => QUEUED
         KEYS * => QUEUED
         ZPOPMIN rate:api:1 => QUEUED
         EXEC => [:25000 OK :1 :25000 [rate:api:2] []]
         PTTL rate:api:2 => :5000",
    );
}

#[test]
fn scan_sees_every_key_that_stays_in_steps_of_count() {
    let port = Port::start();
    let mut peer = port.connect();
    let name =
        |kind: &str, number: u32| format!("{}{kind}{number}", if number.is_multiple_of(4) { "" } else { "rate:api:" });
    (0..600).for_each(|number| ["gone", "kept"].iter().for_each(|kind| _ = port.admit(&name(kind, number), 0, 1)));
    let mut cursor = "0".to_owned();
    let mut seen = HashSet::new();
    for step in 0.. {
        let reply = peer.call(&["SCAN", &cursor, "COUNT", "7"]);
        assert!(reply.items[1].items.len() <= 7);
        seen.extend(reply.items[1].items.iter().map(|key| key.text.clone()));
        cursor.clone_from(&reply.items[0].text);
        if cursor == "0" {
            break;
        }
        (0..4).for_each(|extra| _ = peer.call(&["DEL", &name("gone", step * 4 + extra)]));
        port.admit(&name("new", step), 0, 1);
    }
    assert_eq!((0..600).find(|number| !seen.contains(&name("kept", *number))), None);
}

#[test]
fn random_members_are_distinct_and_cover_the_set() {
    let port = Port::start();
    port.admit("rate:api:1", 0, 10);
    let mut peer = port.connect();
    let mut seen = HashSet::new();
    for _ in 0..200 {
        let picked = peer.call(&["ZRANDMEMBER", "rate:api:1", "4"]).items;
        assert_eq!(picked.iter().map(|member| &member.text).collect::<HashSet<_>>().len(), 4);
        seen.insert(picked[0].text.clone());
    }
    assert_eq!(seen.len(), 10);
}
