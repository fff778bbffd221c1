//! The facts about a request that policies read.

use std::borrow::Cow;
use std::cell::{Cell, OnceCell, RefCell};
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;

use http::header::{self, HeaderMap, HeaderName};
use http::{Method, Uri};
use smallvec::SmallVec;

use super::body::{Content, Field, Found};
use super::descriptor::Descriptor;
use super::glob::Reading;
use super::headers::header_values;
use super::method::Overrides;
use super::problem::Problem;
use super::quote::Quote;
use super::spelling::{Spellings, stems};
use super::text::{first_pair, fold_case, form_decoded};

/// The body, which is read only if a policy is keyed on it, matches on it or meters tokens, or if a `_method` in it
/// would change what applies.
#[derive(Clone, Copy, Debug)]
pub enum Body<'a> {
    /// The caller reads it on [`Problem::BodyUnread`], and asks again.
    Unread,
    /// The caller does not have it. A key that needs it gets [`Problem::BodyUnread`].
    Unavailable,
    /// As it was sent, compressed or not.
    Whole(&'a [u8]),
    TooLarge,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Account<'a> {
    pub name: &'a str,
    pub plan: Option<&'a str>,
}

/// The claims of a verified token that policies use, as name and text.
pub type Claims = [(Box<str>, Box<str>)];
/// Ends the name of each item of a claim that is a list. Such a claim can name plans, but no client.
pub const LIST_ITEM: &str = "[]";

/// Turns credentials into who holds them.
pub trait Identities {
    /// An error means that it cannot be told at present.
    fn find_account(&self, credential: &[u8]) -> Result<Option<Account<'_>>, Problem>;
    /// `None` unless the token verifies.
    fn claims(&self, token: &[u8]) -> Option<Arc<Claims>>;

    fn account(&self, credential: &[u8]) -> Option<Account<'_>> {
        self.find_account(credential).ok().flatten()
    }
}

/// Knows nobody.
impl Identities for () {
    fn find_account(&self, _: &[u8]) -> Result<Option<Account<'_>>, Problem> {
        Ok(None)
    }

    fn claims(&self, _: &[u8]) -> Option<Arc<Claims>> {
        None
    }
}

#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub method: &'a Method,
    pub uri: &'a Uri,
    pub headers: &'a HeaderMap,
    /// The client's address, after trusted proxies are looked through.
    pub ip: IpAddr,
    pub body: Body<'a>,
    pub identities: &'a dyn Identities,
}

impl<'a> Request<'a> {
    /// The header's values, with those of its look-alikes. A host in the target is the `Host` that the upstream gets.
    pub(super) fn header_values(&self, name: &'a HeaderName) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let authority = self.uri.authority().filter(|_| name == header::HOST);
        let in_target = authority.and_then(|authority| authority.as_str().rsplit('@').next()).map(str::as_bytes);
        in_target.into_iter().chain(header_values(self.headers, name).filter(move |_| in_target.is_none()))
    }

    pub(super) fn query_values(&self, name: &'a str) -> impl Iterator<Item = Cow<'a, [u8]>> + use<'a> {
        self.uri
            .query()
            .unwrap_or_default()
            .as_bytes()
            .split(|&byte| byte == b'&')
            .map(first_pair)
            .filter(move |(found, _)| *form_decoded(found) == *name.as_bytes())
            .map(|(_, value)| form_decoded(value))
    }

    /// In lower case, without a port or a final dot.
    pub(super) fn host(&self) -> Option<Cow<'a, [u8]>> {
        let host = match self.uri.host() {
            Some(host) => host.as_bytes(),
            None => self.headers.get(header::HOST)?.as_bytes().trim_ascii(),
        };
        let port = host.iter().rposition(|byte| matches!(byte, b':' | b']')).filter(|&at| host[at] == b':');
        let host = &host[..port.unwrap_or(host.len())];
        Some(fold_case(host.strip_suffix(b".").unwrap_or(host)))
    }

    /// What a browser sends to ask whether it may send the real request.
    pub(super) fn is_preflight(&self) -> bool {
        self.method == Method::OPTIONS
            && self.headers.contains_key(header::ORIGIN)
            && self.headers.contains_key(header::ACCESS_CONTROL_REQUEST_METHOD)
    }
}

/// A request, with what is worked out at most once for all policies.
pub(super) struct Facts<'a> {
    pub request: Request<'a>,
    /// With one, `request` has only the address.
    pub descriptor: Option<&'a Descriptor<'a>>,
    paths: Spellings<'a>,
    /// Several if the credential is a repeated cookie.
    pub accounts: OnceCell<SmallVec<[Account<'a>; 1]>>,
    pub claims: OnceCell<SmallVec<[Arc<Claims>; 1]>>,
    pub head_overrides: OnceCell<Overrides>,
    pub body_overrides: OnceCell<Overrides>,
    most_body_bytes: usize,
    content: OnceCell<Content<'a>>,
    fields: RefCell<Vec<(Field, Rc<Found>)>>,
    wants_body: Cell<bool>,
    is_undecided: Cell<bool>,
    pub quote: RefCell<Option<Box<Quote>>>,
}

impl<'a> Facts<'a> {
    /// `None` if the path has too many spellings.
    pub fn new(request: Request<'a>, most_body_bytes: usize) -> Option<Self> {
        Some(Self {
            request,
            descriptor: None,
            paths: Spellings::of(request.uri.path().as_bytes())?,
            accounts: OnceCell::new(),
            claims: OnceCell::new(),
            head_overrides: OnceCell::new(),
            body_overrides: OnceCell::new(),
            most_body_bytes,
            content: OnceCell::new(),
            fields: RefCell::default(),
            wants_body: Cell::new(false),
            is_undecided: Cell::new(false),
            quote: RefCell::default(),
        })
    }

    /// For a GET, `/login.css` is a file beside `/login`. For other methods it is the same route.
    pub fn drops_format_suffix(&self) -> bool {
        !matches!(*self.request.method, Method::GET | Method::HEAD)
    }

    /// The path's spellings, the most usual first. Dropping a format suffix earns no favour, and loses none.
    pub fn paths(&self, reading: Reading) -> impl Iterator<Item = &[u8]> {
        let has_stems = reading == Reading::Any && self.drops_format_suffix();
        self.paths.iter().chain(self.paths.iter().filter(move |_| has_stems).flat_map(stems))
    }

    /// Whether something has asked for a body that is still unread, so that the outcome is not final.
    pub fn wants_body(&self) -> bool {
        self.wants_body.get()
    }

    /// Notes that the rule which is being applied cannot be judged until the body has been read.
    pub fn leave_undecided(&self) {
        self.is_undecided.set(matches!(self.request.body, Body::Unread));
    }

    pub fn take_undecided(&self) -> bool {
        self.is_undecided.take()
    }

    pub fn content(&self) -> Result<&Content<'a>, Problem> {
        match self.request.body {
            Body::Whole(sent) => {
                Ok(self.content.get_or_init(|| Content::new(self.request.headers, sent, self.most_body_bytes)))
            }
            Body::TooLarge => Err(Problem::BodyTooLarge),
            Body::Unavailable => Err(Problem::BodyUnread),
            Body::Unread => {
                self.wants_body.set(true);
                Err(Problem::BodyUnread)
            }
        }
    }

    pub fn field(&self, field: Field) -> Result<Rc<Found>, Problem> {
        if let Some((_, found)) = self.fields.borrow().iter().find(|(known, _)| *known == field) {
            return Ok(found.clone());
        }
        let found = Rc::new(self.content()?.find(&field, self.request.uri.query().unwrap_or_default().as_bytes())?);
        self.fields.borrow_mut().push((field, found.clone()));
        Ok(found)
    }
}
