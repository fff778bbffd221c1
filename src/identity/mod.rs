//! Turns credentials into who holds them: a key into an account, and a token into its claims.

mod accounts;
mod accounts_csv;
mod answer;
mod answers_file;
mod directory;
mod fingerprint;
#[cfg(feature = "net")]
mod http_client;
#[cfg(feature = "jwt")]
mod jwks;
#[cfg(feature = "jwt")]
mod keys;
#[cfg(feature = "net")]
mod lookup;
#[cfg(feature = "jwt")]
mod tokens;

pub use accounts::Accounts;
pub use answer::{Lookups, SentAnswers};
pub use answers_file::{read_answers, write_answers};
pub use directory::{Directory, PublishedKeys, Tokens};
#[cfg(feature = "net")]
pub use {
    http_client::HttpClient,
    lookup::{Lookup, LookupSettings, LookupState},
};
#[cfg(feature = "jwt")]
pub use {
    jwks::RemoteKeys,
    keys::KeySet,
    tokens::{Expectations, Keys, Verifier},
};
