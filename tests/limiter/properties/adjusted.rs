//! The model again, with what Envoy and outbound mode add: limits of a call's own, overdrawing, refunds and pauses.

use std::cmp::Reverse;
use std::sync::Arc;

use fastrand::Rng;
use weirgate::policy::{Charge, OWN_TIER, Policy};
use weirgate::zset::{Entry, Millis, Weight};

use super::{Scale, check_logs, observed, seeds, some_charge, some_charges, some_limits, some_policies};
use crate::bench::{Bench, START, Store};
use crate::model::{Client, Model, leaves_at};

on_both_stores!(own_limits_overdrafts_refunds_and_pauses_agree_with_the_model);

/// Within a millisecond, entries are in the order of their ids. Those are random, so only the store knows that order.
async fn order_as_stored(client: &mut Client, bench: &Bench<'_>, log: &[u8]) {
    let (members, _) = bench.stored(str::from_utf8(log).unwrap()).await;
    let mut stored: Vec<_> = members.iter().map(|(member, _)| Entry::parse(member.as_bytes())).collect();
    client.entries.sort_by_cached_key(|spent| {
        let is_same = |entry: &mut Entry| (entry.id().millis(), entry.weight()) == (spent.time, spent.weight);
        stored.iter_mut().position(|entry| entry.take_if(is_same).is_some())
    });
}

/// From the oldest entry that the most limits count. Returns how much it gave back.
fn refund(client: &mut Client, charge: &Charge<'_>, now: Millis) -> Weight {
    let limits = client.limits(charge.limits(), now);
    let counted_by = |time| limits.iter().filter(|limit| leaves_at(charge.policy, limit.window(), time) > now).count();
    client.entries.sort_by_cached_key(|entry| (Reverse(counted_by(entry.time)), entry.time));
    let mut left = charge.cost;
    for entry in client.entries.iter_mut().filter(|entry| entry.time <= now && counted_by(entry.time) > 0) {
        let taken = entry.weight.min(left);
        entry.weight -= taken;
        left -= taken;
    }
    client.entries.retain(|entry| entry.weight > 0);
    charge.cost - left
}

async fn own_limits_overdrafts_refunds_and_pauses_agree_with_the_model(store: &Store) {
    let mut overdrafts = 0;
    let mut refunds = 0;
    for seed in seeds(store).filter(|seed| seed % 2 == 0) {
        let mut rng = Rng::with_seed(seed);
        let scale = &Scale::any(&mut rng);
        // No response is seen in mode "decide".
        let policies = some_policies(&mut rng, scale).into_iter();
        let deciding =
            |it| Policy { concurrent: None, count_status: None, actual_cost: None, overdraw: rng.bool(), ..it };
        let bench = Bench::new(store, policies.map(deciding).collect::<Vec<_>>());
        let all = bench.rules.policies.all();
        let mut model = Model::default();
        let mut now = scale.start(&mut rng);
        for request in 0..150 {
            now += scale.pause(&mut rng);
            bench.at(now - START);
            let index = rng.usize(..all.len());
            let charge = some_charge(&mut rng, scale, &bench, index);
            let client = model.client(&charge.log);
            if rng.u8(..4) == 0 {
                let charge = Charge { cost: charge.cost * rng.u64(1..4), ..charge };
                order_as_stored(client, &bench, &charge.log).await;
                bench.limiter.refund(&charge).await;
                refunds += usize::from(refund(client, &charge, now) > 0);
            } else if rng.u8(..20) == 0 {
                let length = scale.span(&mut rng, 50);
                bench.flush().await;
                bench.limiter.pause(&charge, length).await;
                client.banned_until = client.banned_until.max(now + length.millis());
            }

            let kept = all[index].retention();
            let own =
                Arc::new(all[index].with_limits(some_limits(&mut rng, scale, |window| kept.with(window) == kept)));
            let has_own = rng.bool();
            let mut charges = some_charges(&mut rng, scale, &bench);
            for charge in charges.iter_mut().filter(|charge| has_own && charge.index == index) {
                charge.policy = &own;
                charge.tier = OWN_TIER;
            }
            // A remembered refusal keeps its figures for up to a second; here they must be fresh.
            bench.limiter.shared().iter().for_each(|shared| charges.iter().for_each(|it| shared.recheck(&it.log)));
            let verdict = bench.limiter.decide(&charges).await;
            assert_eq!(observed(&verdict), model.decide(request, &charges, now), "seed {seed}, request {request}");

            overdrafts += usize::from(bench.limiter.overdraw(&charges, &verdict));
            for (charge, result) in charges.iter().zip(&verdict.results) {
                let client = model.client(&charge.log);
                if charge.policy.overdraw && !result.recorded && !client.limits(charge.limits(), now).is_empty() {
                    client.spend(request, charge.cost, now);
                }
            }
        }
        check_logs(&bench, &mut model, now, seed).await;
    }
    assert!(overdrafts > 100 && refunds > 100, "{overdrafts} overdrafts, {refunds} refunds");
}
