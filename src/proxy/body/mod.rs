//! Bodies on their way through, a frame at a time.

mod metered;
mod request;
mod response;

use bytes::Bytes;
use hyper::body::Frame;

pub(super) use metered::meter;
pub(super) use request::RequestBody;
pub(super) use response::{Content, ResponseBody};

use crate::http::failure::Failure;

/// `None` at the end of a body.
pub(super) type NextFrame = Option<Result<Frame<Bytes>, Failure>>;
