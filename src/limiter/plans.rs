//! An account's plan when no request is at hand, and telling every replica that it has changed.

use std::time::Duration;

use ahash::AHashSet;
use percent_encoding::percent_decode_str;

use super::local::{Note, PlanSource, Topic, account_part};
use super::{Limiter, StoreError, fresh_id};
use crate::policy::{KeySpec, Name, Policy, Source};
use crate::zset::Millis;

/// How often each replica asks the store what to forget.
pub const FORGET_POLL: Duration = Duration::from_millis(100);
/// How long the store keeps that, for a replica that is cut off from it.
const FORGET_LASTS: Millis = 3_600_000;
/// A note can reach the store this much later than the time that it bears.
const FORGET_OVERLAP: Millis = 5000;
/// A plan's note outlasts the account's logs by up to this, so that it is seldom written.
const PLAN_SLACK: Millis = 86_400_000;

/// What a replica has read of the accounts to forget.
#[derive(Default)]
pub struct ForgetCursor {
    read_at: Option<Millis>,
    seen: AHashSet<String>,
}

impl ForgetCursor {
    /// Makes the next reading cover all that was noted since `time`, whether or not it has been read before.
    pub fn rewind_to(&mut self, time: Millis) {
        *self = Self { read_at: Some(self.read_at.map_or(time, |read_at| read_at.min(time))), seen: AHashSet::new() };
    }
}

impl Limiter {
    /// The tier of the client's present plan. If that is not known, the tier of its last request.
    pub async fn tier_of_client(&self, policy: &Policy, client: &[u8]) -> Result<u16, StoreError> {
        Ok(self.local.tier_with_plan(policy, client, self.plan_of_client(policy, client).await?.as_deref()))
    }

    /// The tier for work that names no plan. Unlike [`Self::tier_of_client`] it ignores the last request's, which the
    /// work itself would keep alive after a change of plan.
    pub async fn tier_for_work(&self, policy: &Policy, client: &[u8]) -> u16 {
        policy.tier_of_name(client, self.plan_of_client(policy, client).await.unwrap_or_default().as_deref())
    }

    async fn plan_of_client(&self, policy: &Policy, client: &[u8]) -> Result<Option<String>, StoreError> {
        match self.local.plan_source(policy, client) {
            PlanSource::Noted(topic) if self.shared.is_some() => {
                Ok(self.notes(topic, self.local.keyspace().clock().now()).await?.pop().map(|note| note.text))
            }
            _ => Ok(self.local.plan_of_client(policy, client)),
        }
    }

    /// Keeps what the application said of an account. One that never had a tier's plan takes no memory.
    pub async fn note_plan(&self, account: &str, plan: Option<&str>) -> Result<(), StoreError> {
        self.note_plan_under(|key| key.spell_account(account), plan).await
    }

    /// As [`Self::note_plan`], for an account as an operator names it: raw, or as in the name of a log.
    pub async fn note_plan_of_client(&self, name: &str, plan: &str) -> Result<(), StoreError> {
        let spell = |key: &KeySpec| {
            let alone = KeySpec { sources: vec![Source::Account], ..key.clone() };
            let is_digest = (key.hashes(&Source::Account) || name.starts_with('~')) && alone.can_spell(name.as_bytes());
            match is_digest {
                true => Name::from_slice(name.as_bytes()),
                false => key.spell_account(&percent_decode_str(name).decode_utf8().unwrap_or(name.into())),
            }
        };
        self.note_plan_under(spell, Some(plan)).await
    }

    async fn note_plan_under(&self, spell: impl Fn(&KeySpec) -> Name, plan: Option<&str>) -> Result<(), StoreError> {
        let policies = self.rules().policies.clone();
        let plan = plan.unwrap_or_default();
        let by_plan = || policies.all().iter().filter(|policy| account_part(policy).is_some());
        let now = self.local.keyspace().clock().now();
        let windows = by_plan().flat_map(|policy| policy.retention().windows());
        let needed_until = now + windows.map(|window| window.longest().millis()).max().unwrap_or(0);
        let spellings: AHashSet<_> = by_plan().map(|policy| spell(&policy.key)).collect();
        for spelling in spellings {
            let topic = Topic::Plan(spelling);
            let is_noted = match self.notes(topic.clone(), now).await?.pop() {
                Some(noted) => noted.text == plan && noted.ends > needed_until,
                None => !policies.names_plan(plan),
            };
            if !is_noted {
                self.add_note(topic, Note { text: plan.into(), ends: needed_until + PLAN_SLACK }, Millis::MAX).await?;
            }
        }
        Ok(())
    }

    /// Tells whether an account goes by one of `names`: raw, percent-encoded, or as any policy spells it in a log's name.
    pub fn accounts_named<N: AsRef<str>>(&self, names: impl IntoIterator<Item = N>) -> impl Fn(&str) -> bool {
        let policies = self.rules().policies.clone();
        let mut keys: Vec<KeySpec> = policies.all().iter().map(|policy| policy.key.clone()).collect();
        keys.retain(|key| key.sources.contains(&Source::Account));
        keys.sort_by_key(|key| (key.hash, key.fold_case));
        keys.dedup_by_key(|key| (key.hash, key.fold_case));
        let mut meant = AHashSet::<Name>::new();
        for name in names {
            for name in [name.as_ref(), &percent_decode_str(name.as_ref()).decode_utf8_lossy()] {
                meant.insert(name.as_bytes().into());
                meant.extend(keys.iter().map(|key| key.spell_account(name)));
            }
        }
        move |account| {
            meant.contains(account.as_bytes()) || keys.iter().any(|key| meant.contains(&key.spell_account(account)))
        }
    }

    /// Makes every replica ask the application again about the account's keys, and returns how many this one had.
    /// `None` if there is no application to ask.
    pub async fn forget_account(&self, account: &str) -> Result<Option<usize>, StoreError> {
        let Some(accounts) = self.local.accounts().filter(|accounts| accounts.has_lookups()) else {
            return Ok(None);
        };
        let forgotten = accounts.forget(&self.accounts_named([account]));
        if self.shared.is_some() {
            let now = self.local.keyspace().clock().now();
            let text = format!("{} {account}", fresh_id(now));
            self.add_note(Topic::Forgotten, Note { text, ends: now + FORGET_LASTS }, now).await?;
            // So that the caller can count on it having reached the others.
            tokio::time::sleep(3 * FORGET_POLL).await;
        }
        Ok(Some(forgotten))
    }

    /// The accounts that any replica was told to forget since the last call.
    pub async fn accounts_to_forget(&self, cursor: &mut ForgetCursor) -> Result<AHashSet<String>, StoreError> {
        if self.shared.is_none() {
            return Ok(AHashSet::new());
        }
        let now = self.local.keyspace().clock().now();
        let since = cursor.read_at.get_or_insert(now).saturating_sub(FORGET_OVERLAP);
        let notes = self.notes(Topic::Forgotten, since + FORGET_LASTS).await?;
        let seen: AHashSet<String> = notes.into_iter().map(|note| note.text).collect();
        let accounts = seen.difference(&cursor.seen).filter_map(|text| Some(text.split_once(' ')?.1.into())).collect();
        *cursor = ForgetCursor { read_at: Some(now), seen };
        Ok(accounts)
    }
}
