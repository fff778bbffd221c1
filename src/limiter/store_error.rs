//! Why the shared store gave no answer.

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StoreError {
    #[error("the shared store is unavailable")]
    Unavailable,
    #[error("the shared store did not answer in time")]
    Timeout,
    /// Nothing of the call has run.
    #[error("a call reached the shared store after its deadline, or the store's clock has stepped")]
    Late,
    #[error("the shared store holds something other than a sorted set under this name")]
    WrongType,
    /// It answers, but can never work as it is. The text gives the cause and the cure.
    #[error("the shared store cannot be used: {0}")]
    Unusable(String),
    #[error("the shared store failed: {0}")]
    Failed(String),
}
