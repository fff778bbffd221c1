//! Ordinary commands on the admin port of a replica.

use redis::Value;

use crate::common::{Origin, Redis};
use crate::fleet::{API, Fleet, LIMIT, passes, refusal, replica, scan, try_admin};

#[test]
#[ignore = "needs redis-server"]
fn single_key_commands_answer_as_on_the_embedded_store() {
    let (redis, origin) = (Redis::start(), Origin::echo());
    let (embedded, shared) = (replica(API, &origin), replica(&(API.to_owned() + &redis.section()), &origin));
    let commands = "DEL K, ZADD K 1 a 2.5 b 3 c 4 d 5 e, ZADD K INCR 1 a, ZADD K NX INCR 1 a, ZINCRBY K 0.5 a, ZCARD K, \
        ZSCORE K b, ZSCORE K z, ZMSCORE K a z, ZRANK K c, ZRANGE K 0 -1, ZRANGE K 0 1 WITHSCORES, ZCOUNT K (1 +inf, \
        ZREVRANGEBYSCORE K 9 3 withscores, ZSCAN K 0, ZPOPMIN K, ZPOPMAX K 2, TYPE K, TTL K, EXPIRE K 99, EXISTS K, \
        ZREM K c, ZRANDMEMBER K 1 WITHSCORES, OBJECT ENCODING K, UNLINK K, ZPOPMIN K";
    for command in commands.split(", ").map(|command| command.replace(" K", " rate:api:a")) {
        assert_eq!(try_admin::<Value>(&shared, &command), try_admin(&embedded, &command), "{command}");
    }
    for command in commands.split(", ").map(|command| command.replace(" K", " rate:api:a")) {
        assert_eq!(shared.admin::<Value>(&command), embedded.admin(&command), "{command}");
    }
    assert_eq!(refusal(&shared, "ZADD rate:api:a x y"), "ERR value is not a valid float");
}

#[test]
#[ignore = "needs redis-server"]
fn the_port_shows_the_shared_logs_and_nothing_else_of_the_store() {
    let redis = Redis::start();
    let others = "other:rate:api:a rate:api:z t:own tt:rate:api:a";
    others.split(' ').for_each(|key| redis.ask::<()>(&format!("ZADD {key} 1 a")));
    let fleet = Fleet::on(&redis, API);
    let [a, b, _] = &fleet.gates;
    assert_eq!((passes(a, 30, "a"), b.admin("ZCARD rate:api:a")), (LIMIT, LIMIT));
    b.admin::<()>("RL.BAN api b 1h");
    b.admin::<()>("ZADD own 1 a");
    assert_eq!(scan(b, "*"), ["own", "rate:api:a", "rate:api:b:ban"]);
    assert_eq!((b.admin("ZCARD rate:api:z"), b.admin("KEYS o*")), (0, ["own".to_owned()]));
    assert_eq!((a.admin("DEL rate:api:a"), passes(a, 30, "a")), (1, LIMIT));

    for command in [
        "KEYS *",
        "KEYS rate:api:*",
        "DEL rate:api:a rate:api:b",
        "RENAME rate:api:a own",
        "COPY own rate:api:a",
        "ZUNIONSTORE own 1 rate:api:a",
        "ZRANGESTORE own rate:api:a 0 -1",
        "BZPOPMIN rate:api:a 1",
        "WATCH rate:api:a",
        "EVAL return(1) 1 rate:api:a",
    ] {
        assert!(refusal(a, command).ends_with("ask the store directly"), "{command}");
    }
    let mut connection = redis::Client::open(format!("redis://{}", a.admin)).unwrap();
    for queued in [&["DEL", "rate:api:a"][..], &["FLUSHALL"]] {
        assert!(redis::pipe().atomic().cmd(queued[0]).arg(&queued[1..]).exec(&mut connection).is_err());
    }
    [a, b].iter().for_each(|gate| gate.admin::<()>("FLUSHALL"));
    assert_eq!(scan(b, "*"), ["rate:api:a", "rate:api:b:ban"]);
    assert_eq!(redis.ask::<usize>(&format!("EXISTS {others}")), 4);
    assert!(a.metric("weirgate_entries") >= LIMIT as f64, "the replica forgot its own admissions");
}
