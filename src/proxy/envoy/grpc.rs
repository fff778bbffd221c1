//! A unary gRPC call over HTTP/2: one message in, and one message or an error out.

use bytes::{Buf, Bytes, BytesMut};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Response};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use prost::Message;

use crate::http::refusal::{GRPC_MESSAGE, GRPC_STATUS};
use crate::proxy::body::{Content, RequestBody};

/// Envoy allows a request 60 KiB of headers by default, and its descriptors are parts of those.
const LARGEST_MESSAGE: usize = 256 << 10;
/// Whether the message is compressed, and its length.
const PREFIX: usize = 5;

#[derive(Clone, Copy)]
pub enum Code {
    InvalidArgument = 3,
    NotFound = 5,
    PermissionDenied = 7,
    ResourceExhausted = 8,
    Unimplemented = 12,
    Unavailable = 14,
}

/// The text is ASCII without `%`.
pub struct Error(pub Code, pub &'static str);

pub async fn read<M: Message + Default>(body: &mut RequestBody) -> Result<M, Error> {
    const MALFORMED: Error = Error(Code::InvalidArgument, "expected one whole message of this method's type");
    let mut data = Bytes::new();
    while let Some(frame) = body.frame().await {
        let Ok(chunk) = frame.map_err(|_| MALFORMED)?.into_data() else { continue };
        if data.len() + chunk.len() > PREFIX + LARGEST_MESSAGE {
            return Err(Error(Code::ResourceExhausted, "the message is over 256 KiB"));
        }
        if data.is_empty() {
            data = chunk;
        } else {
            let mut joined = BytesMut::from(data);
            joined.extend_from_slice(&chunk);
            data = joined.freeze();
        }
    }
    match (data.try_get_u8(), data.try_get_u32()) {
        (Ok(0), Ok(length)) if length as usize == data.len() => M::decode(data).map_err(|_| MALFORMED),
        (Ok(1), _) => Err(Error(Code::Unimplemented, "messages must not be compressed")),
        _ => Err(MALFORMED),
    }
}

/// The message that `write` appends, behind its prefix.
pub fn framed(capacity: usize, write: impl FnOnce(&mut Vec<u8>)) -> Bytes {
    let mut data = Vec::with_capacity(PREFIX + capacity);
    data.extend_from_slice(&[0; PREFIX]);
    write(&mut data);
    let length = (data.len() - PREFIX) as u32;
    data[1..PREFIX].copy_from_slice(&length.to_be_bytes());
    data.into()
}

/// It reuses the memory of `headers`.
pub fn response(outcome: Result<Bytes, Error>, mut headers: HeaderMap) -> Response<Content> {
    headers.clear();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    let content = match outcome {
        Ok(message) => {
            let trailers = HeaderMap::from_iter([(GRPC_STATUS.clone(), HeaderValue::from_static("0"))]);
            let frames = [Ok(Frame::data(message)), Ok(Frame::trailers(trailers))];
            Content::Streamed(Box::pin(StreamBody::new(futures_util::stream::iter(frames))))
        }
        Err(Error(code, text)) => {
            headers.insert(&GRPC_STATUS, (code as u16).into());
            headers.extend(HeaderValue::from_str(text).map(|text| (GRPC_MESSAGE.clone(), text)));
            Content::default()
        }
    };
    let mut response = Response::new(content);
    *response.headers_mut() = headers;
    response
}
