//! Bodies on their way through, a piece at a time.

mod request;
mod response;

use bytes::Bytes;
use hyper::body::Frame;

pub(super) use request::RequestBody;
pub(super) use response::{Content, Download, ResponseBody};

use crate::http::failure::Failure;

pub(super) type Piece = Option<Result<Frame<Bytes>, Failure>>;
