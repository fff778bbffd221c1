//! The admin port's parser must never panic, must keep to its limits, must read the same however the bytes are split,
//! and must read back any command that is written out again.
//!
//!     cargo fuzz run --sanitizer none resp -- -dict=fuzz/resp.dict -max_total_time=600

#![no_main]

#[path = "../../src/admin/protocol/parser.rs"]
mod parser;

use parser::{Limits, Malformed, Parser};

const SMALL: Limits = Limits { arguments: 10, argument_bytes: 200, command_bytes: 600 };
const LARGE: Limits = Limits { arguments: 1 << 22, argument_bytes: 64 << 20, command_bytes: 128 << 20 };

type Command = Vec<Vec<u8>>;

/// Feeds the parser `step` more bytes at a time.
fn read(bytes: &[u8], step: usize, limits: &Limits) -> (Vec<Command>, Option<Malformed>) {
    let mut buffer = bytes.to_vec();
    let mut parser = Parser::default();
    let mut commands = Vec::new();
    let mut start = 0;
    let mut end = 0;
    loop {
        match parser.parse(&mut buffer[start..end], limits) {
            Ok(Some(length)) => {
                let command: Command = parser.arguments(&buffer[start..start + length]).map(Vec::from).collect();
                assert!(length > 0 && command.len() <= limits.arguments);
                assert!(command.iter().all(|argument| argument.len() <= limits.argument_bytes));
                assert_eq!(parser.held_bytes(), command.len() * 2 * size_of::<usize>());
                commands.push(command);
                start += length;
                parser.shrink();
            }
            Ok(None) if end == bytes.len() => return (commands, None),
            Ok(None) => end = bytes.len().min(end + step),
            Err(malformed) => return (commands, Some(malformed)),
        }
    }
}

fn write(command: &Command) -> Vec<u8> {
    let bulk = |argument: &Vec<u8>| [format!("${}\r\n", argument.len()).as_bytes(), argument, b"\r\n"].concat();
    format!("*{}\r\n", command.len()).bytes().chain(command.iter().flat_map(bulk)).collect()
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [choice, bytes @ ..] = input else { return };
    let limits = if choice & 1 == 0 { &SMALL } else { &LARGE };
    let whole = read(bytes, bytes.len(), limits);
    assert_eq!(whole, read(bytes, usize::from(choice >> 1) + 1, limits));
    let again: Vec<u8> = whole.0.iter().flat_map(write).collect();
    assert_eq!(read(&again, again.len(), &LARGE), (whole.0, None));
    let by_std = str::from_utf8(bytes).ok().and_then(|text| text.parse().ok().filter(|n: &i64| n.to_string() == text));
    assert_eq!(parser::integer(bytes), by_std);
});
