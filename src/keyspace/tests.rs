use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;
use std::{fs, path::Path};

use super::snapshot::{Restored, StateError, StateFile};
use super::*;
use crate::zset::{EntryId, Score};

const START: Millis = 1_800_000_000_000;

fn keyspace() -> Keyspace {
    Keyspace::new(Clock::virtual_at(START), usize::MAX)
}

fn put(keyspace: &Keyspace, name: &str, entries: u32, expiry: Option<Millis>) {
    let key = keyspace.key(name.as_bytes());
    keyspace.lock(key.shard().into()).update(key, |record| {
        record.set.record(EntryId::new(START, 0), entries);
        record.set_expiry(expiry);
    });
}

fn contents(keyspace: &Keyspace) -> BTreeSet<String> {
    let mut lines = BTreeSet::new();
    keyspace.for_each(Shards::ALL, |record, _| {
        let mut line = format!("{} {:?}", record.name().escape_ascii(), record.expires_at());
        record
            .set
            .for_each(0..record.set.len(), |member, score| line += &format!(" {}={score}", member.escape_ascii()));
        lines.insert(line);
    });
    lines
}

#[test]
fn a_companion_is_one_key_by_either_route_and_shares_its_logs_shard() {
    let keyspace = keyspace();
    put(&keyspace, "rate:api:2001:db8::/64:ban", 1, None);
    let log = keyspace.log_key(b"rate:api:2001:db8::/64");
    let locked = keyspace.lock(log.shard().into());
    assert!(locked.get(log.companion(Companion::Ban)).is_some());
    assert!(locked.get(log.companion(Companion::Busy)).is_none());
    assert!(locked.get(log).is_none());
    assert_eq!(LogName::parse(b"rate:api:ban").unwrap().companion, None, "a client may be called ban");
}

#[test]
fn expiry_hides_a_key_at_once_and_the_sweep_returns_all_its_memory() {
    let keyspace = keyspace();
    for client in 0..5000 {
        put(&keyspace, &format!("rate:a-policy-with-a-long-name:{client}"), 3, Some(START + 10 + client % 2));
    }
    assert!(keyspace.used_memory() > 5000 * (48 + size_of::<Record>()));
    keyspace.clock().advance_to(START + 10);
    assert_eq!(contents(&keyspace).len(), 2500);
    keyspace.sweep(Shards::ALL);
    assert_eq!(keyspace.totals(Shards::ALL).entries, 7500);
    keyspace.clock().advance_to(START + 11);
    keyspace.sweep(Shards::ALL);
    assert_eq!((keyspace.totals(Shards::ALL).keys, keyspace.used_memory()), (0, 0));
}

#[test]
fn a_scan_misses_no_lasting_key_while_others_come_and_go() {
    let (keyspace, mut random) = (keyspace(), fastrand::Rng::with_seed(1));
    (0..600).for_each(|n| put(&keyspace, &format!("{}{n}", ["stay", "go", "go"][n % 3]), 1, None));
    let (mut seen, mut cursor) = (BTreeSet::new(), usize::MAX);
    while cursor > 0 {
        let mut locked = keyspace.lock(Shards::OPERATOR);
        cursor = locked.scan(ShardId::OPERATOR, cursor, 7, |record| seen.extend([record.name().to_vec()]));
        (0..9).for_each(|_| drop(locked.remove(keyspace.key(format!("go{}", random.usize(..600)).as_bytes()))));
        drop(locked);
        put(&keyspace, &format!("new{cursor}"), 1, None);
    }
    assert_eq!(seen.iter().filter(|name| name.starts_with(b"stay")).count(), 200);
}

fn sample() -> Keyspace {
    let keyspace = keyspace();
    put(&keyspace, "rate:api:203.0.113.7", 3, Some(START + 60_000));
    put(&keyspace, "rate:api:203.0.113.7:ban", 1, Some(START + 3_600_000));
    for (name, member, score) in
        [("rate:api:acme:override", &b"9/s"[..], 2e12), ("board", b"\0\xff", -1.5), ("board", b"", f64::INFINITY)]
    {
        let key = keyspace.key(name.as_bytes());
        keyspace.lock(key.shard().into()).update(key, |record| record.set.insert(member, Score::new(score).unwrap()));
    }
    keyspace
}

fn restore(path: &Path) -> (Keyspace, Result<Restored, StateError>) {
    let keyspace = Keyspace::new(Clock::virtual_at(START - 5000), usize::MAX);
    let restored = StateFile::open(path).and_then(|mut file| file.restore(&keyspace));
    (keyspace, restored)
}

#[test]
fn a_saved_state_comes_back_without_requests_in_flight_and_the_clock_does_not_go_back() {
    let folder = tempfile::tempdir().unwrap();
    let (path, saved) = (folder.path().join("deep/state"), sample());
    put(&saved, "rate:api:203.0.113.7:busy", 1, None);
    let mut file = StateFile::open(&path).unwrap();
    assert!(file.save(&saved).unwrap());
    assert!(!file.save(&saved).unwrap(), "nothing changed");
    assert!(matches!(StateFile::open(&path), Err(StateError::InUse(_))));
    drop(file);
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    let (restored, outcome) = restore(&path);
    assert_eq!(outcome.unwrap(), Restored::Keys(4));
    assert_eq!(contents(&restored), contents(&sample()));
    assert_eq!(restored.clock().now(), START);
}

const VERSION_1: &[u8] = include_bytes!("../../tests/fixtures/state-v1");

#[test]
fn the_version_1_file_opens_whole() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state");
    fs::write(&path, VERSION_1).unwrap();
    assert_eq!(contents(&restore(&path).0), contents(&sample()));
}

#[test]
fn any_cut_or_flipped_byte_is_noticed_and_the_file_is_kept() {
    for at in 0..VERSION_1.len() {
        let mut flipped = VERSION_1.to_vec();
        flipped[at] ^= 0x40;
        for bytes in [&flipped, &VERSION_1[..at]] {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("state");
            fs::write(&path, bytes).unwrap();
            let (keyspace, outcome) = restore(&path);
            let kept_at = match outcome {
                Ok(Restored::SetAside { moved_to, .. }) => moved_to,
                Err(StateError::Newer { .. }) if (8..12).contains(&at) => path,
                other => panic!("byte {at}: {other:?}"),
            };
            assert_eq!(fs::read(kept_at).unwrap(), bytes);
            assert_eq!(keyspace.totals(Shards::ALL).keys, 0);
        }
    }
}
