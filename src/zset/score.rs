//! A member's score.

/// A double that is neither NaN nor negative zero, so that scores are totally ordered.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub struct Score(f64);

impl Score {
    pub fn new(value: f64) -> Option<Self> {
        (!value.is_nan()).then_some(Self(value + 0.0))
    }

    /// Where infinities cancel, Redis makes the result zero.
    pub fn or_zero(value: f64) -> Self {
        Self::new(value).unwrap_or_default()
    }

    pub fn get(self) -> f64 {
        self.0
    }
}

impl From<super::EntryId> for Score {
    fn from(id: super::EntryId) -> Self {
        Self(super::log::score_of(id))
    }
}

/// The millisecond at which an entry with this score counts.
pub(super) fn time_of(score: f64) -> super::Millis {
    score.min(super::EntryId::MAX_MILLIS as f64).ceil() as super::Millis
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    Ascending,
    Descending,
}
