//! Upstream connections that a client has logged in on.
//!
//! NTLM and Negotiate authenticate a connection, not a request: whoever uses it next is that user. So a connection that
//! has carried such a credential never returns to the pool. It stays with the client's connection, or is closed.

use std::cell::{OnceCell, RefCell};
use std::net::IpAddr;
use std::rc::{Rc, Weak};
use std::time::Duration;

use http::header::{AUTHORIZATION, HeaderValue, WWW_AUTHENTICATE};
use http::request::Parts;
use http::{Response, StatusCode, Version};
use tokio::time::Instant;

use super::pool::{Checkout, Pool};

const SCHEMES: [&[u8]; 4] = [b"ntlm", b"negotiate", b"nego2", b"kerberos"];
/// How long a client has to answer a challenge.
const LONGEST_HANDSHAKE: Duration = Duration::from_secs(30);

/// How long an upstream connection stays with a client's connection.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Scope {
    /// Until either closes, as the client expects.
    Connection,
    /// From a challenge to its answer. The client's connection may carry several users' requests, which nothing tells
    /// apart, so each request must log in for itself.
    Handshake,
}

/// An upstream connection that only one client may use.
struct Pinned {
    checkout: Checkout,
    address: IpAddr,
    scope: Scope,
    since: Instant,
    /// A reload that changes the upstream makes a new pool.
    pool: Weak<Pool>,
}

type PinnedList = RefCell<Vec<Pinned>>;

/// The upstream connections that are kept for one client connection. They close when this is dropped.
#[derive(Default)]
pub struct Logins(OnceCell<Rc<PinnedList>>);

thread_local! {
    /// This worker's [`Logins`] that have been used.
    static IN_USE: RefCell<Vec<Weak<PinnedList>>> = const { RefCell::new(Vec::new()) };
}

/// Marks a request whose upstream connection must not go back to the pool.
pub struct Login {
    list: Weak<PinnedList>,
    pool: Weak<Pool>,
    address: IpAddr,
    scope: Scope,
}

/// What follows the name of a scheme that authenticates connections.
fn after_scheme(text: &[u8]) -> Option<&[u8]> {
    let text = text.trim_ascii();
    let scheme = SCHEMES.iter().find(|name| text.get(..name.len()).is_some_and(|it| it.eq_ignore_ascii_case(name)))?;
    Some(&text[scheme.len()..])
}

impl Logins {
    /// `None` for a request that any pooled connection may carry. Else the connection that is kept for it, if one is.
    pub fn find(
        &self,
        request: &Parts,
        address: IpAddr,
        is_proxied: bool,
        pool: &Rc<Pool>,
    ) -> Option<(Box<Login>, Option<Checkout>)> {
        let logs_in =
            request.headers.get_all(AUTHORIZATION).iter().any(|value| after_scheme(value.as_bytes()).is_some());
        let list = if logs_in { self.0.get_or_init(new_list) } else { self.0.get()? };
        let scope = if is_proxied || request.version == Version::HTTP_2 { Scope::Handshake } else { Scope::Connection };
        if !logs_in && scope == Scope::Handshake {
            return None;
        }
        let mut kept = list.borrow_mut();
        kept.retain(|kept| std::ptr::eq(kept.pool.as_ptr(), Rc::as_ptr(pool)));
        let place = kept.iter().position(|kept| kept.address == address && kept.scope == scope);
        let checkout = place.and_then(|place| {
            let mut checkout = kept.remove(place).checkout;
            checkout.is_open().then_some(checkout)
        });
        let login = Login { list: Rc::downgrade(list), pool: Rc::downgrade(pool), address, scope };
        (logs_in || checkout.is_some()).then(|| (Box::new(login), checkout))
    }
}

impl Login {
    /// Whether the client's next request needs the connection that `response` came on.
    pub fn continues_after<B>(&self, response: &Response<B>) -> bool {
        let has_token = |value: &HeaderValue| {
            let mut challenges = value.as_bytes().split(|&byte| byte == b',');
            challenges.any(|challenge| after_scheme(challenge).is_some_and(|token| token.starts_with(b" ")))
        };
        let is_challenge = response.status() == StatusCode::UNAUTHORIZED
            && response.headers().get_all(WWW_AUTHENTICATE).iter().any(has_token);
        self.scope == Scope::Connection || is_challenge
    }

    /// If the client has gone, this closes the connection.
    pub fn keep(self, checkout: Checkout) {
        let Self { list, pool, address, scope } = self;
        if let Some(list) = list.upgrade() {
            list.borrow_mut().push(Pinned { checkout, address, scope, since: Instant::now(), pool });
        }
    }
}

fn new_list() -> Rc<PinnedList> {
    let list = Rc::default();
    IN_USE.with_borrow_mut(|lists| lists.push(Rc::downgrade(&list)));
    list
}

/// Lets go of this worker's connections that the upstream has closed, and of handshakes that were given up.
pub fn prune(now: Instant) {
    IN_USE.with_borrow_mut(|lists| {
        lists.retain(|list| {
            let Some(list) = list.upgrade() else { return false };
            list.borrow_mut().retain_mut(|kept| {
                let is_given_up = kept.scope == Scope::Handshake && now - kept.since >= LONGEST_HANDSHAKE;
                !is_given_up && kept.pool.strong_count() > 0 && kept.checkout.is_open()
            });
            true
        });
    });
}
