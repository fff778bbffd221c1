//! Lua's string patterns. Lua's own matcher can backtrack for years without running an instruction, where no budget
//! would stop it, so scripts get this one, which looks at the clock.

use mlua::{Error, Lua, LuaString, MultiValue, Result, Value};

use super::budget::Meter;

const MAX_CAPTURES: usize = 32;
const MAX_DEPTH: usize = 200;
const STEPS_PER_CHECK: usize = 1 << 14;

#[derive(Clone, Copy)]
enum Capture {
    Open(usize),
    Text(usize, usize),
    Position(usize),
}

struct Matcher<'a> {
    text: &'a [u8],
    captures: Vec<Capture>,
    steps: usize,
    meter: &'a Meter,
}

/// `string.find`: the first and last position of the match, then its captures.
pub fn find(
    lua: &Lua,
    meter: &Meter,
    (text, pattern, from, is_plain): (LuaString, LuaString, Option<f64>, bool),
) -> Result<MultiValue> {
    let text = text.as_bytes();
    let pattern = pattern.as_bytes();
    let from = from.unwrap_or(1.0) as i64;
    let from = if from < 0 { from.saturating_add(text.len() as i64) } else { from - 1 };
    let from = from.clamp(0, text.len() as i64) as usize;
    let mut matcher = Matcher { text: &text, captures: Vec::new(), steps: 0, meter };
    let found = if is_plain || !pattern.iter().any(|byte| b"^$*+?.([%-".contains(byte)) {
        memchr::memmem::find(&text[from..], &pattern).map(|at| (from + at, from + at + pattern.len()))
    } else {
        matcher.search(&pattern, from)?
    };
    let Some((start, end)) = found else { return Ok(MultiValue::from_vec(vec![Value::Nil])) };
    let captures = matcher.captures.iter().map(|capture| match *capture {
        Capture::Text(start, end) => lua.create_string(&text[start..end]).map(Value::String),
        Capture::Position(at) => Ok(Value::Number(at as f64 + 1.0)),
        Capture::Open(_) => Err(Error::runtime("unfinished capture")),
    });
    [start + 1, end].into_iter().map(|at| Ok(Value::Number(at as f64))).chain(captures).collect()
}

fn malformed(why: &str) -> Error {
    Error::runtime(format!("malformed pattern ({why})"))
}

/// Splits off the first element that stands for one byte: a literal, `.`, `%a` or `[set]`.
fn split_class(pattern: &[u8]) -> Result<(&[u8], &[u8])> {
    let length = match pattern {
        [b'%'] => return Err(malformed("ends with '%'")),
        [b'%', ..] => 2,
        [b'[', rest @ ..] => {
            let first = 1 + usize::from(rest.first() == Some(&b'^'));
            let mut at = first;
            while *pattern.get(at).ok_or_else(|| malformed("missing ']'"))? != b']' || at == first {
                at += if pattern[at] == b'%' { 2 } else { 1 };
            }
            at + 1
        }
        _ => 1,
    };
    Ok(pattern.split_at(length))
}

fn fits(class: &[u8], byte: u8) -> bool {
    match class {
        [b'.'] => true,
        [b'%', name] => fits_named(*name, byte),
        [b'[', b'^', set @ .., b']'] => !is_in(set, byte),
        [b'[', set @ .., b']'] => is_in(set, byte),
        literal => literal == [byte],
    }
}

fn fits_named(name: u8, byte: u8) -> bool {
    let fits = match name.to_ascii_lowercase() {
        b'a' => byte.is_ascii_alphabetic(),
        b'c' => byte.is_ascii_control(),
        b'd' => byte.is_ascii_digit(),
        b'l' => byte.is_ascii_lowercase(),
        b'p' => byte.is_ascii_punctuation(),
        b's' => byte.is_ascii_whitespace() || byte == 0x0b,
        b'u' => byte.is_ascii_uppercase(),
        b'w' => byte.is_ascii_alphanumeric(),
        b'x' => byte.is_ascii_hexdigit(),
        b'z' => byte == 0,
        _ => return name == byte,
    };
    fits != name.is_ascii_uppercase()
}

fn is_in(mut set: &[u8], byte: u8) -> bool {
    loop {
        let (fits, rest) = match set {
            [] => return false,
            [b'%', name, rest @ ..] => (fits_named(*name, byte), rest),
            [low, b'-', high, rest @ ..] => ((*low..=*high).contains(&byte), rest),
            [only, rest @ ..] => (*only == byte, rest),
        };
        if fits {
            return true;
        }
        set = rest;
    }
}

impl Matcher<'_> {
    fn search(&mut self, pattern: &[u8], from: usize) -> Result<Option<(usize, usize)>> {
        let (pattern, last) = pattern.strip_prefix(b"^").map_or((pattern, self.text.len()), |rest| (rest, from));
        for start in from..=last {
            if let Some(end) = self.rest(pattern, start, 0)? {
                return Ok(Some((start, end)));
            }
        }
        Ok(None)
    }

    fn spend(&mut self, steps: usize) -> Result<()> {
        self.steps += steps;
        if self.steps >= STEPS_PER_CHECK {
            self.steps = 0;
            self.meter.check()?;
        }
        Ok(())
    }

    fn fits_at(&mut self, class: &[u8], at: usize) -> Result<bool> {
        self.spend(class.len())?;
        Ok(self.text.get(at).is_some_and(|byte| fits(class, *byte)))
    }

    /// Where a match of `pattern` from `at` ends. On failure the captures are as they were.
    fn rest(&mut self, mut pattern: &[u8], mut at: usize, depth: usize) -> Result<Option<usize>> {
        if depth > MAX_DEPTH {
            return Err(Error::runtime("pattern too complex"));
        }
        loop {
            self.spend(1)?;
            let (next, rest) = match pattern {
                [] => return Ok(Some(at)),
                [b'$'] => return Ok((at == self.text.len()).then_some(at)),
                [b'(', b')', rest @ ..] => return self.open(Capture::Position(at), rest, at, depth),
                [b'(', rest @ ..] => return self.open(Capture::Open(at), rest, at, depth),
                [b')', rest @ ..] => return self.close(rest, at, depth),
                [b'%', b'b', opening, closing, rest @ ..] => (self.balanced(*opening, *closing, at)?, rest),
                [b'%', b'b', ..] => return Err(Error::runtime("unbalanced pattern")),
                [b'%', b'f', set @ ..] if set.starts_with(b"[") => {
                    let (set, rest) = split_class(set)?;
                    self.spend(set.len())?;
                    let is_inside = |at: usize| fits(set, self.text.get(at).copied().unwrap_or(0));
                    ((!is_inside(at.wrapping_sub(1)) && is_inside(at)).then_some(at), rest)
                }
                [b'%', b'f', ..] => return Err(Error::runtime("missing '[' after '%f' in pattern")),
                [b'%', digit @ b'0'..=b'9', rest @ ..] => (self.repeated(*digit, at)?, rest),
                _ => match split_class(pattern)? {
                    (class, [count @ (b'?' | b'*' | b'+' | b'-'), rest @ ..]) => {
                        return self.counted(class, *count, rest, at, depth + 1);
                    }
                    (class, rest) => (self.fits_at(class, at)?.then_some(at + 1), rest),
                },
            };
            let Some(next) = next else { return Ok(None) };
            pattern = rest;
            at = next;
        }
    }

    fn counted(&mut self, class: &[u8], count: u8, rest: &[u8], at: usize, depth: usize) -> Result<Option<usize>> {
        let mut end = at;
        while count != b'-' && (count != b'?' || end == at) && self.fits_at(class, end)? {
            end += 1;
        }
        if count == b'+' && end == at {
            return Ok(None);
        }
        loop {
            match self.rest(rest, end, depth)? {
                None if count == b'-' && self.fits_at(class, end)? => end += 1,
                None if count != b'-' && end > at + usize::from(count == b'+') => end -= 1,
                outcome => return Ok(outcome),
            }
        }
    }

    fn open(&mut self, capture: Capture, rest: &[u8], at: usize, depth: usize) -> Result<Option<usize>> {
        if self.captures.len() == MAX_CAPTURES {
            return Err(Error::runtime("too many captures"));
        }
        self.captures.push(capture);
        let end = self.rest(rest, at, depth + 1)?;
        self.captures.pop_if(|_| end.is_none());
        Ok(end)
    }

    fn close(&mut self, rest: &[u8], at: usize, depth: usize) -> Result<Option<usize>> {
        let innermost = self.captures.iter().enumerate().rfind(|(_, capture)| matches!(capture, Capture::Open(_)));
        let Some((index, &Capture::Open(start))) = innermost else {
            return Err(Error::runtime("invalid pattern capture"));
        };
        self.captures[index] = Capture::Text(start, at);
        let end = self.rest(rest, at, depth + 1)?;
        if end.is_none() {
            self.captures[index] = Capture::Open(start);
        }
        Ok(end)
    }

    fn balanced(&mut self, opening: u8, closing: u8, at: usize) -> Result<Option<usize>> {
        if self.text.get(at) != Some(&opening) {
            return Ok(None);
        }
        let mut open = 1;
        let length = self.text[at + 1..].iter().position(|byte| {
            open += if *byte == closing { -1 } else { i64::from(*byte == opening) };
            open == 0
        });
        self.spend(length.unwrap_or(self.text.len() - at))?;
        Ok(length.map(|length| at + length + 2))
    }

    fn repeated(&mut self, digit: u8, at: usize) -> Result<Option<usize>> {
        match self.captures.get(usize::from(digit.wrapping_sub(b'1'))) {
            Some(&Capture::Text(start, end)) => {
                self.spend(end - start)?;
                Ok(self.text[at..].starts_with(&self.text[start..end]).then_some(at + end - start))
            }
            Some(Capture::Position(_)) => Ok(None),
            _ => Err(Error::runtime("invalid capture index")),
        }
    }
}
