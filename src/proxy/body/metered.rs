//! A response's body that settles its request's cost as it passes.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::Response;
use hyper::body::{Body, SizeHint};
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::NextFrame;
use super::response::{Content, Download};
use crate::engine::Meter;
use crate::http::failure::Failure;
use crate::limiter::Ticket;
use crate::policy::Quote;

/// How long the rest of a JSON reply is read for its usage, after its client has left.
const READ_ON: Duration = Duration::from_secs(10);

/// Puts a meter on the upstream's response.
pub(in crate::proxy) fn meter(response: &mut Response<Content>, ticket: Ticket, quote: Option<Box<Quote>>) {
    let status = response.status();
    *response.body_mut() = match std::mem::take(response.body_mut()) {
        Content::Whole(body) => {
            Content::Whole(Meter::new(ticket, quote, status, response.headers_mut(), None).whole(body))
        }
        Content::Streamed(download) => {
            let meter = Meter::new(ticket, quote, status, response.headers_mut(), download.size_hint().exact());
            Content::Streamed(Box::pin(Metered(Some((meter, download)))))
        }
    };
}

/// `None` only while it is dropped.
struct Metered(Option<(Box<Meter>, Download)>);

impl Body for Metered {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<NextFrame> {
        self.0.as_mut().map_or(Poll::Ready(None), |(meter, download)| meter.poll_frame(download.as_mut(), cx))
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(|(meter, _)| meter.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        self.0.as_ref().map_or_else(SizeHint::default, |(meter, download)| meter.size_hint(download.size_hint()))
    }
}

/// Usage comes last in a JSON reply, so a client could take the text and leave. A stream is closed instead, which stops
/// the model.
impl Drop for Metered {
    fn drop(&mut self) {
        if let Some((mut meter, mut download)) = self.0.take_if(|(meter, _)| meter.awaits_end_of_document()) {
            meter.client_left();
            spawn_local(async move {
                let read_on =
                    async { while let Some(Ok(_)) = poll_fn(|cx| meter.poll_frame(download.as_mut(), cx)).await {} };
                let _ = timeout(READ_ON, read_on).await;
            });
        }
    }
}
