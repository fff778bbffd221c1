//! Clients that wait, and transactions that watch.

use crate::harness::{Peer, Port, START};

fn blocked(port: &Port, control: &mut Peer, commands: &[&str]) -> Vec<Peer> {
    let block = |(index, command): (usize, &&str)| {
        let mut peer = port.connect();
        peer.send(command);
        control.await_blocked(index + 1);
        peer
    };
    commands.iter().enumerate().map(block).collect()
}

#[test]
fn waiters_are_served_in_order_and_before_the_writers_next_command() {
    let port = Port::start();
    let mut writer = port.connect();
    let waiters = blocked(&port, &mut writer, &["BZPOPMIN x q q 0", "BZMPOP 0 2 q x MAX COUNT 2", "BZPOPMAX q 0"]);
    writer.send("ZADD q 1 a 2 b 3 c 4 d\r\nZPOPMIN q");
    assert_eq!([writer.read().to_string(), writer.read().to_string()], [":4", "[]"]);
    let replies: Vec<_> = waiters.into_iter().map(|mut waiter| waiter.read().to_string()).collect();
    assert_eq!(replies, ["[q a 1]", "[q [[d 4] [c 3]]]", "[q b 2]"]);
    writer.await_blocked(0);
}

#[test]
fn any_write_wakes_a_waiter() {
    let port = Port::start();
    let mut writer = port.connect();
    let writes = ["ZUNIONSTORE q 1 s", "COPY s q", "RENAME s q", "EVAL \"redis.call('zadd','q',1,'a')\" 1 q"];
    for write in writes {
        writer.ask("ZADD s 1 a");
        let mut waiters = blocked(&port, &mut writer, &["BZPOPMIN q 0"]);
        writer.ask(write);
        assert_eq!(waiters[0].read().to_string(), "[q a 1]", "{write}");
    }
    let mut waiters = blocked(&port, &mut writer, &["BZPOPMIN rate:api:1 0"]);
    let id = port.admit("rate:api:1", 0, 1);
    assert_eq!(waiters[0].read().to_string(), format!("[rate:api:1 {id} {START}]"));
}

#[test]
fn a_waiter_sees_only_the_end_of_a_transaction_and_then_goes_on() {
    let port = Port::start();
    let mut writer = port.connect();
    let mut waiters = blocked(&port, &mut writer, &["BZPOPMIN q 0\r\nPING"]);
    writer.expect("MULTI => OK\nZADD q 1 gone => QUEUED\nDEL q => QUEUED\nEXEC => [:1 :1]\nZADD q 2 kept => :1");
    assert_eq!([waiters[0].read().to_string(), waiters[0].read().to_string()], ["[q kept 2]", "PONG"]);
    writer.expect("BZPOPMIN q 0.001 => nil");
}

#[test]
fn a_waiter_that_has_left_takes_nothing() {
    let port = Port::start();
    let mut writer = port.connect();
    for round in 1..=50 {
        let waiters = blocked(&port, &mut writer, &["BZPOPMIN q 0"]);
        // Keeps the port busy, so that it meets the write before it has run the waiter's task.
        writer.send("EVAL \"for i = 1, 20000 do end\" 0");
        drop(waiters);
        writer.send("ZADD q 1 job\r\nZREM q job");
        assert_eq!([(); 3].map(|()| writer.read().to_string()), ["nil", ":1", ":1"], "round {round}");
    }
}

#[test]
fn exec_fails_after_the_limiter_writes_or_the_key_expires() {
    let port = Port::start();
    let mut peer = port.connect();
    peer.expect("WATCH rate:api:1 => OK");
    port.admit("rate:api:1", 0, 1);
    peer.expect(
        "MULTI => OK\nDEL rate:api:1 => QUEUED\nEXEC => nil\nPEXPIRE rate:api:1 5 => :1\nWATCH rate:api:1 => OK",
    );
    port.keyspace.clock().advance_to(START + 10);
    peer.expect("MULTI => OK\nEXEC => nil\nWATCH rate:api:1 => OK");
    port.keyspace.sweep(weirgate::keyspace::Shards::ALL);
    peer.expect("MULTI => OK\nEXEC => []");
}
