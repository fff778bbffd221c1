//! Random commands, right and wrong, whose replies do not depend on time or chance.

use fastrand::Rng;
use weirgate::zset::EntryId;

pub type Words = Vec<Vec<u8>>;

/// In a template, `<name>` is a random value of that kind, `a|b` is a choice, `?` makes a word optional, and `_` joins
/// words that come together. `<lexkey>` sets have one score throughout, without which ranges by name mean nothing.
const TEMPLATES: &[(u32, &str)] = &[
    (14, "ZADD <key> <entries>"),
    (8, "ZADD <key> ?NX|XX ?GT|LT ?CH ?incr <entry> ?<entry>"),
    (8, "ZADD <logkey> ?NX|XX|GT|LT ?CH <ids>"),
    (4, "ZINCRBY <key> <score> <member>"),
    (3, "ZREM <anykey> <member> ?<member> ?<member>"),
    (2, "ZCARD|TYPE|PEXPIRETIME|EXPIRETIME|PERSIST <anykey>"),
    (3, "ZCOUNT <anykey> <bound> <bound>"),
    (3, "ZLEXCOUNT <lexkey> <lex> <lex>"),
    (2, "ZSCORE <anykey> <member>"),
    (2, "ZMSCORE <anykey> <member> ?<member> ?<member>"),
    (4, "ZRANK|ZREVRANK <anykey> <member> ?WITHSCORE"),
    (4, "ZRANGE <anykey> <index> <index> ?REV ?WITHSCORES"),
    (4, "zrange <anykey> <bound> <bound> BYSCORE ?REV ?LIMIT_<index>_<index> ?withscores"),
    (3, "ZRANGE <lexkey> <lex> <lex> BYLEX ?REV ?LIMIT_<index>_<index>"),
    (1, "ZRANGE <anykey> 0 -1 WITHSCORES"),
    (2, "ZREVRANGE <anykey> <index> <index> ?WITHSCORES"),
    (4, "ZRANGEBYSCORE|ZREVRANGEBYSCORE <anykey> <bound> <bound> ?WITHSCORES ?LIMIT_<index>_<index>"),
    (3, "ZRANGEBYLEX|ZREVRANGEBYLEX <lexkey> <lex> <lex> ?LIMIT_<index>_<index>"),
    (1, "ZRANGESTORE <out> <anykey> <index> <index> ?REV"),
    (1, "ZRANGESTORE <out> <anykey> <bound> <bound> BYSCORE ?REV ?LIMIT_<index>_<index>"),
    (1, "ZRANGESTORE <out> <lexkey> <lex> <lex> BYLEX ?REV ?LIMIT_<index>_<index>"),
    (1, "ZREMRANGEBYRANK <anykey> <index> <index>"),
    (1, "ZREMRANGEBYSCORE <anykey> <bound> <bound>"),
    (1, "ZREMRANGEBYLEX <lexkey> <lex> <lex>"),
    (2, "ZPOPMIN|ZPOPMAX <anykey> ?<small>"),
    (2, "ZMPOP <keys> MIN|max ?COUNT_<small>"),
    (4, "ZUNION|ZINTER <weighted> ?AGGREGATE_<aggregate> ?WITHSCORES"),
    (3, "ZUNIONSTORE|ZINTERSTORE <out> <weighted> ?AGGREGATE_<aggregate>"),
    (2, "ZDIFF <keys> ?WITHSCORES"),
    (1, "ZDIFFSTORE <out> <keys>"),
    (2, "ZINTERCARD <keys> ?LIMIT_<small>"),
    (2, "ZRANDMEMBER <anykey> ?<small>|-3|1000 ?WITHSCORES"),
    (1, "ZSCAN <anykey> 0 ?MATCH_<glob> COUNT 100000"),
    (1, "KEYS <glob>"),
    (1, "DEL|UNLINK|EXISTS <out> ?<out>"),
    (1, "RENAME|RENAMENX <out> <out>"),
    (1, "COPY <anykey> <out> ?DB_0 ?REPLACE"),
    (1, "EXPIREAT|PEXPIREAT <anykey> <far> ?NX|XX|GT|LT ?XX|GT"),
    (1, "DBSIZE|PING|ECHO_<member>|SELECT_0|UNWATCH|WATCH_<anykey>|NOSUCH_<small>"),
];

/// Inside a transaction these never wait.
const BLOCKING: [&str; 2] =
    ["BZPOPMIN|BZPOPMAX <anykey> ?<anykey> <timeout>", "BZMPOP <timeout> <keys> MIN|MAX ?COUNT_<small>"];

const JUNK: &str = "|x|0|1|-1|2|1.5|+1|01|nan|inf|(|[|(1|9223372036854775807|-9223372036854775808|9223372036854775808|\
    1e400| 1|1 |WITHSCORES|WITHSCORE|LIMIT|REV|BYSCORE|NX|XX|GT|INCR|COUNT|MIN|WEIGHTS|AGGREGATE|MATCH|REPLACE";

pub struct Generator(pub Rng);

impl Generator {
    /// One command, or a transaction.
    pub fn next(&mut self) -> Vec<Words> {
        match self.0.u32(0..100) {
            0..3 => {
                let blocking = BLOCKING[self.0.usize(0..2)];
                let end = self.pick("EXEC|EXEC|EXEC|DISCARD");
                let first = self.maybe_wrong(blocking);
                vec![self.expand("MULTI"), first, self.command(), self.command(), self.expand(end)]
            }
            3..6 => {
                let entries = (0..self.0.u32(1..30)).flat_map(|_| self.expand("0 <member>")).collect();
                vec![[self.expand("ZADD <lexkey>"), entries].concat()]
            }
            6 if self.0.u32(0..20) == 0 => vec![self.expand("FLUSHALL|DEL_<anykey>|DEL_<logkey>|DEL_<logkey>")],
            // This converts a log.
            7 if self.0.u32(0..8) == 0 => vec![self.expand("ZINCRBY|ZADD <logkey> <entry>")],
            _ => vec![self.command()],
        }
    }

    fn command(&mut self) -> Words {
        let mut pick = self.0.u32(..TEMPLATES.iter().map(|(weight, _)| weight).sum::<u32>());
        let chosen = TEMPLATES.iter().find(|(weight, _)| pick.checked_sub(*weight).map(|rest| pick = rest).is_none());
        self.maybe_wrong(chosen.unwrap().1)
    }

    fn maybe_wrong(&mut self, template: &str) -> Words {
        let mut words = self.expand(template);
        // A word that moved could make a lex set a destination, or make a scan take steps.
        let first_free = if template.contains("<out>") { 3 } else { 2 }.min(words.len());
        if self.0.u32(0..8) == 0 && !template.starts_with("ZSCAN") && !template.starts_with("ZRANDMEMBER") {
            let at = self.0.usize(first_free - 1..=words.len()).max(1);
            let junk = self.pick(JUNK).into();
            match self.0.u8(0..4) {
                0 => words.truncate(at),
                1 if at < words.len() && at >= first_free => _ = words.remove(at),
                2 if at < words.len() && (at >= first_free || !template.contains("<lexkey>")) => words[at] = junk,
                _ => words.insert(at.max(first_free), junk),
            }
        }
        words
    }

    fn pick<'a>(&mut self, choices: &'a str) -> &'a str {
        self.0.choice(choices.split('|').collect::<Vec<_>>()).unwrap()
    }

    fn expand(&mut self, template: &str) -> Words {
        let mut words = Words::new();
        for part in template.split(' ') {
            if !part.starts_with('?') || self.0.u8(0..3) == 0 {
                for word in self.pick(part.trim_start_matches('?')).split('_') {
                    words.extend(self.word(word));
                }
            }
        }
        words
    }

    fn repeat(&mut self, template: &str, times: u32) -> Words {
        (0..times).flat_map(|_| self.expand(template)).collect()
    }

    fn id(&mut self) -> EntryId {
        EntryId::new(self.0.u64(0..40), self.0.u128(0..8))
    }

    fn word(&mut self, word: &str) -> Words {
        let text = match word {
            "<key>" => self.pick("a|b|c").into(),
            "<logkey>" => self.pick("rate:api:1|rate:api:2|log").into(),
            "<lexkey>" => self.pick("names|rate:names").into(),
            "<out>" => self.pick("out|out|out|rate:api:out|rate:api:out|c|rate:api:2").into(),
            "<anykey>" => return self.expand("<key>|<key>|<logkey>|<logkey>|<lexkey>|<out>|none"),
            "<entry>" => return self.expand("<score> <member>"),
            "<entries>" | "<ids>" => {
                let most = if self.0.u8(0..10) == 0 { 150 } else { 5 };
                let times = self.0.u32(1..most);
                return self.repeat(if word == "<ids>" { "<id>" } else { "<entry>" }, times);
            }
            "<id>" => {
                let id = self.id();
                return vec![id.millis().to_string().into(), id.text().into()];
            }
            "<keys>" | "<weighted>" => {
                let count = self.0.u32(1..4);
                let mut words = [vec![count.to_string().into()], self.repeat("<anykey>", count)].concat();
                if word == "<weighted>" && self.0.bool() {
                    words.extend([self.expand("WEIGHTS"), self.repeat("<score>", count)].concat());
                }
                return words;
            }
            "<member>" => return vec![self.member()],
            "<lex>" => {
                let mark = self.pick("-|+|[|[|[|(|(|(");
                return vec![[mark.into(), if "[(".contains(mark) { self.member() } else { vec![] }].concat()];
            }
            "<score>" => self.score(),
            "<bound>" => self.pick("||(").to_owned() + &self.score(),
            "<index>" => if self.0.bool() { self.0.i32(-5..6) } else { self.0.i32(-300..300) }.to_string(),
            "<small>" => self.0.u32(0..6).to_string(),
            "<far>" => (9_000_000_000_000 + self.0.u64(0..4) * 700).to_string(),
            "<timeout>" => self.pick("0|1|0.01|-1|1e30").into(),
            "<aggregate>" => self.pick("SUM|min|MAX|COUNT").into(),
            "<glob>" => self.pick("*|m1*|*[0-3]|?|*a*:*|m[^1]?|[a-c]|\\m*|rate:*:?|*[|[c-a]*|m**1").into(),
            literal => literal.to_owned(),
        };
        vec![text.into()]
    }

    fn member(&mut self) -> Vec<u8> {
        match self.0.u8(0..20) {
            0 => (0..self.0.u8(0..3)).map(|_| b"\0\r\n\xff a"[self.0.usize(0..6)]).collect(),
            1 => "long".repeat(self.0.usize(15..19)).into(),
            2 => self.0.i32(-20..20).to_string().into(),
            3..8 => self.id().text().into(),
            8..14 => format!("m{}", self.0.u32(0..20)).into(),
            _ => format!("m{}", self.0.u32(0..400)).into(),
        }
    }

    fn score(&mut self) -> String {
        match self.0.u8(0..20) {
            0 => self.pick("inf|-inf|+inf|-Infinity").into(),
            1 => self.pick("5e18|1e-7|0x1F|.5|5.|1E3|4611686018427387904|1.7976931348623157e308|5e-324|1e21").into(),
            2 => format!("{:e}", self.0.f64() * 10f64.powi(self.0.i32(-25..25))),
            3 => format!("{}e{}", self.0.i32(-99_999..99_999), self.0.i32(-14..22)),
            4..8 => (f64::from(self.0.i32(-500..4000)) / 100.0).to_string(),
            _ => self.0.i32(-5..45).to_string(),
        }
    }
}
