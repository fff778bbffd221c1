use std::net::{Ipv4Addr, Ipv6Addr};

use super::*;
use crate::keyspace::Clock;

/// Few enough that networks often nest, and addresses often fall in them.
fn address(random: &mut fastrand::Rng) -> IpAddr {
    match random.bool() {
        true => Ipv4Addr::from_bits(random.u32(..) & 0x8080_8081).into(),
        false => Ipv6Addr::from_bits(0xfd << 120 | random.u128(..) & (1 << 90 | 1 << 64 | 1 << 63 | 1)).into(),
    }
}

#[test]
fn the_index_counts_as_used_memory_for_as_long_as_it_lasts() {
    let keyspace = Arc::new(Keyspace::new(Clock::virtual_at(1000), usize::MAX));
    let blocks = Blocks::new(keyspace.clone());
    let beside_the_set = || keyspace.used_memory() - blocks.read(|set, _| set.heap_bytes());
    let network = |number: u32| Ipv4Addr::from_bits(number << 12);
    let block = |number| (network(number).to_string().into_bytes().into(), Some(2000.0));
    blocks.apply(&[block(0)]);
    assert!(beside_the_set() < 20_000, "{}", beside_the_set());
    blocks.apply(&(1..100_000).map(block).collect::<Vec<_>>());
    assert!((0..100_000).all(|number| blocks.covers(network(number).into())));
    assert!((7_000_000..12_000_000).contains(&beside_the_set()), "{}", beside_the_set());
    blocks.apply(&[(block(7).0, Some(9000.0))]);
    keyspace.clock().advance_to(3000);
    blocks.upkeep();
    assert!(blocks.covers(network(7).into()) && beside_the_set() < 20_000, "{}", beside_the_set());
}

#[test]
fn the_index_agrees_with_the_set_whoever_writes_it() {
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let keyspace = Arc::new(Keyspace::new(Clock::virtual_at(1000), usize::MAX));
        let blocks = Blocks::new(keyspace.clone());
        let key = keyspace.key(BLOCKS_KEY);
        let mut model = Vec::<(IpNet, Millis)>::new();
        for step in 0..300 {
            let now = blocks.now();
            let ip = address(&mut random);
            let full = IpNet::from(ip).prefix_len();
            let network = IpNet::new(ip, [0, full / 4, full / 2, full - 1, full][random.usize(..5)]).unwrap().trunc();
            let until = now + random.u64(1..40);
            match random.u8(..8) {
                choice @ 0..4 => {
                    let block = (choice < 2).then(|| Block { network, until, reason: Some(step.to_string()) });
                    let (changes, was_blocked) = blocks.replacement(network, block.as_ref());
                    assert_eq!(was_blocked, model.iter().any(|(other, until)| *other == network && *until > now));
                    blocks.apply(&changes);
                    model.retain(|(other, _)| *other != network);
                    model.extend(block.map(|_| (network, until)));
                }
                4 => {
                    let member = format!("{ip}/{} raw {step}", network.prefix_len());
                    let add = |set: &mut ZSet| set.insert(member.as_bytes(), Score::or_zero(until as f64));
                    keyspace.lock(key.shard().into()).update(key, |record| add(&mut record.set));
                    model.push((network, until));
                }
                5 => blocks.upkeep(),
                _ => keyspace.clock().advance_to(now + random.u64(..20)),
            }
            model.retain(|(_, until)| *until > blocks.now());
            for ip in [ip, address(&mut random)] {
                let is_covered = model.iter().any(|(network, _)| network.contains(&ip));
                assert_eq!(blocks.covers(ip), is_covered, "seed {seed}, step {step}: {ip}");
            }
            assert_eq!(blocks.count(), model.len());
        }
    }
}
