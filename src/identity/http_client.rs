//! The HTTP/1.1 client for weirgate's own questions to one URL. It follows no redirect.

use std::error::Error;
use std::path::Path;

use bytes::Bytes;
use http::{Method, Request, Response, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;

use crate::address::HttpUrl;
use crate::net::{Alpn, Dialer};

pub type HttpError = Box<dyn Error + Send + Sync>;

pub struct HttpClient {
    pub url: HttpUrl,
    dialer: Dialer,
}

/// Dropping it closes it.
pub struct Connection(SendRequest<Full<Bytes>>);

impl HttpClient {
    pub fn new(url: &HttpUrl, ca_file: Option<&Path>) -> Result<Self, String> {
        Ok(Self { url: url.clone(), dialer: Dialer::new(url.server.clone(), ca_file)?.using_reserve() })
    }

    /// The caller sets the timeout.
    pub async fn connect(&self) -> Result<Connection, HttpError> {
        let (sender, connection) = handshake(TokioIo::new(self.dialer.connect(Alpn::Http1).await?)).await?;
        tokio::spawn(connection);
        Ok(Connection(sender))
    }

    pub fn request(&self, method: Method) -> http::request::Builder {
        let uri = &self.url.whole;
        Request::builder()
            .method(method)
            .uri(uri.path_and_query().map_or("/", |path| path.as_str()))
            .header(header::HOST, uri.authority().map_or("", |authority| authority.as_str()))
            .header(header::USER_AGENT, concat!("weirgate/", env!("CARGO_PKG_VERSION")))
    }
}

impl Connection {
    /// Fails if the response's body is over `most_bytes`.
    pub async fn exchange(&mut self, request: Request<Bytes>, most_bytes: usize) -> Result<Response<Bytes>, HttpError> {
        self.0.ready().await?;
        let (head, body) = self.0.send_request(request.map(Full::new)).await?.into_parts();
        Ok(Response::from_parts(head, Limited::new(body, most_bytes).collect().await?.to_bytes()))
    }
}
