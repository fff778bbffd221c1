//! What a command may do, and where it may run.

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Flags(u8);

impl Flags {
    pub const NONE: Self = Self(0);
    pub const WRITE: Self = Self(1);
    pub const READ: Self = Self(1 << 1);
    /// A write that can take more memory.
    pub const GROW: Self = Self(1 << 2 | Self::WRITE.0);
    /// A write that can wait.
    pub const BLOCK: Self = Self(1 << 3 | Self::WRITE.0);
    /// Keeps an `OnKeys` command out of scripts. No other kind can run in one.
    pub const NO_SCRIPT: Self = Self(1 << 4);
    /// Runs before the password is given.
    pub const NO_AUTH: Self = Self(1 << 5);
    /// Runs at once inside `MULTI`.
    pub const NO_QUEUE: Self = Self(1 << 6);
    /// The first argument is a script, to be compiled before any log is held.
    pub const COMPILE: Self = Self(1 << 7);

    pub const fn and(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn has(self, flag: Self) -> bool {
        self.0 & flag.0 == flag.0
    }

    /// As Redis names them.
    pub fn names(self) -> impl Iterator<Item = &'static str> {
        let names = [
            (Self::WRITE, "write"),
            (Self::READ, "readonly"),
            (Self::GROW, "denyoom"),
            (Self::BLOCK, "blocking"),
            (Self::NO_SCRIPT, "noscript"),
            (Self::NO_AUTH, "no_auth"),
        ];
        names.into_iter().filter(move |(flag, _)| self.has(*flag)).map(|(_, name)| name)
    }
}
