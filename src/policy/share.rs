//! A share of a limit, such as `80%`.

use std::fmt;
use std::str::FromStr;

use crate::zset::Weight;

/// From 1% to 100%.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Share(u8);

impl Share {
    pub fn percent(self) -> u8 {
        self.0
    }

    pub fn is_reached(self, used: Weight, count: Weight) -> bool {
        u128::from(used) * 100 >= u128::from(count) * u128::from(self.0)
    }
}

impl FromStr for Share {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let percent = text.strip_suffix('%').and_then(|number| number.trim().parse().ok());
        let share = percent.filter(|percent| (1..=100).contains(percent)).map(Self);
        share.ok_or_else(|| format!("expected a whole percentage from \"1%\" to \"100%\", found {text:?}"))
    }
}

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}%", self.0)
    }
}
