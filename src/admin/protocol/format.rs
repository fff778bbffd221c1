//! Replies as text, as `redis-cli` prints them.

use redis::Value;

/// As `redis-cli` prints a reply on a terminal, without the last line break.
pub fn for_terminal(value: &Value) -> String {
    match value {
        Value::Nil => "(nil)".into(),
        Value::Int(number) => format!("(integer) {number}"),
        Value::Double(number) => format!("(double) {number}"),
        Value::BulkString(bytes) => format!("\"{}\"", bytes.escape_ascii()).replace("\\'", "'"),
        Value::ServerError(_) => format!("(error) {}", as_text(value)),
        Value::Array(items) | Value::Set(items) if items.is_empty() => "(empty array)".into(),
        Value::Array(items) | Value::Set(items) => numbered(items.iter().map(for_terminal), ')'),
        Value::Map(pairs) => {
            numbered(pairs.iter().map(|(key, value)| format!("{} => {}", for_terminal(key), for_terminal(value))), '#')
        }
        _ => as_text(value),
    }
}

fn numbered(items: impl ExactSizeIterator<Item = String>, mark: char) -> String {
    let width = items.len().to_string().len();
    let indent = format!("\n{:1$}", "", width + 2);
    let lines =
        items.enumerate().map(|(index, item)| format!("{:>width$}{mark} {}", index + 1, item.replace('\n', &indent)));
    lines.collect::<Vec<_>>().join("\n")
}

/// Unquoted, but with no control character that could command a terminal.
pub fn as_text(value: &Value) -> String {
    let text = String::from_utf8_lossy(&for_pipe(value)).replace("\r\n", "\n");
    text.replace(|character: char| character.is_control() && character != '\n', "\u{fffd}")
}

/// As `redis-cli` prints a reply into a pipe, without the last line break.
pub fn for_pipe(value: &Value) -> Vec<u8> {
    let lines = |values: &mut dyn Iterator<Item = &Value>| values.map(for_pipe).collect::<Vec<_>>().join(&b'\n');
    match value {
        Value::Okay => b"OK".into(),
        Value::Int(number) => number.to_string().into(),
        Value::Double(number) => number.to_string().into(),
        Value::Boolean(value) => format!("({value})").into(),
        Value::BulkString(bytes) => bytes.clone(),
        Value::SimpleString(text) | Value::VerbatimString { text, .. } => text.clone().into(),
        Value::ServerError(error) => format!("{} {}", error.code(), error.details().unwrap_or_default()).into(),
        Value::Array(items) | Value::Set(items) => lines(&mut items.iter()),
        Value::Map(pairs) => lines(&mut pairs.iter().flat_map(|(key, value)| [key, value])),
        _ => Vec::new(),
    }
}
