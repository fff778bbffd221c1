//! The replies of `RL.` commands: rows of named fields. A field's name says its unit.

use redis::Value;

use crate::admin::protocol::{Result, at_least};
use crate::zset::{EntryId, Millis};

const MOST_ROWS: usize = 1000;

pub type Row = Vec<(&'static str, Value)>;

pub fn text(value: impl ToString) -> Value {
    Value::BulkString(value.to_string().into())
}

pub fn number(value: impl TryInto<i64>) -> Value {
    Value::Int(value.try_into().unwrap_or(i64::MAX))
}

/// As in `TTL`, -1 stands for no end.
pub fn time_left(until: Millis, now: Millis) -> Value {
    if until >= EntryId::MAX_MILLIS { Value::Int(-1) } else { number(until.saturating_sub(now)) }
}

pub fn map(row: Row) -> Value {
    Value::Map(row.into_iter().map(|(name, value)| (text(name), value)).collect())
}

pub fn list(rows: impl Iterator<Item = Row>) -> Value {
    Value::Array(rows.map(map).collect())
}

/// How many rows an argument asks for.
pub fn row_count(argument: &[u8]) -> Result<usize> {
    Ok(at_least(1, argument, "ERR the count must be a whole number above zero")?.min(MOST_ROWS))
}
