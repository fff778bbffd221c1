//! How each kind of value is spelled.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use bytesize::ByteSize;
use http::{HeaderName, HeaderValue, Method, StatusCode};
use ipnet::{IpNet, Ipv4Net};
use jiff::tz::TimeZone;

use super::error::closest;
use super::value::ConfigValue;
use crate::address::{Address, HttpUrl, Upstream};
use crate::limiter::StoreUrl;
use crate::policy::{Limits, PathPattern, Share, Source, Span};

macro_rules! value_by_from_str {
    ($($type:ty => $expected:literal,)*) => {$(
        impl ConfigValue for $type {
            const EXPECTED: &'static str = $expected;

            fn read(text: &str) -> Result<Self, String> {
                text.parse()
            }

            fn to_text(&self) -> String {
                self.to_string()
            }
        }
    )*};
}

value_by_from_str! {
    Address => "an address such as \"127.0.0.1:8080\" or \"unix:/run/a.sock\"",
    Upstream => "host:port, or a URL with http://, https://, h2c:// or unix:",
    Limits => "a limit such as \"100/min\", or \"unlimited\"",
    Span => "a duration such as \"30s\" or \"1h\"",
    Share => "a share such as \"80%\"",
    PathPattern => "a path such as \"/api/**\"",
    StoreUrl => "a URL with redis://, rediss://, redis+sentinel:// or redis+cluster://",
    HttpUrl => "a URL such as \"https://id.example.com/.well-known/jwks.json\"",
}

/// Implements [`ConfigValue`] from a reader that returns an `Option`, and a writer.
macro_rules! value {
    ($type:ty, $expected:literal, $read:expr, $spell:expr) => {
        impl ConfigValue for $type {
            const EXPECTED: &'static str = $expected;

            fn read(text: &str) -> Result<Self, String> {
                let read: fn(&str) -> Option<Self> = $read;
                read(text).ok_or_else(|| format!("expected {}, found {text:?}", Self::EXPECTED))
            }

            fn to_text(&self) -> String {
                let spell: fn(&Self) -> String = $spell;
                spell(self)
            }
        }
    };
}

value!(String, "text", |text| Some(text.into()), String::clone);
value!(PathBuf, "a file's path", |text| (!text.is_empty()).then(|| text.into()), |path| path.display().to_string());
value!(HeaderName, "a header's name", |text| text.parse().ok(), HeaderName::to_string);
value!(HeaderValue, "text that a header can hold", |text| text.parse().ok(), |value| {
    String::from_utf8_lossy(value.as_bytes()).into()
});
value!(
    StatusCode,
    "a status from 200 to 599",
    |text| text.parse().ok().filter(|status: &StatusCode| (200..600).contains(&status.as_u16())),
    |status| status.as_str().into()
);
value!(
    TimeZone,
    "an IANA time zone such as \"Europe/Berlin\" or \"UTC\"",
    // `localtime` is only a link to whatever each machine is set to.
    |text| TimeZone::get(text).ok().filter(|zone| !zone.is_unknown() && zone.iana_name() != Some("localtime")),
    |zone| zone.iana_name().unwrap_or("UTC").into()
);
value!(IpNet, "an address or a network such as \"10.0.0.0/8\"", read_network, IpNet::to_string);
value!(RangeInclusive<u16>, "a status such as 401, or a class such as \"4xx\"", read_statuses, |range| {
    if range.start() == range.end() { range.start().to_string() } else { format!("{}xx", range.start() / 100) }
});

/// A Unix socket's permissions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SocketMode(pub u32);

value!(
    SocketMode,
    "a mode in quotes, such as \"660\", that lets the owner read and write",
    // That also catches an octal number without quotes, which arrives here in decimal.
    |text| u32::from_str_radix(text, 8).ok().filter(|mode| (0o600..=0o777).contains(mode)).map(SocketMode),
    |mode| format!("{:o}", mode.0)
);

/// Clients' addresses are compared as IPv4 wherever they can be, so networks must be too.
fn read_network(text: &str) -> Option<IpNet> {
    let network = text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from))?;
    match (network.addr().to_canonical(), network) {
        (IpAddr::V4(address), IpNet::V6(mapped)) => {
            Ipv4Net::new(address, mapped.prefix_len().checked_sub(96)?).ok().map(IpNet::V4)
        }
        _ => Some(network),
    }
    .map(|network| network.trunc())
}

fn read_statuses(text: &str) -> Option<RangeInclusive<u16>> {
    let lower = text.to_ascii_lowercase();
    let first = lower.replace("xx", "00").parse().ok()?;
    let last = lower.replace("xx", "99").parse().ok()?;
    (first >= 100 && last < 600 && last - first < 100).then_some(first..=last)
}

impl ConfigValue for Source {
    const EXPECTED: &'static str = "a key source such as \"ip\" or \"header:X-Api-Key\"";

    fn read(text: &str) -> Result<Self, String> {
        let (kind, name) = text.split_once(':').unwrap_or((text, ""));
        Self::parse(kind.trim(), name.trim()).unwrap_or_else(|| {
            let forms: Vec<&str> = Self::forms().collect();
            Err(format!("expected one of {}, found {text:?}{}", forms.join(", "), closest(kind.trim(), &forms)))
        })
    }

    fn to_text(&self) -> String {
        self.to_string()
    }
}

impl ConfigValue for Method {
    const EXPECTED: &'static str = "a method such as \"GET\"";

    fn read(text: &str) -> Result<Self, String> {
        const USUAL: [&str; 8] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE"];
        let upper = text.to_ascii_uppercase();
        if matches!(upper.as_str(), "*" | "ANY" | "ALL") {
            return Err("leave `method` out to match every method".into());
        }
        if let Some(usual) = USUAL.iter().find(|usual| strsim::damerau_levenshtein(usual, &upper) == 1) {
            return Err(format!("unknown method {text:?}; did you mean `{usual}`?"));
        }
        let method = upper.parse().ok().filter(|_| !upper.contains('|'));
        method.ok_or_else(|| format!("expected one method, or a list such as [\"GET\", \"POST\"], found {text:?}"))
    }

    fn to_text(&self) -> String {
        self.to_string()
    }
}

/// A number of bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub usize);

impl Size {
    pub fn bytes(self) -> usize {
        self.0
    }
}

impl ConfigValue for Size {
    const EXPECTED: &'static str = "a size such as \"64KiB\" or \"256MiB\"";

    fn read(text: &str) -> Result<Self, String> {
        let size = text.parse::<ByteSize>().ok().and_then(|size| usize::try_from(size.0).ok());
        size.map(Self).ok_or_else(|| format!("expected {}, found {text:?}", Self::EXPECTED))
    }

    fn to_text(&self) -> String {
        let units = [(1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")];
        let (unit, name) = units.into_iter().find(|(unit, _)| self.0.is_multiple_of(*unit)).unwrap_or((1, "B"));
        format!("{}{name}", self.0 / unit)
    }
}

/// A value, or `"none"`.
impl<T: ConfigValue> ConfigValue for Option<T> {
    const EXPECTED: &'static str = T::EXPECTED;

    fn read(text: &str) -> Result<Self, String> {
        if ["none", "off"].iter().any(|word| text.eq_ignore_ascii_case(word)) {
            Ok(None)
        } else {
            T::read(text).map(Some)
        }
    }

    fn to_text(&self) -> String {
        self.as_ref().map_or_else(|| "none".into(), T::to_text)
    }
}

/// A web page's origin as a browser sends it, or `*`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin(pub String);

impl Origin {
    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

value!(Origin, "an origin such as \"https://app.example.com\", or \"*\"", read_origin, |origin| origin.0.clone());

fn read_origin(text: &str) -> Option<Origin> {
    let lower = text.trim_end_matches('/').to_ascii_lowercase();
    let default_port = if lower.starts_with("https:") { ":443" } else { ":80" };
    let is_origin =
        lower.split_once("://").is_some_and(|(_, host)| !host.is_empty() && !host.contains(['/', '*', ' ']));
    (is_origin || lower == "*").then(|| Origin(lower.strip_suffix(default_port).unwrap_or(&lower).into()))
}

/// Spells an enum as fixed words. With `new`, it declares it too, and the first word is its default.
macro_rules! words {
    (new $name:ident { $first:ident = $first_word:literal $(, $variant:ident = $word:literal)* }) => {
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub enum $name {
            #[default]
            $first,
            $($variant),*
        }

        words!($name { $first = $first_word $(, $variant = $word)* });
    };
    ($name:ident { $first:ident = $first_word:literal $(, $variant:ident = $word:literal)* }) => {
        impl $crate::config::value::ConfigValue for $name {
            const EXPECTED: &'static str = concat!("one of \"", $first_word, "\"" $(, ", \"", $word, "\"")*);
            fn read(text: &str) -> Result<Self, String> {
                let words = [$first_word $(, $word)*];
                let at = $crate::config::kinds::find_word(text, &words, Self::EXPECTED)?;
                Ok([Self::$first $(, Self::$variant)*][at])
            }
            fn to_text(&self) -> String {
                match self { Self::$first => $first_word, $(Self::$variant => $word),* }.into()
            }
        }
    };
}
pub(super) use words;

pub(super) fn find_word(text: &str, words: &[&str], expected: &str) -> Result<usize, String> {
    let found = words.iter().position(|word| word.eq_ignore_ascii_case(text));
    found.ok_or_else(|| format!("expected {expected}, found {text:?}{}", closest(text, words)))
}
