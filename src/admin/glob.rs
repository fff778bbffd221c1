//! Redis's patterns: `*`, `?`, `[a-z]`, `[^a]` and `\x`, over bytes.

/// Only the latest `*` is ever retried, so no pattern takes longer than its length times the text's.
pub fn matches(mut pattern: &[u8], mut text: &[u8]) -> bool {
    let mut retry: Option<(&[u8], &[u8])> = None;
    loop {
        match (pattern, text) {
            ([b'*'], _) | ([], []) => return true,
            ([b'*', rest @ ..], _) => (pattern, retry) = (rest, Some((rest, text))),
            (_, [byte, later @ ..]) if let Some(rest) = match_one(pattern, *byte) => (pattern, text) = (rest, later),
            _ => {
                let Some((after_star, [_, later @ ..])) = retry else { return false };
                (pattern, text, retry) = (after_star, later, Some((after_star, later)));
            }
        }
    }
}

/// The rest of the pattern, if its first element fits `byte`.
fn match_one(pattern: &[u8], byte: u8) -> Option<&[u8]> {
    let (fits, rest) = match pattern {
        [] => return None,
        [b'?', rest @ ..] => (true, rest),
        [b'[', b'^', class @ ..] => {
            let (is_in, rest) = in_class(class, byte);
            (!is_in, rest)
        }
        [b'[', class @ ..] => in_class(class, byte),
        [b'\\', literal, rest @ ..] | [literal, rest @ ..] => (*literal == byte, rest),
    };
    fits.then_some(rest)
}

fn in_class(mut class: &[u8], byte: u8) -> (bool, &[u8]) {
    let mut found = false;
    loop {
        let (from, to, rest) = match class {
            [b']', rest @ ..] | rest @ [] => return (found, rest),
            [b'\\', only, rest @ ..] => (only, only, rest),
            [from, b'-', to, rest @ ..] => (from, to, rest),
            [only, rest @ ..] => (only, only, rest),
        };
        found |= (from.min(to)..=from.max(to)).contains(&&byte);
        class = rest;
    }
}
