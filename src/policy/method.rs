//! The methods that an application might route on, given the one that was sent.

use http::Method;

use super::body::{self, Field, METHOD_FIELD};
use super::choices::MOST_ALTERNATIVES;
use super::glob::Reading;
use super::headers::{METHOD_OVERRIDES, header_values};
use super::problem::Problem;
use super::request::Facts;
use super::text::tokens;

/// A longer value is not worth comparing.
const LONGEST_METHOD: usize = 64;

/// The methods that a POST names in place of its own.
#[derive(Debug)]
pub(super) enum Overrides {
    These(Vec<Vec<u8>>),
    /// The request is built so that it could name any.
    Unknown,
}

impl Overrides {
    fn in_head(facts: &Facts<'_>) -> Self {
        let request = &facts.request;
        let mut in_headers =
            METHOD_OVERRIDES.iter().flat_map(|name| header_values(request.headers, name)).flat_map(tokens);
        let mut methods = Vec::new();
        let mut add = |method: &[u8]| {
            let method = method.trim_ascii().to_ascii_uppercase();
            if !method.is_empty() && !methods.contains(&method) {
                methods.push(method);
            }
            if methods.len() > MOST_ALTERNATIVES { Err(Problem::Repeated) } else { Ok(()) }
        };
        let mut found = in_headers.try_for_each(&mut add);
        if let Some(query) = request.uri.query() {
            found = found.and_then(|()| Field::of_form(METHOD_FIELD).find_in_form(query.as_bytes(), &mut add));
        }
        found.map_or(Self::Unknown, |()| Self::These(methods))
    }

    fn hold(&self, wanted: &[Method], reading: Reading) -> bool {
        // Frameworks put the value in upper case, and Ruby and JavaScript make `S` of `ſ` then.
        let fits = |named: &Vec<u8>| {
            named.len() <= LONGEST_METHOD
                && is_among(String::from_utf8_lossy(named).to_uppercase().as_str(), wanted, Reading::All)
        };
        match (self, reading) {
            (Self::These(named), Reading::Any) => named.iter().any(fits),
            (Self::These(named), Reading::All) => named.iter().all(fits),
            (Self::Unknown, _) => reading == Reading::Any,
        }
    }
}

/// GET covers HEAD, which runs the same handler.
fn is_among(sent: &str, wanted: &[Method], reading: Reading) -> bool {
    let is = |name: &str| if reading == Reading::Any { sent.eq_ignore_ascii_case(name) } else { sent == name };
    wanted.iter().any(|method| is(method.as_str()) || (method == Method::GET && is("HEAD")))
}

/// Whether the request's method is one of `wanted`. Ask it last: it may make the request wait for its body.
pub(super) fn fits(wanted: &[Method], facts: &Facts<'_>, reading: Reading) -> bool {
    let sent = facts.request.method.as_str();
    let sent_fits = is_among(sent, wanted, reading);
    // One spelling that fits settles `Any`, and one that does not settles `All`.
    let settles = |fits: bool| fits == (reading == Reading::Any);
    if settles(sent_fits) || !sent.eq_ignore_ascii_case("POST") {
        return sent_fits;
    }
    let head_fits = facts.head_overrides.get_or_init(|| Overrides::in_head(facts)).hold(wanted, reading);
    if settles(head_fits) || !body_matters(wanted, facts, reading) {
        return head_fits;
    }
    match facts.content() {
        Ok(content) => {
            let read = || {
                content.method_override().map_or(Overrides::Unknown, |value| {
                    Overrides::These(value.0.into_iter().filter(|method| !method.is_empty()).collect())
                })
            };
            facts.body_overrides.get_or_init(read).hold(wanted, reading)
        }
        // An upload that is too large to be searched must still pass.
        Err(_) => head_fits,
    }
}

/// Only Laravel reads `_method` from JSON, and it ignores GET and HEAD there. That spares the JSON requests of an API
/// with one policy for reads and one for writes from being held.
fn body_matters(wanted: &[Method], facts: &Facts<'_>, reading: Reading) -> bool {
    let headers = facts.request.headers;
    let only_reads = reading == Reading::Any && wanted.iter().all(|method| method.is_safe());
    body::may_override_method(headers) && !(only_reads && body::is_json(headers))
}
