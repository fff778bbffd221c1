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

fn some_id(rng: &mut Rng) -> EntryId {
    // Sequences on both sides of the point where they wrap.
    EntryId::new(rng.u64(0..60), rng.u128(0..16).wrapping_sub(4) & ((1 << 74) - 1))
}

fn some_entry(rng: &mut Rng, odd: bool) -> (Vec<u8>, f64) {
    let id = some_id(rng);
    match if odd { rng.u8(0..4) } else { 0 } {
        0 => (id.text().to_vec(), id.millis() as f64),
        1 => (id.text().to_vec(), f64::from(rng.i8(..)) / 2.0),
        _ => {
            let score = [0.0, 7.0, f64::INFINITY, f64::NEG_INFINITY, rng.f64() * 60.0][rng.usize(0..5)];
            (rng.u16(0..400).to_string().repeat(rng.usize(0..3)).into_bytes(), score)
        }
    }
}

fn write_something(rng: &mut Rng, set: &mut ZSet, model: &mut Model, odd: bool, growing: bool) {
    let ((member, score), id, count) = (some_entry(rng, odd), some_id(rng), rng.u32(0..6));
    match rng.u32(if growing { 0..104 } else { 60..130 }) {
        0..50 => {
            set.insert(&member, Score::new(score).unwrap());
            model.insert(&member, score);
        }
        50..80 => {
            set.record(id, count);
            (0..count).for_each(|step| model.insert(&id.plus(step).text(), id.millis() as f64));
        }
        80..90 => assert_eq!(set.remove(&member), model.remove(&member)),
        90..102 => {
            assert_eq!(set.forget(id, count), (0..count).filter(|step| model.remove(&id.plus(*step).text())).count());
        }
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
    assert_eq!(set.count_after(millis), model.0.iter().filter(|(score, _)| *score > millis as f64).count());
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
fn a_logs_memory_follows_its_entries_up_and_down() {
    let mut set = ZSet::new();
    for millis in 1..=20_000 {
        set.record(EntryId::new(millis, 0), 1);
        assert!(set.heap_bytes() <= set.len() * 20, "{} entries", set.len());
    }
    for millis in 1..19_900 {
        set.trim_through(millis);
        assert!(set.heap_bytes() <= set.len() * 25, "{} entries", set.len());
    }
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
