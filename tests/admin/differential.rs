//! The same commands to the port and to real Redis must get the same replies.

use std::collections::BTreeSet;

use fastrand::Rng;

use crate::common::Redis;
use crate::generator::{Generator, Words};
use crate::harness::{Frame, Peer, Port, encode};

/// Evens out what Redis itself leaves open: the order of a scan or of `KEYS`, and which members chance picks.
fn normalise(command: &Words, reply: &mut Frame) {
    match &command[0][..] {
        _ if reply.kind == '-' => {}
        b"KEYS" => reply.items.sort(),
        b"ZRANDMEMBER" if reply.kind == '$' => reply.text.clear(),
        b"ZRANDMEMBER" => {
            reply.items.iter_mut().for_each(|item| (item.text, item.items) = (item.items.len().to_string(), vec![]))
        }
        b"ZSCAN" if reply.kind == '*' => {
            let mut pairs: Vec<_> = reply.items[1].items.chunks(2).map(<[_]>::to_vec).collect();
            pairs.sort();
            pairs.iter_mut().for_each(|pair| pair[1].text = (pair[1].text.parse::<f64>().unwrap() + 0.0).to_string());
            reply.items[1].items = pairs.concat();
        }
        _ => {}
    }
}

/// Redis prints `-0`, and may end a long double in other digits, or more of them than it needs.
fn is_same(ours: &Frame, theirs: &Frame) -> bool {
    let is_same_double = || {
        let a = &ours.text;
        let b = &theirs.text;
        let digits = |text: &str| text.split('e').next().unwrap().replace(['-', '.'], "").trim_matches('0').len();
        let is_laid_out_alike = a.len() == b.len() || digits(a) < digits(b);
        a.parse::<f64>().is_ok_and(|a| b.parse() == Ok(a)) && (b == "-0" || (digits(b) >= 16 && is_laid_out_alike))
    };
    ours.kind == theirs.kind
        && (ours.text == theirs.text || ("$,".contains(ours.kind) && is_same_double()))
        && ours.items.len() == theirs.items.len()
        && ours.items.iter().zip(&theirs.items).all(|(ours, theirs)| is_same(ours, theirs))
}

/// Sends the commands as one pipeline.
fn replies(peer: &mut Peer, commands: &[Words]) -> Vec<Frame> {
    peer.write(commands.iter().flat_map(|command| encode(command)).collect::<Vec<_>>());
    let mut replies = Vec::new();
    let mut queued = Vec::new();
    for command in commands {
        let mut reply = peer.read();
        if reply.kind == '+' && reply.text == "QUEUED" {
            queued.push(command);
        } else if command[0] == b"EXEC" || command[0] == b"DISCARD" {
            queued.drain(..).zip(&mut reply.items).for_each(|(command, reply)| normalise(command, reply));
        } else {
            normalise(command, &mut reply);
        }
        replies.push(reply);
    }
    replies
}

/// Describes the first command whose replies differ.
fn first_difference(ours: &mut Peer, theirs: &mut Peer, commands: &[Words]) -> Option<String> {
    let mut pairs = replies(ours, commands).into_iter().zip(replies(theirs, commands)).enumerate();
    let (at, (ours, theirs)) = pairs.find(|(_, (ours, theirs))| !is_same(ours, theirs))?;
    let from = if commands[at][0] == b"EXEC" { at - 3 } else { at };
    let show = |command: &Words| command.iter().map(|word| format!("\"{}\" ", word.escape_ascii())).collect::<String>();
    let transcript = commands[from..=at].iter().map(show).collect::<Vec<_>>().join("\n");
    Some(format!("{transcript}\n  ours  {}{ours}\n  Redis {}{theirs}", ours.kind, theirs.kind))
}

fn in_both_protocols(mut test: impl FnMut(&mut Peer, &mut Peer, u64)) {
    for protocol in [2, 3] {
        let port = Port::start();
        let redis = Redis::with("databases 1", &[]);
        let mut ours = port.connect();
        let mut theirs = Peer::connect(&redis.folder.path().join("socket"));
        assert!(theirs.ask("INFO server").contains("redis_version:8.8."), "these replies are Redis 8.8's");
        [&mut ours, &mut theirs].into_iter().for_each(|peer| _ = peer.ask(&format!("HELLO {protocol}")));
        test(&mut ours, &mut theirs, protocol);
    }
}

/// `DIFFERENTIAL_COMMANDS=1000000` makes it the long run, and `DIFFERENTIAL_SEED` another one.
#[test]
#[ignore = "needs redis-server 8.8"]
fn random_commands_get_redis_replies() {
    let setting = |name, default| std::env::var(name).map_or(default, |text: String| text.parse::<u64>().unwrap());
    let total = setting("DIFFERENTIAL_COMMANDS", 40_000);
    let seed = setting("DIFFERENTIAL_SEED", 1);
    let mut differences = Vec::new();
    in_both_protocols(|ours, theirs, protocol| {
        let mut generator = Generator(Rng::with_seed(seed * 10 + protocol));
        let mut sent = 0;
        let mut encodings = BTreeSet::new();
        while sent < total / 2 && differences.len() < 10 {
            let commands: Vec<_> = (0..50).flat_map(|_| generator.next()).collect();
            if let Some(difference) = first_difference(ours, theirs, &commands) {
                differences.push(format!("seed {seed}, RESP{protocol}, after {sent}:\n{difference}"));
                [&mut *ours, &mut *theirs].into_iter().for_each(|peer| _ = peer.ask("FLUSHALL"));
            }
            sent += commands.len() as u64;
            encodings.insert(ours.ask("OBJECT ENCODING rate:api:1"));
        }
        assert!(differences.len() == 10 || ["log", "skiplist"].iter().all(|name| encodings.contains(*name)));
    });
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

/// One inline command a line.
fn compare_lines(lines: &str) {
    in_both_protocols(|ours, theirs, protocol| {
        for line in lines.lines().filter(|line| !line.is_empty()) {
            let [ours, theirs] = [&mut *ours, &mut *theirs].map(|peer| {
                peer.send(line);
                peer.read()
            });
            assert!(is_same(&ours, &theirs), "RESP{protocol}: {line}\n  ours  {ours:?}\n  Redis {theirs:?}");
        }
    });
}

#[test]
#[ignore = "needs redis-server 8.8"]
fn corner_cases_get_redis_replies() {
    compare_lines(include_str!("corners.txt"));
}

#[test]
#[ignore = "needs redis-server 8.8"]
fn scripts_get_redis_replies() {
    compare_lines(include_str!("scripts.txt"));
}

#[test]
#[ignore = "needs redis-server 8.8"]
fn string_patterns_work_as_luas_own() {
    const SCRIPT: &str = "local s, p, out = ARGV[1], ARGV[2], {}
        local function try(f, ...) local r = {pcall(f, ...)}; out[#out + 1] = r[1] and r or 'failed' end
        try(string.find, s, p, ARGV[3]); try(string.match, s, p); try(string.gsub, s, p, '<%0%1%%>')
        try(string.gsub, s, p, {a = 'A', b = false}, 2); try(string.gsub, s, p, function(x) return x .. '!' end)
        try(function() local all = {}; for a, b in s:gmatch(p) do all[#all + 1] = {a, b} end; return all end)
        return out";
    let pieces =
        "a b 1 . %a %d %W %s [ab] [^a] [a-c1] []] [%d-] (a) (.-) (%w+) () %b() %f[%a] %1 %( ^ $ * + - ? (b*) .) % [";
    let pieces: Vec<_> = pieces.split(' ').collect();
    in_both_protocols(|ours, theirs, protocol| {
        let mut rng = Rng::with_seed(protocol);
        let case = |_| {
            let text: Vec<_> = (0..rng.u8(0..10)).map(|_| b"aab1 ()]^"[rng.usize(0..9)]).collect();
            let pattern: String = (0..rng.u8(0..5)).map(|_| pieces[rng.usize(..pieces.len())]).collect();
            vec!["EVAL".into(), SCRIPT.into(), "0".into(), text, pattern.into(), rng.i8(-12..12).to_string().into()]
        };
        assert_eq!(first_difference(ours, theirs, &(0..1500).map(case).collect::<Vec<_>>()), None);
    });
}

#[test]
#[ignore = "needs redis-server 8.8"]
fn arity_and_key_positions_are_redis_own() {
    in_both_protocols(|ours, theirs, _| {
        let names = ours.call(&["COMMAND", "LIST"]).items;
        for name in names.iter().filter(|name| !name.text.starts_with("rl.")) {
            let [ours, theirs] = [&mut *ours, &mut *theirs].map(|peer| {
                let info = &peer.call(&["COMMAND", "INFO", &name.text]).items[0];
                [0, 1, 3, 4, 5].map(|field| info.items[field].to_string())
            });
            assert_eq!(ours, theirs);
        }
    });
}
