//! How keys are named, and which shard holds each.

pub const LOG_PREFIX: &str = "rate:";
pub const LOG_SHARDS: usize = 64;

/// A set that belongs to a client's log, and is named after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Companion {
    /// The highest score is when the ban ends.
    Ban = 1,
    /// The ids of requests in flight.
    Busy = 2,
    /// The member is a limit, and its score is when the override ends.
    Override = 3,
}

impl Companion {
    pub const ALL: [Self; 3] = [Self::Ban, Self::Busy, Self::Override];

    pub fn suffix(self) -> &'static str {
        match self {
            Self::Ban => ":ban",
            Self::Busy => ":busy",
            Self::Override => ":override",
        }
    }
}

/// The parts of `rate:<policy>:<client>[:ban|:busy|:override]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogName<'a> {
    /// The whole name less a companion's suffix.
    pub log: &'a [u8],
    pub policy: &'a [u8],
    pub client: &'a [u8],
    pub companion: Option<Companion>,
}

impl<'a> LogName<'a> {
    pub fn parse(name: &'a [u8]) -> Option<Self> {
        let rest = name.strip_prefix(LOG_PREFIX.as_bytes())?;
        let colon = memchr::memchr(b':', rest)?;
        let policy = &rest[..colon];
        let client = &rest[colon + 1..];
        let companion = Companion::ALL.into_iter().find(|kind| client.ends_with(kind.suffix().as_bytes()));
        let cut = companion.map_or(0, |kind| kind.suffix().len());
        Some(Self { log: &name[..name.len() - cut], policy, client: &client[..client.len() - cut], companion })
    }
}

/// A name with its hash and shard worked out.
#[derive(Clone, Copy)]
pub struct Key<'a> {
    pub(super) stem: &'a [u8],
    pub(super) companion: Option<Companion>,
    pub(super) hash: u32,
    shard: ShardId,
}

impl<'a> Key<'a> {
    pub(super) fn of_log(stem: &'a [u8], hash: u64) -> Self {
        Self { stem, companion: None, hash: hash as u32, shard: ShardId(((hash >> 32) as usize % LOG_SHARDS) as u8) }
    }

    pub(super) fn of_operator(stem: &'a [u8], hash: u64) -> Self {
        Self { stem, companion: None, hash: hash as u32, shard: ShardId::OPERATOR }
    }

    /// Only the hash's top bits change, so looking for a companion reads the index group that its log has just read.
    pub fn companion(self, companion: Companion) -> Self {
        Self { companion: Some(companion), hash: self.hash ^ ((companion as u32) << 30), ..self }
    }

    pub fn shard(self) -> ShardId {
        self.shard
    }

    pub(super) fn suffix(self) -> &'static [u8] {
        self.companion.map_or("", Companion::suffix).as_bytes()
    }

    pub(super) fn is(self, name: &[u8]) -> bool {
        match self.companion {
            None => name == self.stem,
            Some(_) => name.strip_suffix(self.suffix()) == Some(self.stem),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShardId(u8);

impl ShardId {
    /// First in the lock order, so that nobody waits for it while holding a shard of logs.
    pub const OPERATOR: Self = Self(LOG_SHARDS as u8);

    pub fn index(self) -> usize {
        usize::from(self.0)
    }
}

/// A set of shards.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Shards(u128);

impl Shards {
    pub const NONE: Self = Self(0);
    pub const LOGS: Self = Self((1 << LOG_SHARDS) - 1);
    pub const OPERATOR: Self = Self(1 << LOG_SHARDS);
    pub const ALL: Self = Self(Self::LOGS.0 | Self::OPERATOR.0);

    pub fn with(self, shard: ShardId) -> Self {
        Self(self.0 | (1 << shard.0))
    }

    /// In lock order: from the highest index down.
    pub fn iter(self) -> impl Iterator<Item = ShardId> {
        let mut rest = self.0;
        std::iter::from_fn(move || {
            let index = rest.checked_ilog2()?;
            rest ^= 1 << index;
            Some(ShardId(index as u8))
        })
    }
}

impl From<ShardId> for Shards {
    fn from(shard: ShardId) -> Self {
        Self::NONE.with(shard)
    }
}

impl FromIterator<ShardId> for Shards {
    fn from_iter<I: IntoIterator<Item = ShardId>>(shards: I) -> Self {
        shards.into_iter().fold(Self::NONE, Self::with)
    }
}
