//! Which account a key belongs to. Only digests of keys are kept.

use std::path::Path;
use std::sync::OnceLock;

use ahash::AHashMap;
use bytesize::ByteSize;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

use super::accounts_csv::{AccountsCsv, Row};
use super::fingerprint::Fingerprint;
use crate::policy::{Account, KeySpec, Source};
use crate::text_file;

/// About ten million rows. It also keeps every offset within 32 bits.
const LARGEST_FILE: ByteSize = ByteSize::gib(1);

struct Holder {
    key: Fingerprint,
    name_start: u32,
    name_end: u32,
    plan: u32,
}

/// By a hash of the name. `None` for an account whose keys have different plans.
type PlansByName = AHashMap<u64, Option<u32>>;

pub struct Accounts {
    holders: HashTable<Holder>,
    hasher: ahash::RandomState,
    /// All names end to end, so that a million rows are not a million allocations.
    names: String,
    plans: Vec<Box<str>>,
    has_plans: bool,
    /// Unless the header says otherwise, 64 hex digits may be a digest or a key, as from `openssl rand -hex 32`.
    hex_may_be_raw: bool,
    /// Built when an operator first asks, for each way to spell a name: hashed or not, and case-folded or not.
    plans_by_name: [[OnceLock<PlansByName>; 2]; 2],
}

impl Accounts {
    pub fn load(path: &Path) -> Result<Self, String> {
        Self::parse(&text_file::read(path, LARGEST_FILE)?).map_err(|problem| format!("{}: {problem}", path.display()))
    }

    pub fn parse(text: &str) -> Result<Self, String> {
        let csv = AccountsCsv::open(text)?;
        let mut holders = HashTable::<Holder>::new();
        let hasher = ahash::RandomState::new();
        let mut names = String::new();
        let mut plans = Vec::<Box<str>>::new();
        let mut plan_numbers = AHashMap::<Box<str>, u32>::new();
        let hex_may_be_raw = !csv.holds_only_digests();
        csv.for_each(|row| {
            if !hex_may_be_raw && Fingerprint::from_hex(row.key.as_bytes()).is_none() {
                return Err(format!("row {}: expected a SHA-256 in 64 hex digits", csv.line_of(row)));
            }
            let key = Fingerprint::of_cell(row.key);
            let plan = plan_numbers.get(row.plan).copied().unwrap_or_else(|| {
                plans.push(row.plan.into());
                *plan_numbers.entry(row.plan.into()).or_insert(plans.len() as u32 - 1)
            });
            match holders.entry(hasher.hash_one(key), |held| held.key == key, |held| hasher.hash_one(held.key)) {
                Entry::Vacant(place) => {
                    let name_start = names.len() as u32;
                    names.push_str(row.account);
                    place.insert(Holder { key, name_start, name_end: names.len() as u32, plan });
                    Ok(())
                }
                Entry::Occupied(earlier) if earlier.get().name(&names) != row.account => {
                    Err(conflict(&csv, row, "accounts"))
                }
                Entry::Occupied(earlier) if !plans[earlier.get().plan as usize].eq_ignore_ascii_case(row.plan) => {
                    Err(conflict(&csv, row, "plans"))
                }
                Entry::Occupied(_) => Ok(()),
            }
        })?;
        names.shrink_to_fit();
        Ok(Self {
            holders,
            hasher,
            names,
            plans,
            has_plans: csv.has_plans(),
            hex_may_be_raw,
            plans_by_name: Default::default(),
        })
    }

    pub fn is_empty(&self) -> bool {
        self.holders.is_empty()
    }

    /// Whether the file has a `plan` column.
    pub fn has_plans(&self) -> bool {
        self.has_plans
    }

    /// Every plan that a row names.
    pub fn plans(&self) -> impl Iterator<Item = &str> {
        self.plans.iter().map(|plan| &**plan).filter(|plan| !plan.is_empty())
    }

    /// The one plan of the account that `key` spells as `account`; empty if it has none.
    pub(super) fn plan_of(&self, key: &KeySpec, account: &[u8]) -> Option<&str> {
        let index =
            &self.plans_by_name[usize::from(key.hashes(&Source::Account))][usize::from(key.fold_case == Some(true))];
        let index = index.get_or_init(|| {
            let mut index = PlansByName::new();
            for holder in &self.holders {
                let name = self.hasher.hash_one(&key.spell_account(holder.name(&self.names))[..]);
                let plan = index.entry(name).or_insert(Some(holder.plan));
                plan.take_if(|plan| {
                    !self.plans[*plan as usize].eq_ignore_ascii_case(&self.plans[holder.plan as usize])
                });
            }
            index
        });
        Some(&self.plans[(*index.get(&self.hasher.hash_one(account))?)? as usize])
    }

    /// `fingerprint` is that of `credential`.
    pub(super) fn find(&self, fingerprint: Fingerprint, credential: &[u8]) -> Option<Account<'_>> {
        let holder = |key: Fingerprint| self.holders.find(self.hasher.hash_one(key), |held| held.key == key);
        let holder = holder(fingerprint)
            .or_else(|| holder(Fingerprint::from_hex(credential).filter(|_| self.hex_may_be_raw)?))?;
        let plan = &*self.plans[holder.plan as usize];
        Some(Account { name: holder.name(&self.names), plan: Some(plan).filter(|plan| !plan.is_empty()) })
    }
}

impl Holder {
    fn name<'a>(&self, names: &'a str) -> &'a str {
        &names[self.name_start as usize..self.name_end as usize]
    }
}

/// Reads the file again for the earlier row, so that no holder needs to remember its own.
fn conflict(csv: &AccountsCsv<'_>, row: Row<'_>, what: &str) -> String {
    let key = Fingerprint::of_cell(row.key);
    let named = csv.for_each(|earlier| match Fingerprint::of_cell(earlier.key) == key {
        true => Err(format!("rows {} and {} list one key for two {what}", csv.line_of(earlier), csv.line_of(row))),
        false => Ok(()),
    });
    named.err().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    const DIGEST_OF_K2: &str = "015f7e6bc5aeaf483724089e9252cc13b50951a6b69412522765cff4d780306e";

    fn find<'a>(accounts: &'a Accounts, key: &[u8]) -> Option<Account<'a>> {
        accounts.find(Fingerprint::of_key(key), key)
    }

    fn problem(text: &str) -> String {
        Accounts::parse(text).err().expect("an error")
    }

    #[test]
    fn reads_the_same_however_a_spreadsheet_saves_it() {
        for text in [
            "key,account,plan\nk1,Acme,pro\nk2,Ünï,\n",
            "Plan;Account;Key\r\npro;Acme;k1\r\n;;\r\n\r\n;Ünï;k2\r\n",
            "API Key\tAccount\tPlan\tNote\nk1\tAcme\tpro\t\"two\nlines\"\nk2\tÜnï\n",
            "sep=;\nCustomers, May\n\n\"key\";\"account\";\"plan\"\n\"k1\";\"Acme\";\"pro\"\n\"k2\";\"Ünï\";\"\"",
            "key, account, plan\r k1\u{a0}, Acme, pro,,\r# a note, with a comma\rKey,Account,Plan\rk2,Ünï\rk2,Ünï\r",
            &format!("key,account,plan\nk1,Acme,pro\n,No key yet,\n{},Ünï,\n", DIGEST_OF_K2.to_uppercase()),
        ] {
            let accounts = Accounts::parse(text).unwrap();
            assert_eq!(accounts.holders.len(), 2, "{text:?}");
            assert_eq!(find(&accounts, b"k1"), Some(Account { name: "Acme", plan: Some("pro") }), "{text:?}");
            assert_eq!(find(&accounts, b"k2"), Some(Account { name: "Ünï", plan: None }), "{text:?}");
            assert_eq!(find(&accounts, b"K1"), None);
        }
    }

    #[test]
    fn hex_is_a_digest_or_a_key_unless_the_header_says_which() {
        let either = Accounts::parse(&format!("key,account\n{DIGEST_OF_K2},a")).unwrap();
        assert!(find(&either, b"k2").is_some() && find(&either, DIGEST_OF_K2.as_bytes()).is_some());
        let digests = Accounts::parse(&format!("key_sha256,account\n{DIGEST_OF_K2},a")).unwrap();
        assert!(find(&digests, b"k2").is_some() && find(&digests, DIGEST_OF_K2.as_bytes()).is_none());
        assert!(problem("key_sha256,account\nk2,a").starts_with("row 2: expected a SHA-256"));
    }

    #[test]
    fn a_conflict_names_the_rows_and_not_the_key() {
        for end in ["\n", "\r\n", "\r"] {
            let text = ["key,account", "", "k2,a", "k3,a", "", &format!("{DIGEST_OF_K2},b")].join(end);
            assert_eq!(problem(&text), "rows 3 and 6 list one key for two accounts");
        }
        assert_eq!(problem("key,account,plan\nk,a,pro\nk,a,free"), "rows 2 and 3 list one key for two plans");
    }

    #[test]
    fn a_damaged_file_is_refused_with_its_cause() {
        for (text, cause) in [
            ("", "no header"),
            ("k1,acme,pro\n", "no header"),
            ("key,account,Key\n", "`key` twice"),
            ("key,account\nk1,a\nk2\n", "row 3: the key has no account"),
            ("key,account,plan\nk1,Acme, Inc,pro\n", "row 2: it has more cells"),
            ("key,account\nk1,\"a\nk2,b\n", "row 2: a cell runs over"),
            ("key,account,note\nk1,a,\"oops\nk2,b,\n", "row 2: a cell runs over"),
            ("key;account\n1,23457E+15;a\n", "row 2: a spreadsheet has rounded"),
        ] {
            assert!(problem(text).contains(cause), "{text:?}: {}", problem(text));
        }
    }
}
