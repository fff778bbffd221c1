//! Which requests a rule is about.

use std::net::IpAddr;

use http::header::HOST;
use http::{HeaderName, Method};
use ipnet::IpNet;

use super::body::{Field, Found};
use super::forwarding::ipv4_inside;
use super::glob::{Glob, Reading};
use super::method;
use super::path::{PathPattern, segments};
use super::problem::Problem;
use super::request::Facts;

/// What a header or a query parameter must be.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ValueRule {
    Present,
    Absent,
    AnyOf(Vec<Glob>),
}

impl ValueRule {
    fn holds(&self, mut values: impl Iterator<Item = impl AsRef<[u8]>>, reading: Reading) -> bool {
        match (self, reading) {
            // An application may read an empty value as present or as absent.
            (Self::Present, Reading::Any) => values.next().is_some(),
            (Self::Present, Reading::All) => reading.holds(values, |value| !value.as_ref().is_empty()),
            (Self::Absent, Reading::Any) => values.all(|value| value.as_ref().is_empty()),
            (Self::Absent, Reading::All) => values.next().is_none(),
            (Self::AnyOf(globs), _) => {
                reading.holds(values, |value| globs.iter().any(|glob| glob.fits(value.as_ref(), reading)))
            }
        }
    }
}

/// What a field of the request's body must be.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JsonRule {
    field: Field,
    globs: Vec<Glob>,
}

impl JsonRule {
    pub fn new(pointer: &str, globs: Vec<Glob>) -> Self {
        Self { field: Field::of_pointer(pointer), globs }
    }

    fn holds(&self, facts: &Facts<'_>, reading: Reading) -> bool {
        let fits = |found: &Found| {
            let values = found.items.iter().chain(Some(&found.unexpanded).filter(|value| value.0.is_some()));
            reading.holds(values, |value| {
                value.0.as_ref().is_some_and(|text| self.globs.iter().any(|glob| glob.fits(text, reading)))
            })
        };
        // The field is looked for in the query too, which the application may ignore.
        let fits_without_query = || {
            facts.request.uri.query().is_none()
                || facts.content().and_then(|content| content.find(&self.field, b"")).is_ok_and(|found| fits(&found))
        };
        match facts.field(self.field.clone()) {
            Ok(found) => fits(&found) && (reading == Reading::Any || fits_without_query()),
            Err(Problem::BodyUnread) => {
                facts.leave_undecided();
                false
            }
            // The application may still read it, and find anything.
            Err(_) => reading == Reading::Any,
        }
    }
}

/// Every field must hold. An empty one always does; in a list, any item will do.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Matcher {
    pub paths: Vec<PathPattern>,
    pub methods: Vec<Method>,
    pub hosts: Vec<Glob>,
    pub ips: Vec<IpNet>,
    pub headers: Vec<(HeaderName, ValueRule)>,
    pub query: Vec<(String, ValueRule)>,
    pub domains: Vec<Glob>,
    pub descriptor: Vec<(String, ValueRule)>,
    pub json: Vec<JsonRule>,
}

impl Matcher {
    pub(super) fn fits(&self, facts: &Facts<'_>, reading: Reading) -> bool {
        let request = &facts.request;
        if facts.descriptor.is_some() || self.reads_descriptor() {
            return self.fits_descriptor(facts, reading);
        }
        (self.paths.is_empty()
            || reading.holds(facts.paths(reading), |path| self.paths.iter().any(|pattern| pattern.fits(path, reading))))
            && (self.ips.is_empty() || self.ip_fits(request.ip, reading))
            && (self.hosts.is_empty()
                || request.host().is_some_and(|host| self.hosts.iter().any(|glob| glob.fits(&host, Reading::Any))))
            && self.query.iter().all(|(name, rule)| rule.holds(request.query_values(name), reading))
            && self.headers.iter().all(|(name, rule)| {
                // A gateway in front strips only the header's true name, so a look-alike must earn nothing.
                let look_alike_only =
                    || !request.headers.contains_key(name) && name != HOST && *rule != ValueRule::Absent;
                rule.holds(request.header_values(name), reading) && !(reading == Reading::All && look_alike_only())
            })
            && (self.methods.is_empty() || method::fits(&self.methods, facts, reading))
            && self.json.iter().all(|rule| rule.holds(facts, reading))
    }

    fn fits_descriptor(&self, facts: &Facts<'_>, reading: Reading) -> bool {
        let Some(descriptor) = facts.descriptor.filter(|_| !self.reads_http()) else { return false };
        (self.domains.is_empty() || self.domains.iter().any(|glob| glob.fits(descriptor.domain, reading)))
            && (self.ips.is_empty() || self.ip_fits(facts.request.ip, reading))
            && self.descriptor.iter().all(|(key, rule)| rule.holds(descriptor.values(key), reading))
    }

    pub fn reads_descriptor(&self) -> bool {
        !(self.domains.is_empty() && self.descriptor.is_empty())
    }

    /// Whether it has a field that only an HTTP request can fit.
    pub fn reads_http(&self) -> bool {
        !(self.paths.is_empty()
            && self.methods.is_empty()
            && self.hosts.is_empty()
            && self.headers.is_empty()
            && self.query.is_empty()
            && self.json.is_empty())
    }

    /// The IPv4 address inside a NAT64 or tunnel address restricts its client too.
    fn ip_fits(&self, ip: IpAddr, reading: Reading) -> bool {
        let is_listed = |ip: IpAddr| self.ips.iter().any(|net| net.contains(&ip));
        is_listed(ip) || (reading == Reading::Any && ipv4_inside(ip).is_some_and(|inside| is_listed(inside.into())))
    }

    /// The segment that `{name}` stands for, still percent-encoded, in the most usual spelling that fits.
    pub(super) fn capture<'f>(&self, facts: &'f Facts<'_>, name: &str) -> Option<&'f [u8]> {
        facts.paths(Reading::Any).find_map(|path| {
            let pattern = self.paths.iter().find(|pattern| pattern.fits(path, Reading::Any))?;
            segments(path).nth(pattern.position(name)?)
        })
    }

    /// Whether every request that fits `other` fits this. It may say no when the answer is yes.
    pub fn covers(&self, other: &Self) -> bool {
        fn covered<T>(outer: &[T], inner: &[T], covers: impl Fn(&T, &T) -> bool) -> bool {
            outer.is_empty() || (!inner.is_empty() && inner.iter().all(|b| outer.iter().any(|a| covers(a, b))))
        }
        covered(&self.paths, &other.paths, PathPattern::covers)
            && covered(&self.methods, &other.methods, Method::eq)
            && covered(&self.hosts, &other.hosts, Glob::eq)
            && covered(&self.domains, &other.domains, Glob::eq)
            && self.descriptor.iter().all(|rule| other.descriptor.contains(rule))
            && covered(&self.ips, &other.ips, |a, b| a.contains(b))
            && self.headers.iter().all(|rule| other.headers.contains(rule))
            && self.query.iter().all(|rule| other.query.contains(rule))
            && self.json.iter().all(|rule| other.json.contains(rule))
    }
}

/// The first of `matchers` that fits.
pub(super) fn first_fit(matchers: &[Matcher], facts: &Facts<'_>, reading: Reading) -> Option<usize> {
    matchers.iter().position(|matcher| matcher.fits(facts, reading))
}
