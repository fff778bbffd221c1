//! Reads a command's syntax line into the tree that `COMMAND DOCS` sends, from which `redis-cli` makes its hints.
//!
//! `[a]` is optional, `(a)` is a group, `a | b` is a choice and `a...` repeats. A keyword is in capitals.

use std::iter::Peekable;

pub struct Argument {
    pub name: &'static str,
    /// The keyword that comes first, or that is the whole argument.
    pub token: Option<&'static str>,
    pub kind: Kind,
    pub is_optional: bool,
    pub repeats: bool,
}

pub enum Kind {
    Value(&'static str),
    Keyword,
    OneOf(Vec<Argument>),
    Block(Vec<Argument>),
}

impl Argument {
    fn new(name: &'static str, kind: Kind) -> Self {
        Self { name, token: matches!(kind, Kind::Keyword).then_some(name), kind, is_optional: false, repeats: false }
    }

    fn word(word: &'static str) -> Self {
        let kind = match word {
            "key" | "source" | "destination" => Kind::Value("key"),
            "score" | "increment" | "weight" | "timeout" => Kind::Value("double"),
            "count" | "offset" | "numkeys" | "cursor" | "limit" | "seconds" | "milliseconds" => Kind::Value("integer"),
            _ if word.starts_with(char::is_uppercase) => Kind::Keyword,
            _ => Kind::Value("string"),
        };
        Self::new(word, kind)
    }

    /// A sequence as one argument. A leading keyword becomes the token of the rest.
    fn joined(mut parts: Vec<Self>) -> Self {
        let has_token = parts.len() > 1 && matches!(parts[0].kind, Kind::Keyword);
        let token = has_token.then(|| parts.remove(0).name);
        let whole = if parts.len() == 1 { parts.remove(0) } else { Self::new("block", Kind::Block(parts)) };
        Self { token: token.or(whole.token), ..whole }
    }
}

pub fn parse(syntax: &'static str) -> Vec<Argument> {
    const MARKS: [char; 6] = ['[', ']', '(', ')', '|', ' '];
    let pieces = syntax.split_inclusive(MARKS).flat_map(|piece| {
        let (word, mark) = piece.split_at(piece.find(MARKS).unwrap_or(piece.len()));
        let (word, dots) = word.split_at(word.find("...").unwrap_or(word.len()));
        [word, dots, mark.trim()]
    });
    sequence(&mut pieces.filter(|piece| !piece.is_empty()).peekable())
}

fn sequence(pieces: &mut Peekable<impl Iterator<Item = &'static str>>) -> Vec<Argument> {
    let mut arguments = Vec::new();
    while let Some(piece) = pieces.next_if(|piece| !["]", ")", "|"].contains(piece)) {
        let mut argument = if piece == "[" || piece == "(" { group(pieces) } else { Argument::word(piece) };
        argument.is_optional |= piece == "[";
        argument.repeats |= pieces.next_if_eq(&"...").is_some();
        arguments.push(argument);
    }
    arguments
}

fn group(pieces: &mut Peekable<impl Iterator<Item = &'static str>>) -> Argument {
    let mut choices = vec![Argument::joined(sequence(pieces))];
    while pieces.next() == Some("|") {
        choices.push(Argument::joined(sequence(pieces)));
    }
    if choices.len() == 1 { choices.remove(0) } else { Argument::new("choice", Kind::OneOf(choices)) }
}
