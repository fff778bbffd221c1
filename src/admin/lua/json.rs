//! `cjson.encode` and `cjson.decode`.

use mlua::{Error, Lua, LuaString, Result, Table, Value};
use serde_json::Value as Json;

use super::budget::{Meter, Overrun};
use super::convert::MAX_DEPTH;

pub fn encode(value: &Value, meter: &Meter) -> Result<String> {
    let mut text = String::new();
    write(value, &mut text, meter, 0)?;
    Ok(text)
}

fn write(value: &Value, text: &mut String, meter: &Meter, depth: usize) -> Result<()> {
    if text.len() > meter.memory() {
        meter.stop(Overrun::Memory);
    }
    meter.check()?;
    match value {
        Value::Nil | Value::LightUserData(_) => text.push_str("null"),
        Value::Boolean(_) | Value::Integer(_) => text.push_str(&value.to_string()?),
        Value::Number(number) if number.is_finite() => text.push_str(&Json::from(*number).to_string()),
        Value::String(string) => text.push_str(&Json::from(&*string.to_str()?).to_string().replace('/', "\\/")),
        Value::Table(table) if depth < MAX_DEPTH => write_table(table, text, meter, depth + 1)?,
        Value::Table(_) => return Err(Error::runtime("Cannot serialise, excessive nesting")),
        other => return Err(Error::runtime(format!("Cannot serialise {}: not supported", other.type_name()))),
    }
    Ok(())
}

/// A table whose keys are 1 to n is an array. Any other is an object, the empty one too.
fn write_table(table: &Table, text: &mut String, meter: &Meter, depth: usize) -> Result<()> {
    let length = table.sequence_values::<Value>().count();
    let is_array = length > 0 && table.pairs::<Value, Value>().nth(length).is_none();
    text.push(if is_array { '[' } else { '{' });
    let mut separator = "";
    let mut item = |key: Option<LuaString>, value: Value| {
        text.push_str(std::mem::replace(&mut separator, ","));
        if let Some(key) = key {
            write(&Value::String(key), text, meter, depth)?;
            text.push(':');
        }
        write(&value, text, meter, depth)
    };
    if is_array {
        table.sequence_values().try_for_each(|value| item(None, value?))?;
    } else {
        table.for_each(|key, value| item(Some(key), value))?;
    }
    text.push(if is_array { ']' } else { '}' });
    Ok(())
}

pub fn decode(lua: &Lua, text: &LuaString, meter: &Meter) -> Result<Value> {
    // The parsed form takes up to sixteen times the text, outside Lua's own count.
    if text.as_bytes().len() > meter.memory() / 16 {
        meter.stop(Overrun::Memory);
    }
    meter.check()?;
    from_json(lua, &serde_json::from_slice(&text.as_bytes()).map_err(Error::runtime)?, meter)
}

fn from_json(lua: &Lua, json: &Json, meter: &Meter) -> Result<Value> {
    meter.check()?;
    Ok(match json {
        Json::Null => Value::NULL,
        Json::Bool(value) => Value::Boolean(*value),
        Json::Number(number) => Value::Number(number.as_f64().unwrap_or(f64::NAN)),
        Json::String(text) => Value::String(lua.create_string(text)?),
        Json::Array(items) => {
            let table = lua.create_table_with_capacity(items.len(), 0)?;
            items.iter().try_for_each(|item| table.raw_push(from_json(lua, item, meter)?))?;
            Value::Table(table)
        }
        Json::Object(fields) => {
            let table = lua.create_table_with_capacity(0, fields.len())?;
            fields.iter().try_for_each(|(name, item)| table.raw_set(name.as_str(), from_json(lua, item, meter)?))?;
            Value::Table(table)
        }
    })
}
