use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;
use std::{fs, path::Path};

use super::snapshot::{Restored, StateError, StateFile};
use super::*;
use crate::zset::{Entry, EntryId, Score};

const START: Millis = 1_800_000_000_000;

fn keyspace() -> Keyspace {
    Keyspace::new(Clock::virtual_at(START), usize::MAX)
}

fn put(keyspace: &Keyspace, name: &str, entries: u32, expiry: Option<Millis>) {
    let key = keyspace.key(name.as_bytes());
    keyspace.lock(key.shard().into()).update(key, |record| {
        (0..entries).for_each(|sequence| record.set.record(EntryId::new(START, sequence.into()).into()));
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

const VERSION_2: &[u8] = include_bytes!("../../tests/fixtures/state-v2");

fn weighted_sample() -> Keyspace {
    let keyspace = sample();
    let key = keyspace.key(b"rate:tokens:acme");
    keyspace.lock(key.shard().into()).update(key, |record| {
        for (sequence, weight) in (0..).zip([1, 20_000, 1 << 53]) {
            record.set.record(Entry::new(EntryId::new(START - 9, sequence), weight));
        }
        record.set_expiry(Some(START + 60_000));
    });
    keyspace
}

#[test]
fn the_version_2_file_opens_whole_and_is_what_a_save_writes() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state");
    let saved = weighted_sample();
    StateFile::open(&path).unwrap().save(&saved).unwrap();
    assert_eq!(fs::read(&path).unwrap().len(), VERSION_2.len());
    let restored = restore(&path).0;
    assert_eq!((restored.id(), contents(&restored)), (saved.id(), contents(&saved)));
    fs::write(&path, VERSION_2).unwrap();
    assert_eq!(contents(&restore(&path).0), contents(&saved));
}

#[test]
fn a_restart_after_a_step_of_the_wall_clock_keeps_each_entrys_age() {
    const DAY: i64 = 86_400_000;
    for step in [DAY, -DAY] {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("state");
        let saved = weighted_sample();
        saved.clock().note_wall_offset(step);
        StateFile::open(&path).unwrap().save(&saved).unwrap();

        let wall = START.saturating_add_signed(step);
        let restored = Keyspace::new(Clock::virtual_at(wall + 500), usize::MAX);
        StateFile::open(&path).unwrap().restore(&restored).unwrap();
        let key = restored.key(b"rate:tokens:acme");
        let locked = restored.lock(key.shard().into());
        let log = locked.get(key).unwrap();
        assert_eq!(
            (locked.now(), log.set.newest_time(), log.expires_at()),
            (wall + 500, Some(wall - 9), Some(wall + 60_000))
        );
    }
}

#[test]
fn the_calendar_follows_only_a_step_that_lasts() {
    let clock = Clock::virtual_at(START);
    for (seconds, offset, calendar) in
        [(0, 9000, 0), (2, 9000, 0), (3, 0, 0), (99, 0, 0), (100, 5000, 0), (160, 5000, 5000)]
    {
        clock.advance_to(START + seconds * 1000);
        clock.note_wall_offset(offset);
        assert_eq!(
            (clock.now(), clock.wall_offset()),
            (START + seconds * 1000, WallOffset { present: offset, calendar })
        );
    }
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
