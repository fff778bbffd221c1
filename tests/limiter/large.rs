//! Large costs and long logs, and edits sent straight to a shared store.

use std::num::NonZeroU32;

use weirgate::limiter::Decision;
use weirgate::policy::{ActualCost, Policy};

use crate::arithmetic::{costing, retry_after};
use crate::bench::{Bench, START, Store, policy, respond};
use crate::common::{Redis, eventually};

on_both_stores!(a_reported_billion_is_one_entry, counts_go_up_to_two_to_the_53, a_cost_above_the_limit_never_passes);

async fn a_reported_billion_is_one_entry(store: &Store) {
    let actual_cost = Some(ActualCost::Header { header: "x-tokens".parse().unwrap(), per: NonZeroU32::MIN });
    let bench = Bench::new(store, [Policy { actual_cost, ..policy("llm", "1000000000/day") }]);
    respond(&mut bench.admit("a").await.1, 200, Some(1_000_000_000));
    assert_eq!((bench.used("llm", "a").await, bench.stored("rate:llm:a").await.0.len()), (vec![1_000_000_000], 2));
    assert_eq!((bench.passes(1, "a").await, bench.passes(1, "b").await), (0, 1));
}

async fn counts_go_up_to_two_to_the_53(store: &Store) {
    let bench = Bench::new(store, [costing((1 << 52) - 1, policy("api", "9007199254740992/h"))]);
    assert_eq!(bench.passes(3, "a").await, 2);
    for (cost, passes) in [(3, false), (1, true), (1, true), (1, false)] {
        assert_eq!(bench.limiter.decide(&[bench.charge(0, "a", 0, cost)]).await.decision == Decision::Admitted, passes);
    }
    assert_eq!(bench.used("api", "a").await, [1 << 53]);
}

async fn a_cost_above_the_limit_never_passes(store: &Store) {
    assert_eq!(retry_after(&Bench::new(store, [costing(6, policy("api", "5/min"))]).admit("a").await.0), 60);
}

/// Members as release 0.1.0 or a busy fleet writes them, a hundred to the millisecond.
fn fill(redis: &Redis, key: &str, count: u32, suffix: &str) {
    let script = "for n = ARGV[1], ARGV[1] + 9999 do
        local time = ARGV[2] + math.floor(n / 100)
        local id = string.format('%08x-%04x-7000-8000-%012x', math.floor(time / 65536), time % 65536, n)
        redis.call('ZADD', KEYS[1], string.format('%d', time), id .. ARGV[3])
    end";
    let mut connection = redis.connect().unwrap();
    for first in (0..count).step_by(10_000) {
        redis::cmd("EVAL").arg((script, 1, key, first, START, suffix)).exec(&mut connection).unwrap();
    }
}

/// The most members that any one command has read or removed since the last look. Slow logs give arguments only.
fn largest_range(redis: &Redis) -> i64 {
    let entries: Vec<Vec<redis::Value>> = redis.ask("SLOWLOG GET -1");
    let commands = entries.into_iter().map(|entry| redis::from_redis_value::<Vec<Vec<u8>>>(entry[3].clone()).unwrap());
    let size = |words: Vec<Vec<u8>>| {
        let rank = |at: usize| str::from_utf8(&words[at]).unwrap().parse::<i64>().unwrap();
        match &words[0][..] {
            b"ZRANGE" | b"ZREMRANGEBYRANK" => rank(3) - rank(2) + 1,
            b"ZREMRANGEBYSCORE" | b"DEL" => i64::MAX,
            _ => 0,
        }
    };
    commands.map(size).max().unwrap()
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_long_log_is_counted_and_trimmed_in_bounded_steps() {
    for (suffix, weight) in [("", 1), (":20000", 20_000)] {
        let store = Store::shared();
        let Store::Shared(redis) = &store else { unreachable!() };
        let bench = Bench::new(&store, [costing(weight, policy("api", "1000G/min"))]);
        let key = format!("{}rate:api:a", bench.prefix);
        fill(redis, &key, 100_000, suffix);
        redis.ask::<()>("CONFIG SET slowlog-log-slower-than 0 slowlog-max-len 100000");

        let used = async |time| bench.at(time).admit("a").await.0.results[0].tightest.unwrap().used;
        assert_eq!(used(1000).await, 100_001 * weight);
        assert_eq!(used(60_499).await, 50_002 * weight);
        assert!(redis.ask::<i64>(&format!("PEXPIRETIME {key}")) > (START + 120_499) as i64, "the store would free it");
        bench.at(120_499);
        eventually("a replica unlinks it", || !redis.ask::<bool>(&format!("EXISTS {key}")));
        assert!(largest_range(redis) <= 1000);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn edits_sent_straight_to_the_store_count() {
    let store = Store::shared();
    let Store::Shared(redis) = &store else { unreachable!() };
    let bench = Bench::new(&store, [costing(1000, policy("api", "3001/h"))]);
    let key = format!("{}rate:api:a", bench.prefix);
    let edit = |command: &str| {
        redis.ask::<()>(&command.replace("KEY", &key));
        bench.limiter.shared().unwrap().recheck(b"rate:api:a");
    };
    assert_eq!(bench.passes(4, "a").await, 3);
    edit("ZPOPMIN KEY");
    assert_eq!(bench.passes(4, "a").await, 1);
    edit("ZPOPMIN KEY");
    edit(&format!("ZADD KEY {START} one"));
    assert_eq!(bench.passes(4, "a").await, 1, "an edit that keeps the size went unseen");
    edit("ZPOPMIN KEY");
    edit(&format!("ZADD KEY {START} two"));
    assert_eq!((bench.passes(4, "a").await, bench.used("api", "a").await), (0, vec![2002]));
    edit(&format!("DEL {}sums:rate:api:a", bench.prefix));
    assert_eq!(bench.used("api", "a").await, [2002]);
    edit("DEL KEY");
    assert_eq!(bench.passes(4, "a").await, 3);
}
