//! Which of a command's arguments are keys.

use crate::admin::protocol::{Args, parser};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keys {
    None,
    One,
    Two,
    All,
    AllButLast,
    /// The argument at this index says how many keys follow it.
    Counted(usize),
    /// A destination, then counted keys.
    OneThenCounted,
}

impl Keys {
    /// A count that is wrong selects no keys; the command then fails before it uses any.
    pub fn of<'a>(self, args: Args<'a>) -> impl Iterator<Item = &'a [u8]> + Clone {
        let counted = |at: usize| args[at + 1..].get(..parser::integer(args[at])?.try_into().ok()?);
        let (fixed, more) = match self {
            Self::None => (0, None),
            Self::One => (1, None),
            Self::Two => (2, None),
            Self::All => (args.len(), None),
            Self::AllButLast => (args.len() - 1, None),
            Self::Counted(at) => (0, counted(at)),
            Self::OneThenCounted => (1, counted(1)),
        };
        args[..fixed].iter().chain(more.unwrap_or_default()).copied()
    }
}
