//! Why a request got no whole response from the upstream.

use std::error::Error;
use std::io;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("cannot connect to the upstream")]
    Connect(#[source] io::Error),
    #[error("connecting to the upstream took too long")]
    ConnectTimeout,
    #[error("no connection to the upstream is free")]
    NoConnection(#[source] Option<io::Error>),
    #[error("the upstream took too long to answer")]
    ResponseTimeout,
    #[error("the upstream closed the connection before it had answered in full")]
    Closed,
    #[error("the upstream's response is not valid HTTP: {0}")]
    Invalid(&'static str),
    #[error("the upstream's HTTP/2 stream failed")]
    Http2(#[source] Box<dyn Error + Send + Sync>),
    #[error("the request's body stopped arriving")]
    ClientStalled,
    #[error("the request's body is cut short or malformed")]
    ClientBody,
    #[error("the request's host or target cannot be sent over HTTP/2")]
    ClientTarget,
    #[error("too many request bodies are being read at once")]
    NoBufferRoom,
}

impl Failure {
    pub fn http2(error: impl Error + Send + Sync + 'static) -> Self {
        Self::Http2(Box::new(error))
    }
}
