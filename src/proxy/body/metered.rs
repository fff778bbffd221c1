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
use crate::engine::{Awaited, Meter};
use crate::http::failure::Failure;
use crate::limiter::Ticket;
use crate::policy::Quote;

/// The events between a stream's last text and its usage count as a token each. No API has more of them than this.
const CLOSING_TOKENS: u64 = 4;

/// How long the rest of a reply is read for its usage, after its client has left.
const fn read_on_for(awaited: Awaited) -> Duration {
    Duration::from_secs(match awaited {
        Awaited::Stream => 2,
        Awaited::Document => 10,
        // As long as the SDKs wait. Some servers send the head first, and blanks until the model has finished.
        Awaited::ModelReply => 600,
    })
}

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

/// Usage comes last, so a client could take the text and leave.
impl Drop for Metered {
    fn drop(&mut self) {
        if let Some((mut meter, download)) = self.0.take()
            && let Some(awaited) = meter.awaited()
        {
            meter.client_left();
            spawn_local(timeout(read_on_for(awaited), read_on(meter, download)));
        }
    }
}

/// Reads until the usage has come. A stream whose model is still writing is closed instead, which stops the model.
async fn read_on(mut meter: Box<Meter>, mut download: Download) {
    let when_left = meter.output_seen();
    poll_fn(|cx| {
        while let Some(awaited) = meter.awaited() {
            if meter.poll_frame(download.as_mut(), cx).is_pending() {
                let is_writing = awaited == Awaited::Stream && meter.output_seen() > when_left + CLOSING_TOKENS;
                return if is_writing { Poll::Ready(()) } else { Poll::Pending };
            }
        }
        Poll::Ready(())
    })
    .await;
}
