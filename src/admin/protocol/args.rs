//! Reading a command's arguments.

use super::error::{Error, Result};
use super::parser;

/// What follows the command's name. The table has checked their number against the command's arity.
pub type Args<'a> = &'a [&'a [u8]];

/// A copy, for a command that runs later.
pub fn owned(args: Args) -> Vec<Vec<u8>> {
    args.iter().map(|arg| arg.to_vec()).collect()
}

pub fn borrowed(args: &[Vec<u8>]) -> Vec<&[u8]> {
    args.iter().map(Vec::as_slice).collect()
}

/// Whether the argument is this keyword, in any case.
pub fn is(argument: &[u8], keyword: &str) -> bool {
    argument.eq_ignore_ascii_case(keyword.as_bytes())
}

/// What the argument means, among these keywords.
pub fn one_of<T: Copy>(argument: &[u8], keywords: &[(&str, T)]) -> Option<T> {
    keywords.iter().find(|(keyword, _)| is(argument, keyword)).map(|(_, meaning)| *meaning)
}

pub fn integer(argument: &[u8]) -> Result<i64> {
    parser::integer(argument).ok_or(Error::NOT_INTEGER)
}

pub fn at_least(least: i64, argument: &[u8], otherwise: &'static str) -> Result<usize> {
    let number = parser::integer(argument).filter(|number| *number >= least).ok_or(otherwise)?;
    Ok(number.try_into().unwrap_or(usize::MAX))
}

pub fn within(least: i64, most: i64, argument: &[u8]) -> Result<i64> {
    let number = Some(integer(argument)?).filter(|number| (least..=most).contains(number));
    number.ok_or_else(|| format!("ERR value is out of range, value must between {least} and {most}").into())
}

/// There is one database.
pub fn database(argument: &[u8]) -> Result {
    if within(i32::MIN.into(), i32::MAX.into(), argument)? == 0 { Ok(()) } else { Err(Error::NO_SUCH_DATABASE) }
}

/// The optional `ASYNC` or `SYNC` of a flush, which makes no difference here.
pub fn is_flush_mode(args: Args<'_>) -> bool {
    args.len() <= 1 && args.iter().all(|mode| is(mode, "async") || is(mode, "sync"))
}
