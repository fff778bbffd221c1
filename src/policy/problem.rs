//! Why policies reject a request without asking the limiter.

use http::StatusCode;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Problem {
    #[error("the request is not allowed")]
    Denied,
    #[error("requests from this network are blocked")]
    Blocked,
    #[error("the request lacks a valid credential")]
    MissingKey,
    #[error("the request has different values where one is expected")]
    Repeated,
    #[error("the path can be read in too many ways")]
    AmbiguousPath,
    /// Not the client's fault: read the body, and ask again.
    #[error("the body has not been read")]
    BodyUnread,
    #[error("the body is too large to be read for a rate limit")]
    BodyTooLarge,
    #[error("the body must be JSON or a form, in UTF-8, and plain or in gzip, deflate or zstd")]
    BodyType,
    #[error("the body is malformed, or the field in it is not text or a number")]
    BodyMalformed,
    #[error("the form has too many fields to be read for a rate limit")]
    TooManyFields,
    #[error("the batch has too many items: send smaller ones")]
    BatchTooLong,
    #[error("a request with `background` must set `max_output_tokens`")]
    UncappedBackground,
    #[error("the credential cannot be checked at present")]
    LookupFailed,
    #[error("too many unknown credentials have come from this address")]
    TooManyUnknownKeys,
}

impl Problem {
    pub fn status(self) -> StatusCode {
        match self {
            Self::Denied | Self::Blocked => StatusCode::FORBIDDEN,
            Self::MissingKey => StatusCode::UNAUTHORIZED,
            Self::BodyTooLarge | Self::TooManyFields | Self::BatchTooLong => StatusCode::PAYLOAD_TOO_LARGE,
            Self::LookupFailed => StatusCode::SERVICE_UNAVAILABLE,
            Self::TooManyUnknownKeys => StatusCode::TOO_MANY_REQUESTS,
            Self::BodyType => StatusCode::UNSUPPORTED_MEDIA_TYPE,
            Self::Repeated
            | Self::AmbiguousPath
            | Self::BodyUnread
            | Self::BodyMalformed
            | Self::UncappedBackground => StatusCode::BAD_REQUEST,
        }
    }
}

/// The one value given, however often. With two, the application might read the other.
pub(super) fn sole<T: PartialEq>(mut values: impl Iterator<Item = T>) -> Result<Option<T>, Problem> {
    let first = values.next();
    if values.all(|other| Some(other) == first) { Ok(first) } else { Err(Problem::Repeated) }
}
