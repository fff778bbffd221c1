//! A gRPC client. `scripts/interop.d/envoy` checks the messages against Envoy's own definitions.

use bytes::Bytes;
use http::Request;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http2::{SendRequest, handshake};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;

use crate::common::Gate;
use crate::messages::{KeyValue, RateLimitDescriptor, RateLimitOverride, RateLimitRequest, Unit};
use crate::response::{Code, RateLimitResponse};

pub const SHOULD_RATE_LIMIT: &str = "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";

pub struct Client(SendRequest<Full<Bytes>>);

impl Client {
    pub async fn of(gate: &Gate) -> Self {
        let stream = tokio::net::TcpStream::connect(&gate.address).await.unwrap();
        stream.set_nodelay(true).unwrap();
        let (sender, connection) = handshake(TokioExecutor::new(), TokioIo::new(stream)).await.unwrap();
        tokio::spawn(connection);
        Self(sender)
    }

    /// The message, or else the `grpc-status` if there is one.
    pub async fn send(&mut self, path: &str, body: Vec<u8>) -> Result<Bytes, Option<u8>> {
        let request = Request::post(format!("http://weirgate{path}")).header("content-type", "application/grpc");
        let (head, body) = self.0.send_request(request.body(body.into()).unwrap()).await.unwrap().into_parts();
        let body = body.collect().await.unwrap();
        let status = body.trailers().unwrap_or(&head.headers).get("grpc-status");
        match status.map(|status| status.to_str().unwrap().parse().unwrap()) {
            Some(0) => Ok(body.to_bytes().slice(5..)),
            other => Err(other),
        }
    }

    pub async fn call<M: Message + Default>(&mut self, path: &str, message: &impl Message) -> Result<M, Option<u8>> {
        let length = (message.encoded_len() as u32).to_be_bytes();
        let body = [&[0][..], &length, &message.encode_to_vec()].concat();
        Ok(M::decode(self.send(path, body).await?).unwrap())
    }

    pub async fn try_ask(&mut self, descriptors: Vec<RateLimitDescriptor>) -> Result<RateLimitResponse, Option<u8>> {
        self.call(SHOULD_RATE_LIMIT, &RateLimitRequest { domain: "shop".into(), descriptors, hits_addend: 0 }).await
    }

    /// Each descriptor's code and what remains, as in `ok 4, over 0`. It is `ok -` where no limit is shown.
    pub async fn ask(&mut self, descriptors: &str) -> String {
        let response = self.try_ask(descriptors.split(", ").map(descriptor).collect()).await.unwrap();
        let is_over = response.statuses.iter().any(|status| status.code() == Code::OverLimit);
        assert_eq!(response.overall_code(), if is_over { Code::OverLimit } else { Code::Ok });
        let statuses = response.statuses.iter().map(|status| {
            let code = if status.code() == Code::Ok { "ok" } else { "over" };
            format!(
                "{code} {}",
                status.current_limit.as_ref().map_or("-".into(), |_| status.limit_remaining.to_string())
            )
        });
        statuses.collect::<Vec<_>>().join(", ")
    }
}

/// From words: `key=value` is an entry, `+3` and `-3` are hits, and `5/min` or `5/h` is its own limit.
pub fn descriptor(words: &str) -> RateLimitDescriptor {
    let mut descriptor = RateLimitDescriptor::default();
    for word in words.split(' ') {
        if let Some((key, value)) = word.split_once('=') {
            descriptor.entries.push(KeyValue { key: key.to_owned().into(), value: value.to_owned().into() });
        } else if let Some((count, unit)) = word.split_once('/') {
            let unit = match unit {
                "min" => Unit::Minute,
                "h" => Unit::Hour,
                "d" => Unit::Day,
                _ => Unit::Unknown,
            };
            let requests_per_unit = count.parse().unwrap();
            descriptor.limit = Some(RateLimitOverride { requests_per_unit, unit: unit.into(), unit_multiplier: None });
        } else {
            descriptor.is_negative_hits = word.starts_with('-');
            descriptor.hits_addend = Some(word[1..].parse().unwrap());
        }
    }
    descriptor
}
