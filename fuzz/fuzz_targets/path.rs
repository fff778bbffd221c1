//! Whichever of the known steps a server takes with a path, the result must be among the path's spellings, and the
//! spellings must keep to their bound. The steps are written again here, in the plainest way.
//!
//!     cargo fuzz run --sanitizer none path -- -dict=fuzz/request.dict -max_total_time=300

#![no_main]
#![allow(dead_code, reason = "only a part of each file is fuzzed")]

#[path = "../../src/policy/spelling.rs"]
mod spelling;
#[path = "../../src/policy/text.rs"]
mod text;

use spelling::{Spellings, stems, with_unsendable_bytes_decoded};
use text::{fold_case, folds_to};

fn segments(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/')
}

fn before(text: &[u8], end: u8) -> &[u8] {
    text.split(|&byte| byte == end).next().unwrap()
}

fn drop_parameters(path: &[u8]) -> Vec<u8> {
    segments(path).map(|segment| before(segment, b';')).collect::<Vec<_>>().join(&b'/')
}

fn decode(path: &[u8]) -> Vec<u8> {
    percent_encoding::percent_decode(path).collect()
}

fn turn_backslashes(path: &[u8]) -> Vec<u8> {
    path.split(|&byte| byte == b'\\').collect::<Vec<_>>().join(&b'/')
}

fn merge_slashes(path: &[u8]) -> Vec<u8> {
    let is_repeat = |at: usize| at > 0 && path[at - 1..=at] == *b"//";
    (0..path.len()).filter(|&at| !is_repeat(at)).map(|at| path[at]).collect()
}

/// RFC 3986, section 5.2.4.
fn resolve_dots(path: &[u8]) -> Vec<u8> {
    let mut kept: Vec<&[u8]> = vec![b""];
    for segment in segments(path).skip(1) {
        match segment {
            b".." if kept.len() > 1 => _ = kept.pop(),
            b"." | b".." => {}
            _ => kept.push(segment),
        }
    }
    kept.extend((path.ends_with(b"/.") || path.ends_with(b"/..")).then_some(&b""[..]));
    kept.join(&b'/')
}

fn trim(path: &[u8]) -> Vec<u8> {
    segments(before(path, 0)).map(<[u8]>::trim_ascii_end).collect::<Vec<_>>().join(&b'/')
}

const STEPS: [fn(&[u8]) -> Vec<u8>; 9] = [
    drop_parameters,
    decode,
    decode,
    turn_backslashes,
    drop_parameters,
    resolve_dots,
    merge_slashes,
    resolve_dots,
    trim,
];

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [high, low, rest @ ..] = input else { return };
    // A request line cannot hold blanks or control characters.
    let path: Vec<u8> = [b'/'].into_iter().chain(rest.iter().copied().filter(|&byte| byte > b' ')).collect();
    let Some(spellings) = Spellings::of(&path) else { return };
    let spellings: Vec<&[u8]> = spellings.iter().collect();
    assert!(spellings.len() <= 25 || (spellings.len() - 1) * path.len() <= 16 * 1024);

    let taken = u16::from_be_bytes([*high, *low]);
    let steps = STEPS.iter().enumerate().filter(|(number, _)| taken >> number & 1 == 1);
    let routed = steps.fold(with_unsendable_bytes_decoded(&path).into_owned(), |path, (_, step)| step(&path));
    assert!(spellings.contains(&routed.as_slice()), "{}", routed.escape_ascii());

    assert!(spellings.iter().all(|spelling| spelling.starts_with(b"/") && spelling.len() <= path.len()));
    for stem in stems(&routed) {
        let suffix = routed.strip_prefix(stem).unwrap();
        assert!(suffix.starts_with(b".") && !stem.ends_with(b"/") && segments(suffix).skip(1).all(<[u8]>::is_empty));
    }
    assert!(folds_to(&routed, &fold_case(&routed)));
});
