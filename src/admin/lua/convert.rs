//! Values between Lua and the protocol, by Redis's rules.

use mlua::{Lua, LuaString, MultiValue, Table, Value};

use super::budget::Meter;
use crate::admin::protocol::{Error, Reply, Result, number, parser};

/// How deep tables may nest in a reply or in JSON. A table can contain itself.
pub const MAX_DEPTH: usize = 100;

/// The arguments of `redis.call`, as a command's name and arguments.
pub fn to_command(values: &MultiValue, mut bytes_left: usize) -> Result<Vec<Vec<u8>>> {
    if values.is_empty() {
        return Err("ERR Please specify at least one argument for this redis lib call".into());
    }
    let to_bytes = |value: &Value| {
        let bytes = match value {
            Value::String(text) => text.as_bytes().to_vec(),
            Value::Integer(whole) => number::with_text(*whole as f64, <[u8]>::to_vec),
            Value::Number(value) => number::with_text(*value, <[u8]>::to_vec),
            _ => return Err("ERR Lua redis lib command arguments must be strings or integers".into()),
        };
        bytes_left =
            bytes_left.checked_sub(bytes.len()).ok_or("ERR the command is larger than the script's memory budget")?;
        Ok(bytes)
    };
    values.iter().map(to_bytes).collect()
}

/// Takes the first reply off `input`, which this server wrote.
pub fn to_lua(lua: &Lua, input: &mut &[u8]) -> mlua::Result<Value> {
    let end = memchr::memchr(b'\r', input).unwrap_or(0);
    let Some([kind, line @ .., _, _]) = input.split_off(..end + 2) else { return Ok(Value::Nil) };
    let tagged = |tag: &str, value: Value| lua.create_table_from([(tag, value)]).map(Value::Table);
    let size = parser::integer(line).unwrap_or(0);
    match kind {
        b'+' => tagged("ok", Value::String(lua.create_string(line)?)),
        b'-' => tagged("err", Value::String(lua.create_string(line)?)),
        b',' => tagged("double", Value::Number(number::bound(line).unwrap_or(f64::NAN))),
        b':' => Ok(Value::Number(size as f64)),
        b'$' | b'*' if size < 0 => Ok(Value::Boolean(false)),
        b'$' => {
            let text = input.split_off(..size as usize + 2).and_then(|text| text.strip_suffix(b"\r\n"));
            lua.create_string(text.unwrap_or_default()).map(Value::String)
        }
        b'*' => {
            let table = lua.create_table_with_capacity(size as usize, 0)?;
            (1..=size as usize).try_for_each(|index| table.raw_seti(index, to_lua(lua, input)?))?;
            Ok(Value::Table(table))
        }
        _ => Ok(Value::Nil),
    }
}

pub fn to_reply(value: &Value, reply: &mut Reply, meter: &Meter, depth: usize) -> mlua::Result<()> {
    match value {
        Value::String(text) => {
            reply.bulk(text.as_bytes());
            meter.check()?;
        }
        Value::Integer(whole) => reply.integer(*whole),
        Value::Number(value) => reply.integer(*value as i64),
        Value::Boolean(true) => reply.integer(1),
        Value::Table(_) if depth == MAX_DEPTH => return Err(mlua::Error::runtime("reached lua stack limit")),
        Value::Table(table) => table_to_reply(table, reply, meter, depth + 1)?,
        _ => reply.null(),
    }
    Ok(())
}

fn table_to_reply(table: &Table, reply: &mut Reply, meter: &Meter, depth: usize) -> mlua::Result<()> {
    meter.check()?;
    reply.check_size(1).map_err(|error| mlua::Error::runtime(error.text().trim_start_matches("ERR ")))?;
    let text = |tag| table.raw_get::<Value>(tag).map(|value| value.as_string().map(LuaString::to_string_lossy));
    if let Some(error) = text("err")? {
        reply.error(&Error::from(error));
    } else if let Some(status) = text("ok")? {
        reply.status(&status);
    } else if let Ok(Some(value)) = table.raw_get("double") {
        reply.double(value);
    } else if let Value::Table(map) = table.raw_get("map")? {
        reply.map(map.pairs::<Value, Value>().count());
        map.for_each(|key, value| [key, value].iter().try_for_each(|part| to_reply(part, reply, meter, depth)))?;
    } else if let Value::Table(set) = table.raw_get("set")? {
        reply.set(set.pairs::<Value, Value>().count());
        set.for_each(|member, _: Value| to_reply(&member, reply, meter, depth))?;
    } else {
        reply.array(table.sequence_values::<Value>().count());
        table.sequence_values().try_for_each(|item| to_reply(&item?, reply, meter, depth))?;
    }
    Ok(())
}
