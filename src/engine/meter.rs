//! Settling a request by its response's body: tokens, a number in JSON, or bytes.

use std::collections::VecDeque;
use std::num::NonZeroU32;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::header::{ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_LENGTH};
use http::{HeaderMap, HeaderValue, StatusCode};
use http_body::{Body, Frame, SizeHint};

use crate::limiter::{Spending, Ticket};
use crate::policy::{ActualCost, Edit, Quote, tokens};
use crate::usage::{Paths, Reader, Tokens, token_paths};
use crate::zset::Weight;

/// A stream may call many counts final. Each correction can add an entry, so after these the rest wait for the end.
const MOST_EARLY_CORRECTIONS: u8 = 4;
/// Bytes are charged in steps of a hundredth of the limit, up to this. A long response's steps then grow with it.
const BYTE_STEP: u64 = 1 << 20;

/// Changes an admitted request so that its response can be metered. `frames` begins with the whole body, if it was read.
pub fn prepare_request(
    ticket: &Ticket,
    quote: Option<&Quote>,
    headers: &mut HeaderMap,
    frames: &mut VecDeque<Frame<Bytes>>,
) {
    if quote.is_some() || ticket.actual_costs().any(|cost| matches!(cost, ActualCost::Json { .. })) {
        // A model's stream stays plain, since a decompressor would take more memory than all the rest of it.
        let mut accepted = headers.get_all(ACCEPT_ENCODING).into_iter().flat_map(|value| tokens(value.as_bytes()));
        let keeps_gzip = quote.is_none() && accepted.any(|coding| coding.eq_ignore_ascii_case(b"gzip"));
        drop(accepted);
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static(if keeps_gzip { "gzip" } else { "identity" }));
    }
    if let Some(Edit { expanded, range, replacement }) = quote.and_then(|quote| quote.prompt.edit.as_ref())
        && let Some(Ok(sent)) = frames.pop_front().map(Frame::into_data)
    {
        let text = expanded.as_ref().unwrap_or(&sent);
        let parts = [text.slice(..range.start), replacement.clone(), text.slice(range.end..)];
        headers.remove(CONTENT_ENCODING);
        if let Some(length) = headers.get_mut(CONTENT_LENGTH) {
            *length = parts.iter().map(Bytes::len).sum::<usize>().into();
        }
        parts.into_iter().rev().for_each(|part| frames.push_front(Frame::data(part)));
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Passing,
    /// The client or the upstream left before the end.
    Cut,
    Complete,
}

/// A reply whose cost is still to come, at its end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Awaited {
    /// A model's stream, whose input is known.
    Stream,
    /// A model's JSON, which it may not have begun to write, or a stream whose input only its usage can tell.
    ModelReply,
    /// Other JSON.
    Document,
}

/// Follows one response. Dropping it settles the request by what has passed.
pub struct Meter {
    ticket: Ticket,
    progress: Progress,
    /// What the body has yielded and the client has yet to get, since the bytes withheld before it went first.
    trailers: Option<HeaderMap>,
    early_corrections: u8,
}

struct Progress {
    stage: Stage,
    is_success: bool,
    model: Option<(Box<Quote>, Reader)>,
    numbers: Vec<(Arc<Paths>, Reader)>,
    announced_bytes: u64,
    passed_bytes: u64,
}

impl Meter {
    /// Whether there is anything for a meter to do.
    pub fn is_needed(ticket: &Ticket, quote: Option<&Quote>) -> bool {
        quote.is_some() || ticket.actual_costs().any(ActualCost::needs_response_body)
    }

    /// Call [`Ticket::on_response`] first. `length` is the body's, if it is known.
    pub fn new(
        ticket: Ticket,
        quote: Option<Box<Quote>>,
        status: StatusCode,
        headers: &mut HeaderMap,
        length: Option<u64>,
    ) -> Box<Self> {
        let model = quote.map(|mut quote| {
            let removes_usage = quote.prompt.edit.take().is_some();
            (quote, Reader::new(token_paths(), headers, removes_usage))
        });
        let numbers = ticket.actual_costs().filter_map(|cost| match cost {
            ActualCost::Json { paths, .. } => Some((paths.clone(), Reader::new(paths.clone(), headers, false))),
            _ => None,
        });
        let progress = Progress {
            stage: Stage::Passing,
            is_success: status.is_success(),
            model,
            numbers: numbers.collect(),
            announced_bytes: length.unwrap_or(0),
            passed_bytes: 0,
        };
        let mut meter = Box::new(Self { ticket, progress, trailers: None, early_corrections: 0 });
        meter.correct();
        meter
    }

    /// Meters a body that has all come, and returns what to pass on.
    pub fn whole(mut self: Box<Self>, body: Bytes) -> Bytes {
        self.pass(body, true)
    }

    /// The next frame of `body` to pass on. The cost is corrected before the client gets the bytes that report it.
    pub fn poll_frame<B: Body<Data = Bytes> + ?Sized>(
        &mut self,
        mut body: Pin<&mut B>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        while self.progress.stage == Stage::Passing {
            let data = match ready!(body.as_mut().poll_frame(cx)).map(|frame| frame.map(Frame::into_data)) {
                Some(Ok(Ok(data))) => self.pass(data, body.is_end_stream()),
                Some(Ok(Err(frame))) => {
                    self.trailers = frame.into_trailers().ok();
                    self.trailers.iter().for_each(|trailers| self.ticket.on_trailers(trailers));
                    self.pass(Bytes::new(), true)
                }
                Some(Err(error)) => {
                    self.close(Stage::Cut);
                    return Poll::Ready(Some(Err(error)));
                }
                None => self.pass(Bytes::new(), true),
            };
            if !data.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(data))));
            }
        }
        Poll::Ready(self.trailers.take().map(|trailers| Ok(Frame::trailers(trailers))))
    }

    pub fn is_end_stream(&self) -> bool {
        self.progress.stage == Stage::Complete && self.trailers.is_none()
    }

    pub fn size_hint(&self, of_body: SizeHint) -> SizeHint {
        let changes_body = self.progress.model.as_ref().is_some_and(|(_, reader)| reader.changes_body());
        if changes_body { SizeHint::default() } else { of_body }
    }

    /// What is still to come that says what the request cost.
    pub fn awaited(&self) -> Option<Awaited> {
        let Progress { stage, model, numbers, .. } = &self.progress;
        match model.as_ref().filter(|(_, reader)| reader.awaits_usage()) {
            _ if *stage != Stage::Passing => None,
            Some((quote, reader))
                if reader.is_stream() && (quote.prompt.is_only_text || reader.report().has_input()) =>
            {
                Some(Awaited::Stream)
            }
            Some(_) => Some(Awaited::ModelReply),
            None => {
                let is_unfinished = |(_, reader): &(_, Reader)| reader.awaits_usage() && !reader.is_stream();
                numbers.iter().any(is_unfinished).then_some(Awaited::Document)
            }
        }
    }

    /// About how many tokens a model's stream has had.
    pub fn output_seen(&self) -> u64 {
        self.progress.model.as_ref().map_or(0, |(_, reader)| reader.output_seen())
    }

    /// Settles the bytes, so that what is read from now on does not count as passed on.
    pub fn client_left(&mut self) {
        let passed = self.progress.passed_bytes;
        self.ticket.on_bytes(passed);
    }

    fn pass(&mut self, mut data: Bytes, is_last: bool) -> Bytes {
        let progress = &mut self.progress;
        for reader in progress
            .model
            .iter_mut()
            .map(|(_, reader)| reader)
            .chain(progress.numbers.iter_mut().map(|(_, reader)| reader))
        {
            data = reader.read(data);
            let rest = if is_last { reader.finish() } else { Bytes::new() };
            if !rest.is_empty() {
                data = [data, rest].concat().into();
            }
        }
        progress.passed_bytes += data.len() as u64;
        if is_last {
            self.close(Stage::Complete)
        } else {
            self.correct()
        }
        data
    }

    fn correct(&mut self) {
        let may_correct_early = self.early_corrections < MOST_EARLY_CORRECTIONS;
        let mut corrects_early = false;
        self.ticket.correct(|spending| {
            let cost = self.progress.cost(spending).filter(|cost| *cost != spending.spent)?;
            let is_early =
                self.progress.stage == Stage::Passing && !matches!(spending.actual_cost, ActualCost::Bytes { .. });
            corrects_early |= is_early && may_correct_early;
            (!is_early || may_correct_early).then_some(cost)
        });
        self.early_corrections += u8::from(corrects_early);
    }

    /// Also frees the request's slots, so that a client that has its answer has those back too.
    fn close(&mut self, stage: Stage) {
        self.progress.stage = stage;
        self.correct();
        if stage == Stage::Complete && self.progress.is_success {
            self.ticket.report_missing_usage(|cost| self.progress.lacks_usage(cost));
        }
        self.ticket = Ticket::default();
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        if self.progress.stage == Stage::Passing {
            self.close(Stage::Cut);
        }
    }
}

impl Progress {
    fn number_at(&self, paths: &Arc<Paths>) -> Option<f64> {
        self.numbers.iter().find(|(known, _)| Arc::ptr_eq(known, paths))?.1.report().number()
    }

    fn lacks_usage(&self, cost: &ActualCost) -> bool {
        match (cost, &self.model) {
            (ActualCost::Json { paths, .. }, _) => self.passed_bytes > 0 && self.number_at(paths).is_none(),
            (ActualCost::Tokens(_), Some((quote, reader))) => {
                let is_explained = quote.prompt.in_background || reader.report().has_failed();
                quote.prompt.estimate.is_some() && !is_explained && !reader.report().is_final()
            }
            _ => false,
        }
    }

    /// What the request should have spent in one policy by now. `None` leaves it as it is.
    fn cost(&self, spending: &Spending<'_>) -> Option<Weight> {
        let has_ended = self.stage != Stage::Passing;
        let cost = match spending.actual_cost {
            ActualCost::Header { .. } => None,
            ActualCost::Bytes { per } => return self.cost_of_bytes(spending, *per),
            ActualCost::Json { paths, per, .. } => match self.number_at(paths) {
                Some(units) => Some((units / f64::from(per.get())).ceil() as Weight),
                None => (has_ended && !self.is_success).then_some(0),
            },
            ActualCost::Tokens(_) => self.cost_of_tokens(spending),
        };
        cost.map(|cost| cost.min(spending.ceiling))
    }

    fn cost_of_bytes(&self, spending: &Spending<'_>, per: NonZeroU32) -> Option<Weight> {
        let cost = |bytes: u64| bytes.div_ceil(per.get().into());
        let passed = cost(self.passed_bytes);
        if self.stage != Stage::Passing {
            return Some(passed);
        }
        let announced = cost(self.announced_bytes).min(spending.ceiling);
        let step = (spending.ceiling / 100).min(cost(BYTE_STEP)).max(passed / 16);
        (announced > spending.spent || passed > spending.spent + step).then(|| announced.max(passed))
    }

    fn cost_of_tokens(&self, spending: &Spending<'_>) -> Option<Weight> {
        let (quote, reader) = self.model.as_ref()?;
        let report = reader.report();
        if self.stage == Stage::Passing && !report.is_final() {
            return None;
        }
        let price = quote.price_in(&spending.policy.name)?;
        let reported = report.tokens();
        if report.is_final() {
            return Some(price.of(reported));
        }
        let estimate = quote.prompt.estimate;
        let is_informed = reported != Tokens::default() || (self.is_success && reader.output_seen() > 0);
        let has_failed = report.has_failed() && !quote.prompt.in_background;
        if !(is_informed || (self.is_success && !has_failed && estimate.is_some())) {
            return Some(0);
        }
        let estimate = estimate.unwrap_or_default();
        let seen = Tokens {
            // Work in the background goes on unseen, up to its cap.
            output: reported.output.max(reader.output_seen()).max(if quote.prompt.in_background {
                estimate.output
            } else {
                0
            }),
            ..if report.has_input() { reported } else { estimate }
        };
        if has_failed {
            return Some(price.of(seen));
        }
        // Otherwise nothing is known that was not known at admission.
        Some(spending.reserved.max(if is_informed || quote.prompt.in_background { price.of(seen) } else { 0 }))
    }
}
