//! One pass over a request's head: is it fit to be passed on, and what does it ask of a proxy?

use http::header::{self, HeaderValue};
use http::request::Parts;
use http::{Method, Version};

use crate::policy::{X_FORWARDED_FOR, tokens};

#[derive(Default)]
pub struct RequestInfo {
    /// From the target if it has one, as RFC 9112 requires, and else from `Host`.
    pub host: Option<HeaderValue>,
    pub origin: Option<HeaderValue>,
    /// Set when the head is cleaned.
    pub upgrade: Option<HeaderValue>,
    pub awaits_continue: bool,
    pub takes_trailers: bool,
    pub has_content_length: bool,
    /// A header says that it came through a proxy, which may be a lie.
    pub names_a_proxy: bool,
    pub is_grpc: bool,
    /// The type of a gRPC or gRPC-Web call, which its refusal must have too.
    pub grpc_type: Option<HeaderValue>,
    /// Why the request must go no further.
    pub error: Option<&'static str>,
}

pub fn has_token(value: &[u8], wanted: &str) -> bool {
    tokens(value).any(|token| token.eq_ignore_ascii_case(wanted.as_bytes()))
}

pub fn is_grpc(content_type: &HeaderValue) -> bool {
    content_type.as_bytes().starts_with(b"application/grpc")
}

impl RequestInfo {
    /// `sent_content_length` looks at the head as it was sent, since hyper drops a `Content-Length` that comes beside
    /// `Transfer-Encoding`.
    pub fn of(head: &Parts, sent_content_length: impl Fn() -> bool) -> Self {
        let mut info = Self::default();
        let mut hosts = 0;
        let mut codings = 0;
        for (name, value) in &head.headers {
            let bytes = value.as_bytes();
            match *name {
                header::HOST => {
                    hosts += 1;
                    info.host = Some(value.clone());
                }
                header::TRANSFER_ENCODING => {
                    codings += 1;
                    if codings > 1 || !bytes.eq_ignore_ascii_case(b"chunked") || sent_content_length() {
                        info.error =
                            Some("the body's framing is ambiguous: send Content-Length, or Transfer-Encoding: chunked");
                    }
                }
                header::CONTENT_LENGTH => info.has_content_length = true,
                header::CONTENT_TYPE => {
                    info.is_grpc = is_grpc(value);
                    info.grpc_type = info.is_grpc.then(|| value.clone());
                }
                header::EXPECT => {
                    info.awaits_continue = head.version == Version::HTTP_11 && has_token(bytes, "100-continue")
                }
                header::ORIGIN => info.origin = Some(value.clone()),
                header::TE => info.takes_trailers |= has_token(bytes, "trailers"),
                header::VIA | header::FORWARDED => info.names_a_proxy = true,
                _ => info.names_a_proxy |= name == X_FORWARDED_FOR,
            }
        }
        if let Some(authority) = head.uri.authority() {
            info.host = authority.as_str().rsplit('@').next().and_then(|host| host.parse().ok());
        }
        let path = head.uri.path();
        if hosts > 1 || (hosts == 0 && head.version == Version::HTTP_11) || info.host.as_ref().is_some_and(is_bad_host)
        {
            info.error = Some("the request needs exactly one valid Host header");
        } else if head.method == Method::CONNECT {
            info.error = Some("this is not a forward proxy");
        } else if !(path.starts_with('/') || (path == "*" && head.method == Method::OPTIONS)) {
            info.error = Some("the request's target is not a path");
        }
        info
    }
}

/// With any of these, an application could read another host or path from it than policies do.
fn is_bad_host(host: &HeaderValue) -> bool {
    host.as_bytes().iter().any(|byte| matches!(byte, b'/' | b'\\' | b'@' | b'?' | b'#' | b' ' | b'\t' | b','))
}
