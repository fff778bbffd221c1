//! Passwords, limits and wrong peers.

use weirgate::admin::Settings;

use crate::harness::{Port, encode};

fn with_password() -> Port {
    Port::with(Settings { password: Some("sesame".into()), ..Settings::default() })
}

#[test]
fn nothing_runs_before_the_password() {
    with_password().connect().expect(
        "ZADD a 1 x => -NOAUTH Authentication required.
         MULTI => -NOAUTH*
         HELLO 3 => -NOAUTH HELLO must be called*
         AUTH sesam => -WRONGPASS*
         AUTH root sesame => -WRONGPASS*
         HELLO 3 AUTH default wrong => -WRONGPASS*
         HELLO 3 AUTH default sesame => [server redis version 8.8.0 proto :3*
         ZINCRBY a 1 x => ,1
         RESET => RESET
         ZCARD a => -NOAUTH*
         AUTH sesame => OK
         ZSCORE a x => 1",
    );
}

#[test]
fn a_stranger_gets_small_limits_until_it_authenticates() {
    let port = with_password();
    for (claim, cause) in [("*11\r\n", "multibulk"), ("*1\r\n$20000\r\n", "bulk")] {
        let mut peer = port.connect();
        peer.write(claim);
        assert!(peer.rest().starts_with(&format!("-ERR Protocol error: unauthenticated {cause} length")));
    }
    let mut peer = port.connect();
    peer.write([encode(&["AUTH", "sesame"]), encode(&["ZADD", "a", "1", &"x".repeat(100_000)])].concat());
    assert_eq!([peer.read().to_string(), peer.read().to_string()], ["OK", ":1"]);
}

#[test]
fn malformed_input_gets_its_cause_and_a_close() {
    let port = Port::start();
    let long_line = "a".repeat(70_000);
    let cases = [
        ("*x\r\n", "invalid multibulk length"),
        ("*99999999\r\n", "invalid multibulk length (the limit is 4194304 arguments)"),
        ("*1\r\n$-1\r\n", "invalid bulk length"),
        ("*1\r\n$9999999999\r\n", "invalid bulk length (the limit is 67108864 bytes)"),
        ("*1\r\n:1\r\n", "expected '$', got ':'"),
        ("*1\r\n$1\r\nabc\r\n", "a bulk string is longer than its stated length"),
        ("ECHO \"a\r\n", "unbalanced quotes in request"),
        (&long_line, "too big inline request (the limit is 65536 bytes)"),
    ];
    for (input, cause) in cases {
        let mut peer = port.connect();
        peer.write(format!("PING\r\n\r\n*0\r\n{input}"));
        assert_eq!(peer.rest(), format!("+PONG\r\n-ERR Protocol error: {cause}\r\n"));
    }
}

#[test]
fn nothing_in_an_http_request_runs() {
    let port = Port::start();
    port.admit("/", 0, 1);
    for start in ["POST / HTTP/1.1", "GET /x HTTP/1.0", "DEL / HTTP/1.1", "PRI * HTTP/2.0", "\r\nHost: x"] {
        let mut peer = port.connect();
        peer.write(format!("{start}\r\n\r\nFLUSHALL\r\n"));
        assert_eq!(peer.rest(), "");
    }
    port.connect().expect("DBSIZE => :1");
}

#[test]
fn a_read_only_port_refuses_every_way_of_writing() {
    let port = Port::with(Settings { read_only: true, ..Settings::default() });
    port.admit("a", 0, 1);
    port.connect().expect(
        "DEL a => -READONLY*
         FLUSHALL => -READONLY*
         BZPOPMIN a 0 => -READONLY*
         EVAL \"return redis.call('del', 'a')\" 1 a => -READONLY*
         MULTI => OK
         EXPIRE a 0 => -READONLY*
         EXEC => -EXECABORT*
         EVAL \"return redis.call('zcard', 'a')\" 1 a => :1",
    );
}

#[test]
fn operators_sets_stay_within_half_of_max_memory() {
    let port = Port::start();
    port.keyspace.set_max_memory(1 << 20);
    let mut peer = port.connect();
    let refusal = (0..).map(|number| peer.ask(&format!("ZADD a {number} member:{number}"))).find(|reply| reply != ":1");
    assert!(refusal.unwrap().starts_with("-OOM command not allowed"));
    assert!((300_000..=512 << 10).contains(&port.keyspace.operator_memory()), "{}", port.keyspace.operator_memory());
    port.admit("rate:api:big", 0, 20_000);
    peer.expect(
        "COPY a b => -OOM*
         ZUNIONSTORE b 1 a => -OOM*
         ZRANGESTORE b a 0 -1 => -OOM*
         RENAME rate:api:big b => -OOM*
         ZADD rate:api:1:ban 1 x => :1
         ZPOPMIN a => [member:0 0]
         DEL a => :1
         ZADD a 1 x => :1",
    );
}

#[test]
fn a_reply_that_is_too_long_is_an_error_and_the_connection_goes_on() {
    let port = Port::start();
    let mut peer = port.connect();
    peer.call(&["ZADD", "a", "1", &"x".repeat(1 << 20)]);
    peer.expect(
        "ZRANDMEMBER a -9000000000000000000 => -ERR the reply would be over 256 MiB*
         ZRANDMEMBER a -300 => -ERR the reply would be over 256 MiB*
         ZCARD a => :1",
    );
}

#[test]
fn a_pipeline_may_be_sent_whole_before_any_reply_is_read() {
    let port = Port::start();
    let mut peer = port.connect();
    let message = "x".repeat(1 << 20);
    (0..80).for_each(|_| peer.write(encode(&["ECHO", &message])));
    (0..80).for_each(|_| assert_eq!(peer.read().text.len(), message.len()));
}

#[test]
fn a_command_may_arrive_a_byte_at_a_time() {
    let port = Port::start();
    let mut peer = port.connect();
    for byte in [encode(&["ZADD", "a", "1", "x\r\n"]), b"zscore a \"x\\r\\n\"\n".into()].concat() {
        peer.write([byte]);
        // A round trip on another connection lets the port read that byte alone.
        port.connect().expect("PING => PONG");
    }
    assert_eq!([peer.read().to_string(), peer.read().to_string()], [":1", "1"]);
}

#[test]
fn connections_past_the_limit_are_told_so() {
    let most = weirgate::net::Descriptors::of_process().admin();
    let port = Port::start();
    let mut peers: Vec<_> = (0..most).map(|_| port.connect()).collect();
    peers[most - 1].expect("PING => PONG");
    assert_eq!(port.connect().rest(), "-ERR max number of clients reached\r\n");
}

#[test]
fn no_arguments_crash_a_command() {
    let port = Port::start();
    let mut peer = port.connect();
    let mut rng = fastrand::Rng::with_seed(1);
    let words: Vec<_> = "a rate:a:1 rate:a:2 0 1 2 -1 9223372036854775807 -9223372036854775807 - ( count limit min"
        .split(' ')
        .collect();
    let names = peer.call(&["COMMAND", "LIST"]).items;
    let is_safe = |name: &&str| !name.starts_with('b') && !["quit", "multi"].contains(name);
    for name in names.iter().map(|name| name.text.as_str()).filter(is_safe) {
        peer.expect("ZADD a 1 a 2 0 => :*\nZADD rate:a:1 1 a => :*");
        for _ in 0..100 {
            let args = (0..rng.usize(0..7)).map(|_| words[rng.usize(..words.len())]).collect::<Vec<_>>();
            peer.call(&name.split('|').chain(args).collect::<Vec<_>>());
        }
    }
}

/// Only Linux has more than one loopback address.
#[cfg(target_os = "linux")]
fn connect_from(last_byte: u8, gate: &crate::common::Gate) -> crate::common::Wire {
    let address = |text: &str| text.parse::<std::net::SocketAddr>().unwrap().into();
    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    socket.bind(&address(&format!("127.0.0.{last_byte}:0"))).unwrap();
    socket.connect(&address(&gate.admin)).unwrap();
    crate::common::Wire::tcp(socket.into())
}

#[cfg(target_os = "linux")]
#[test]
fn input_has_one_bound_and_an_address_gets_only_a_share() {
    use crate::common::{eventually, start};

    let (gate, _origin) = start("policy.all.limit = '1/h'");
    let held_mib = || gate.metric("weirgate_admin_input_bytes") as usize >> 20;
    let command = encode(&["EXISTS", &"x".repeat(50 << 20)]);
    let send_from = |last_byte: u8, bytes: &[u8]| {
        let mut wire = connect_from(last_byte, &gate);
        wire.write(bytes);
        wire
    };
    let is_refused = |last_byte: u8, mib: usize| {
        let line = send_from(last_byte, &command[..mib << 20]).line().unwrap();
        line.starts_with("-ERR admin connections have sent too much")
    };
    let all_but_the_end = command.strip_suffix(b"\r\n").unwrap();
    let mut partial: Vec<_> = (0..5).map(|_| send_from(2, all_but_the_end)).collect();
    let transaction = send_from(2, &[b"MULTI\r\n", &command[..]].concat());
    eventually("partial and queued commands are counted", || held_mib() == 300);
    assert!(is_refused(2, 21));
    assert_eq!(send_from(2, b"ZCARD a\r\n").line().unwrap(), ":0");

    let neighbour = send_from(3, all_but_the_end);
    eventually("another address has room", || held_mib() == 350);
    assert!(is_refused(4, 35));
    assert_eq!(gate.metric("weirgate_admin_input_refused_total"), 2.0);
    gate.wait_for_log("have sent too much");

    partial.iter_mut().for_each(|wire| assert_eq!(wire.write("\r\n").line().unwrap(), ":0"));
    drop((transaction, neighbour));
    eventually("the input is freed", || gate.metric("weirgate_admin_input_bytes") == 0.0);
    assert_eq!(send_from(2, &command).line().unwrap(), ":0");
}

#[cfg(target_os = "linux")]
#[test]
fn unread_replies_have_one_bound_and_an_address_gets_only_a_share() {
    use crate::common::{eventually, start};

    let (gate, _origin) = start("policy.all.limit = '1/h'");
    let ask_from = |last: u8, command: &str| {
        let mut wire = connect_from(last, &gate);
        (wire.write(format!("{command}\r\n")).line().unwrap(), wire)
    };
    let _: u32 = gate.admin(&format!("ZADD a 1 {}", "x".repeat(1 << 20)));
    let large = "ZRANDMEMBER a -50";
    let mut idlers: Vec<_> = (0..24).map(|_| ask_from(2, large)).collect();
    assert_eq!(idlers.iter().filter(|(line, _)| line == "*50").count(), 6);
    assert!(idlers[23].0.starts_with("-ERR admin connections have left too many replies unread"));
    assert_eq!(idlers[23].1.write("ZCARD a\r\n").line().unwrap(), ":1");

    let neighbour = ask_from(3, large);
    assert_eq!(neighbour.0, "*50");
    assert!(ask_from(4, large).0.starts_with("-ERR admin connections"));
    assert_eq!(gate.metric("weirgate_admin_replies_refused_total"), 19.0);
    assert_eq!(gate.metric("weirgate_admin_unread_bytes") as usize >> 20, 350);
    gate.wait_for_log("left too much unread");

    drop((idlers, neighbour));
    eventually("the replies are freed", || gate.metric("weirgate_admin_unread_bytes") == 0.0);
    assert_eq!(ask_from(2, large).0, "*50");
}

#[test]
fn a_pattern_that_would_take_long_is_refused_and_a_long_one_that_would_not_is_answered() {
    let port = Port::start();
    let mut peer = port.connect();
    let name = "a".repeat(200_000);
    peer.call(&["ZADD", &name, "1", &name]);
    for costly in [format!("*{}b", "a".repeat(100_000)), format!("*[{}]", "b".repeat(100_000))] {
        let commands: [&[&str]; 3] =
            [&["KEYS", &costly], &["SCAN", "0", "MATCH", &costly], &["ZSCAN", &name, "0", "MATCH", &costly]];
        for command in commands {
            assert!(peer.call(command).text.starts_with("ERR the pattern takes too long"), "{}", command[0]);
        }
        assert!(peer.call(&["CONFIG", "GET", &costly]).items.is_empty());
    }
    assert_eq!(peer.call(&["KEYS", &format!("{}*", &name[..100_000])]).items.len(), 1);
    assert_eq!(peer.call(&["KEYS", "*[b-z0-9]*a"]).items.len(), 0);
}
