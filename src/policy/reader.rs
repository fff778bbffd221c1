//! Reading a key's sources from a request, as the application would.

use std::borrow::Cow;
use std::sync::Arc;

use http::header::{AUTHORIZATION, COOKIE};
use percent_encoding::percent_decode;
use smallvec::SmallVec;

use super::authorization::{basic_users, bearer_token, canonical_authorization};
use super::body::Field;
use super::choices::{Choices, MOST_ALTERNATIVES, Subject};
use super::problem::{Problem, sole};
use super::request::{Account, Claims, Facts, LIST_ITEM};
use super::text::{split_once, unquote};
use super::{Credentials, Matcher, Source};

/// What `/items/2.json` may end in and still be item 2. Any other suffix is taken for a part of the name, as in
/// `/users/jane.doe`, since dropping it would merge different clients.
const FORMATS: [&str; 14] =
    ["json", "xml", "html", "js", "csv", "txt", "text", "yaml", "yml", "rss", "atom", "pdf", "api", "turbo_stream"];

type Value<'f> = Option<Cow<'f, [u8]>>;
type Values<'f> = SmallVec<[Cow<'f, [u8]>; 1]>;

/// Reads sources from one request, for one policy.
#[derive(Clone, Copy)]
pub(super) struct Reader<'f, 'a> {
    pub facts: &'f Facts<'a>,
    pub credentials: &'f Credentials,
    /// The one of the policy's matchers that fitted.
    pub matcher: &'f Matcher,
    pub choices: &'f Choices,
}

impl<'f, 'a> Reader<'f, 'a> {
    /// The source's value in this reading of the request. An empty one is missing. `ip` and `global` have none.
    pub fn value(self, source: &'f Source) -> Result<Value<'f>, Problem> {
        let request = &self.facts.request;
        let value = match source {
            Source::Ip | Source::Global => None,
            Source::Host => request.host(),
            Source::Header(name) if name == AUTHORIZATION => sole(self.authorizations().map(canonical_authorization))?,
            Source::Header(name) => sole(request.header_values(name))?.map(Cow::Borrowed),
            Source::Bearer => sole(self.authorizations().map(bearer_token))?.flatten().map(Cow::Borrowed),
            Source::BasicUser => self.pick(self.basic_users()?, || Subject::BasicUser)?,
            Source::Query(name) => sole(request.query_values(name))?,
            Source::Cookie(name) => self.pick(self.cookies(name)?, || Subject::Cookie(name.clone()))?,
            Source::Path(name) => self.pick(self.segments(name), || Subject::FormatSuffix)?,
            Source::Account => self.account()?.map(|account| account.name.as_bytes().into()),
            Source::Jwt(name) => self.claim(name)?.map(|claim| claim.as_bytes().into()),
            Source::Form(name) => self.field(Field::of_form(name))?,
            Source::Json(pointer) => self.field(Field::of_pointer(pointer))?,
            Source::Descriptor(key) => self.facts.descriptor.and_then(|descriptor| descriptor.value(key)),
        };
        Ok(value.filter(|value| !value.is_empty()))
    }

    /// Whether the account's plan, or else one of the token's, `fits`.
    pub fn has_plan(self, fits: impl Fn(&str) -> bool) -> Result<bool, Problem> {
        match (self.account()?.and_then(|account| account.plan), &self.credentials.plan_claim) {
            (None, Some(claim)) => {
                let claims = self.pick(self.tokens()?, || Subject::Token)?.into_iter().flat_map(|claims| &**claims);
                let mut plans = claims.filter(|(name, _)| name.strip_suffix(LIST_ITEM).unwrap_or(name) == claim);
                Ok(plans.any(|(_, plan)| fits(plan)))
            }
            (plan, _) => Ok(plan.is_some_and(fits)),
        }
    }

    fn pick<T>(
        self,
        values: impl IntoIterator<Item = T, IntoIter: ExactSizeIterator>,
        subject: impl FnOnce() -> Subject,
    ) -> Result<Option<T>, Problem> {
        let mut values = values.into_iter();
        Ok(values.nth(self.choices.pick(values.len(), subject)?))
    }

    fn authorizations(self) -> impl Iterator<Item = &'a [u8]> {
        self.facts.request.headers.get_all(AUTHORIZATION).into_iter().map(|value| value.as_bytes().trim_ascii())
    }

    fn basic_users(self) -> Result<Values<'f>, Problem> {
        Ok(sole(self.authorizations().map(basic_users))?.into_iter().flatten().map(Cow::Owned).collect())
    }

    /// The cookie's different values, without the empty one that a logout may leave.
    fn cookies(self, name: &str) -> Result<Values<'f>, Problem> {
        let lines = self.facts.request.headers.get_all(COOKIE).into_iter();
        let cookies = lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b';'));
        let mut values = Values::new();
        for (found, value) in cookies.filter_map(|cookie| split_once(cookie, b'=')) {
            if found.trim_ascii() != name.as_bytes() {
                continue;
            }
            let value: Cow<'_, [u8]> = percent_decode(unquote(value)).into();
            if !value.is_empty() && !values.contains(&value) {
                values.push(value);
            }
            if values.len() > MOST_ALTERNATIVES {
                return Err(Problem::Repeated);
            }
        }
        Ok(values)
    }

    /// The segment that `{name}` stands for, and the same without a format suffix.
    fn segments(self, name: &str) -> Values<'f> {
        let Some(segment) = self.matcher.capture(self.facts, name) else { return Values::new() };
        let mut values = Values::from_buf([percent_decode(segment).into()]);
        if self.facts.drops_format_suffix()
            && let Some(dot @ 1..) = memchr::memrchr(b'.', segment)
            && FORMATS.iter().any(|format| segment[dot + 1..].eq_ignore_ascii_case(format.as_bytes()))
        {
            values.push(percent_decode(&segment[..dot]).into());
        }
        values
    }

    fn field(self, field: Field) -> Result<Value<'f>, Problem> {
        let found = self.facts.field(field)?;
        let item = found.items.get(self.choices.pick_item(found.items.len())?);
        let mut values: SmallVec<[_; 2]> = item.into_iter().collect();
        values.extend(Some(&found.unexpanded).filter(|value| value.0.is_some()));
        Ok(self.pick(values, || Subject::ContentEncoding)?.and_then(|value| value.0.clone()).map(Cow::Owned))
    }

    /// Every value that the application may take for the credential. It is the same for all items of a batch.
    pub fn credentials_in(self, source: &'f Source) -> Result<Values<'f>, Problem> {
        let in_body = |field| -> Result<Values<'f>, Problem> {
            let found = self.facts.field(field)?;
            let value = sole(found.items.iter().filter_map(|item| item.0.as_ref()))?;
            Ok(value.into_iter().chain(&found.unexpanded.0).map(|value| value.clone().into()).collect())
        };
        let mut values = match source {
            Source::Cookie(name) => self.cookies(name)?,
            Source::BasicUser => self.basic_users()?,
            Source::Form(name) => in_body(Field::of_form(name))?,
            Source::Json(pointer) => in_body(Field::of_pointer(pointer))?,
            Source::Jwt(name) => self
                .tokens()?
                .iter()
                .filter_map(|claims| claim_in(claims, name))
                .map(|claim| claim.as_bytes().into())
                .collect(),
            source => self.value(source)?.into_iter().collect(),
        };
        values.retain(|value| !value.is_empty());
        Ok(values)
    }

    /// The different credentials in all of `sources`.
    fn credentials_among(self, sources: &'f [Source]) -> Result<Values<'f>, Problem> {
        let mut values = Values::new();
        for source in sources {
            for value in self.credentials_in(source)? {
                if !values.contains(&value) {
                    values.push(value);
                }
            }
        }
        Ok(values)
    }

    fn account(self) -> Result<Option<Account<'a>>, Problem> {
        self.pick(self.accounts()?.iter().copied(), || Subject::Account)
    }

    /// The account of a request that must have no more than one.
    pub fn sole_account(self) -> Result<Option<Account<'a>>, Problem> {
        let accounts = self.accounts()?;
        Ok(sole(accounts.iter().map(|account| account.name))?.and(accounts.first().copied()))
    }

    /// The account's plan, or else the token's.
    pub fn sole_plan(self) -> Result<Option<&'f str>, Problem> {
        match (self.sole_account()?.and_then(|account| account.plan), &self.credentials.plan_claim) {
            (None, Some(claim)) => self.claim(claim),
            (plan, _) => Ok(plan),
        }
    }

    /// A stale credential beside a good one is passed over, so that it does not make the client anonymous. So is one
    /// that the application failed to answer for.
    fn accounts(self) -> Result<&'f [Account<'a>], Problem> {
        if let Some(accounts) = self.facts.accounts.get() {
            return Ok(accounts);
        }
        let mut accounts = SmallVec::new();
        let mut has_failed = false;
        for key in self.credentials_among(&self.credentials.account_from)? {
            match self.facts.request.identities.find_account(&key) {
                Err(Problem::LookupFailed) => has_failed = true,
                found => accounts.extend(found?),
            }
        }
        if has_failed && accounts.is_empty() {
            return Err(Problem::LookupFailed);
        }
        Ok(self.facts.accounts.get_or_init(|| accounts))
    }

    /// The claims of each token that verifies.
    fn tokens(self) -> Result<&'f [Arc<Claims>], Problem> {
        if let Some(claims) = self.facts.claims.get() {
            return Ok(claims);
        }
        let tokens = self.credentials_among(self.credentials.token_from.as_slice())?;
        let identities = self.facts.request.identities;
        Ok(self.facts.claims.get_or_init(|| tokens.iter().filter_map(|token| identities.claims(token)).collect()))
    }

    fn claim(self, name: &str) -> Result<Option<&'f str>, Problem> {
        Ok(self.pick(self.tokens()?, || Subject::Token)?.and_then(|claims| claim_in(claims, name)))
    }
}

fn claim_in<'c>(claims: &'c Claims, name: &str) -> Option<&'c str> {
    claims.iter().find(|(found, _)| **found == *name).map(|(_, value)| &**value)
}
