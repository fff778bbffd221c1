//! Both encodings against a naive model. Nodes are narrow under test, so a few hundred entries make a deep tree.

use std::collections::HashSet;

use fastrand::Rng;

use super::*;

#[derive(Default)]
struct Model(Vec<(f64, Vec<u8>)>);

impl Model {
    fn remove(&mut self, member: &[u8]) -> bool {
        self.0.iter().position(|(_, other)| other == member).map(|at| self.0.remove(at)).is_some()
    }

    fn insert(&mut self, member: &[u8], score: f64) {
        self.remove(member);
        let entry = (score, member.to_vec());
        self.0.insert(self.0.partition_point(|other| *other < entry), entry);
    }
}

fn entries(set: &ZSet, ranks: Range<usize>, order: Order) -> Vec<(f64, Vec<u8>)> {
    let mut entries = Vec::new();
    set.walk(ranks, order, |member, score| entries.push((score, member.to_vec())));
    entries
}

/// Its weight follows from its id, so that a log can hold any number of them.
fn some_log_entry(rng: &mut Rng) -> Entry {
    let id = EntryId::new(rng.u64(0..60), rng.u128(0..16));
    let weight = [1, 1, 1, 2, 10, 1_000_000_000_000][(id.millis() as usize / 7 * id.sequence() as usize) % 6];
    Entry::new(id, weight)
}

fn weight_of(entries: &[(f64, Vec<u8>)]) -> Weight {
    entries.iter().map(|(_, member)| Entry::parse(member).map_or(1, Entry::weight)).sum()
}

fn some_entry(rng: &mut Rng, odd: bool) -> (Vec<u8>, f64) {
    let entry = some_log_entry(rng);
    match if odd { rng.u8(0..5) } else { 0 } {
        0 => (entry.member().to_vec(), entry.id().millis() as f64),
        1 => (entry.member().to_vec(), f64::from(rng.u8(1..)) / 2.0),
        2 => (
            format!("{}:{}", entry.id(), ["0", "1", "02", "7", "+7", "7x"][rng.usize(..6)]).into(),
            entry.id().millis() as f64,
        ),
        _ => {
            let score = [0.0, 7.0, f64::INFINITY, f64::NEG_INFINITY, rng.f64() * 60.0][rng.usize(0..5)];
            (rng.u16(0..400).to_string().repeat(rng.usize(0..3)).into_bytes(), score)
        }
    }
}

fn write_something(rng: &mut Rng, set: &mut ZSet, model: &mut Model, odd: bool, growing: bool) {
    let (member, score) = some_entry(rng, odd);
    let entry = some_log_entry(rng);
    match rng.u32(if growing { 0..104 } else { 60..130 }) {
        0..50 => {
            set.insert(&member, Score::new(score).unwrap());
            model.insert(&member, score);
        }
        50..80 => {
            set.record(entry);
            model.insert(&entry.member(), entry.id().millis() as f64);
        }
        80..90 => assert_eq!(set.remove(&member), model.remove(&member)),
        90..102 => assert_eq!(set.forget(entry), model.remove(&entry.member())),
        102 => {
            let millis = rng.i64(-5..if growing { 5 } else { 70 });
            let old = model.0.partition_point(|(score, _)| *score <= millis as f64);
            assert_eq!(set.trim_through(millis), model.0.drain(..old).count());
        }
        _ => {
            let start = rng.usize(0..=model.0.len());
            let ranks = start..(start + rng.usize(0..40)).min(model.0.len());
            assert_eq!(set.remove_ranks(ranks.clone()), model.0.drain(ranks).count());
        }
    }
}

fn compare_reads(rng: &mut Rng, set: &ZSet, model: &Model) {
    assert_eq!(set.len(), model.0.len());
    let (member, bound) = some_entry(rng, true);
    let rank = model.0.iter().position(|(_, other)| *other == member).map(|rank| (rank, model.0[rank].0));
    assert_eq!((set.rank(&member), set.score(&member)), (rank, rank.map(|(_, score)| score)));
    assert_eq!(set.count_scores(|score| score < bound), model.0.partition_point(|(score, _)| *score < bound));
    let millis = rng.i64(-2..62);
    let older = model.0.partition_point(|(score, _)| *score <= millis as f64);
    assert_eq!((set.count_through(millis), set.weight_after(millis)), (older, weight_of(&model.0[older..])));
    if let Some(rank) = model.0.len().checked_sub(rng.usize(1..40)).filter(|rank| model.0[*rank].0 >= 0.0) {
        let may_stay = weight_of(&model.0[rank..]) - 1;
        assert_eq!(set.last_time_over(may_stay), Some(score::time_of(model.0[rank].0)));
    }
    let start = rng.usize(0..=set.len());
    assert_eq!(set.score_at(start), model.0.get(start).map(|(score, _)| *score));
    let mut expected: Vec<_> = model.0.iter().skip(start).take(20).cloned().collect();
    assert_eq!(entries(set, start..start + 20, Order::Ascending), expected);
    expected.reverse();
    assert_eq!(entries(set, start..start + 20, Order::Descending), expected);
}

#[test]
fn both_encodings_behave_as_the_model() {
    for seed in 0..24 {
        let (mut rng, mut set, mut model) = (Rng::with_seed(seed), ZSet::new(), Model::default());
        let odd_from = [0, 500, usize::MAX][seed as usize % 3];
        for step in 0..2400 {
            write_something(&mut rng, &mut set, &mut model, step >= odd_from, step % 1200 < 900);
            compare_reads(&mut rng, &set, &model);
            assert!(set.is_log() || (step >= odd_from && !set.is_empty()), "seed {seed}, step {step}");
            if step % 170 == 0 {
                set = set.clone();
                assert_eq!(entries(&set, 0..usize::MAX, Order::Ascending), model.0, "seed {seed}, step {step}");
            }
        }
    }
}

#[test]
fn a_built_set_equals_one_filled_by_inserts() {
    for seed in 0..40 {
        let (mut rng, mut model, mut builder) = (Rng::with_seed(seed), Model::default(), Builder::with_room_for(50));
        let odd = seed % 2 == 1;
        for _ in 0..seed * 15 {
            let (member, score) = some_entry(&mut rng, odd);
            builder.insert(&member, Score::new(score).unwrap());
            model.insert(&member, score);
        }
        let mut set = builder.finish();
        assert_eq!(set.is_log(), !odd);
        for _ in 0..100 {
            compare_reads(&mut rng, &set, &model);
            write_something(&mut rng, &mut set, &mut model, odd, seed % 4 < 2);
        }
    }
}

#[test]
fn a_scan_sees_every_member_that_stays() {
    for seed in 0..30 {
        let (mut rng, mut set, mut model) = (Rng::with_seed(seed), ZSet::new(), Model::default());
        (0..400).for_each(|_| write_something(&mut rng, &mut set, &mut model, seed % 3 == 0, true));
        let mut unseen: HashSet<_> = model.0.iter().map(|(_, member)| member.clone()).collect();
        let mut cursor = 0;
        loop {
            cursor = set.scan(cursor, 7, |member, _| _ = unseen.remove(member));
            if cursor == 0 {
                break;
            }
            for _ in 0..3 {
                write_something(&mut rng, &mut set, &mut model, seed % 3 != 1, seed % 2 == 0);
                unseen.retain(|member| set.score(member).is_some());
            }
        }
        assert_eq!(unseen, HashSet::new(), "seed {seed}");
    }
}

#[test]
fn merging_keeps_the_weight_and_takes_the_newest_time() {
    for seed in 0..60 {
        let (mut rng, mut set, mut model) = (Rng::with_seed(seed), ZSet::new(), Model::default());
        (0..400).for_each(|_| write_something(&mut rng, &mut set, &mut model, seed % 2 == 0, true));
        let total = set.weight_after(-1);
        for _ in 0..20 {
            let after = rng.i64(0..60);
            let through = after + rng.i64(0..20);
            let outside = (set.weight_after(after), set.weight_after(through));
            let newest = set.count_through(through).checked_sub(1).and_then(|rank| set.time_at(rank));
            let len = set.len();
            assert_eq!(len - set.merge(after, through), set.len());
            assert!(set.count_through(through) - set.count_through(after) <= 1);
            assert_eq!((set.weight_after(after), set.weight_after(through)), outside);
            assert_eq!(set.count_through(through).checked_sub(1).and_then(|rank| set.time_at(rank)), newest);
            assert_eq!(set.weight_after(-1), total);
        }
    }
}

#[test]
fn the_heaviest_entries_never_add_up_to_less() {
    let mut set = ZSet::new();
    (0..5000).for_each(|millis| set.record(Entry::new(EntryId::new(millis, 0), MAX_WEIGHT)));
    assert_eq!((set.weight_after(-1), set.weight_after(4997)), (Weight::MAX, 2 * MAX_WEIGHT));
    assert_eq!(set.last_time_over(MAX_WEIGHT), Some(4998));
}

#[test]
fn a_general_set_gives_memory_back() {
    let mut set = ZSet::new();
    (0..20_000).for_each(|n| set.insert(format!("job:{n}").as_bytes(), Score::new(f64::from(n % 977)).unwrap()));
    let full = set.heap_bytes();
    while set.len() > 100 {
        set.remove_ranks(0..1);
    }
    assert!(set.heap_bytes() < full / 50, "{} of {full} bytes", set.heap_bytes());
}

#[test]
fn a_copy_and_its_original_go_their_own_ways() {
    let (mut rng, mut set, mut model) = (Rng::with_seed(1), ZSet::new(), Model::default());
    // Members around the size of a page, among small ones.
    for length in [30_000, 65_500, 65_509, 200_000, 0, 40_000] {
        set.insert(&vec![b'x'; length], Score::or_zero(70.0));
        model.insert(&vec![b'x'; length], 70.0);
        let (copy, as_copied) = (set.clone(), model.0.clone());
        (0..300).for_each(|_| write_something(&mut rng, &mut set, &mut model, true, length > 0));
        assert!(entries(&copy, 0..usize::MAX, Order::Ascending) == as_copied);
        assert!(as_copied.iter().all(|(score, member)| copy.score(member) == Some(*score)));
        assert!(entries(&set, 0..usize::MAX, Order::Ascending) == model.0);
    }
}
