//! The way of one request: policies, the limiter, the upstream, and back.

use std::convert::Infallible;
use std::mem::take;
use std::net::IpAddr;
use std::pin::Pin;
use std::rc::Rc;
use std::time::Duration;

use http::header::{CONNECTION, HeaderValue};
use http::request::Parts;
use http::{Request, Response, Version};
use hyper::body::Incoming;
use tokio::time::{Instant, sleep};

use super::body::{Content, RequestBody, ResponseBody};
use super::client::{Client, Upgrade};
use super::connection_state::{InFlight, Part};
use super::pen::Pen;
use super::respond::{Responder, Stop};
use super::worker::View;
use super::{access, cors, forward_auth, hints, http2, meters, quota, upstream};
use crate::http::failure::Failure;
use crate::http::forwarding::{Outbound, clean_head};
use crate::http::request_info::RequestInfo;
use crate::limiter::{Outcome, Ticket, Verdict};
use crate::net::Dialer;
use crate::policy::{self, Bill, Body, Problem, Rejection, Sender};
use crate::zset::EntryId;

/// At shutdown, lets a request that waits only for the shared store have its answer.
const STORE_GRACE: Duration = Duration::from_secs(1);

type Answered = Result<Response<ResponseBody>, Infallible>;

/// A request, and what has been learnt about it so far.
pub(super) struct Call<'v> {
    view: &'v View,
    client: &'v Client,
    pub head: Parts,
    body: Option<Box<RequestBody>>,
    pub info: RequestInfo,
    trusted: bool,
    pub ip: IpAddr,
    pub bill: Bill<'v>,
    pub verdict: Option<Verdict>,
    ticket: Ticket,
}

pub(super) fn handle(
    client: &Rc<Client>,
    request: Request<Incoming>,
) -> Pin<Box<impl Future<Output = Answered> + use<>>> {
    Box::pin(answer(client.clone(), client.state.in_flight(Part::Request), request))
}

async fn answer(client: Rc<Client>, in_flight: InFlight, request: Request<Incoming>) -> Answered {
    let view = client.worker.view();
    let arrived = view.config().settings.log.access.is_some().then(Instant::now);
    let mut call = Call::new(&view, &client, request);
    let mut result = call.serve().await;
    let mut must_close = matches!(result, Err(Stop::Flawed(_) | Stop::Failed(_))) && call.client.state.may_be_sending();
    if let Some(body) = call.body.as_mut().filter(|_| !must_close) {
        must_close = !Box::pin(body.discard(call.info.awaits_continue)).await;
    }
    let response = call.respond(&mut result, must_close);
    if let Some(arrived) = arrived {
        access::log(&call, result.as_ref().err(), response.status(), arrived);
    }
    let ticket = take(&mut call.ticket);
    drop(call);
    Ok(response.map(|content| ResponseBody::new(content, ticket, in_flight)))
}

impl<'v> Call<'v> {
    #[inline]
    fn new(view: &'v View, client: &'v Rc<Client>, request: Request<Incoming>) -> Self {
        let config = view.config();
        let (mut head, body) = request.into_parts();
        let forwarding = &config.forwarding;
        let mut info = RequestInfo::of(&head, || client.state.sent_content_length());
        let body = RequestBody::new(body, config, &client.state);
        client.state.begin_request(body.is_some());
        let sender = forwarding.sender(client.peer, client.over_unix_socket, &head.headers);
        hints::look(&client.worker, forwarding, &head.headers, sender);
        let Sender { ip, trusted, .. } = sender;
        // In decision mode, what the upstream gets is up to the proxy that info.
        if config.dialer.is_some() {
            info.upgrade = clean_head(&mut head, config, trusted);
        }
        Self {
            view,
            client,
            head,
            body,
            info,
            trusted,
            ip,
            bill: Bill::default(),
            verdict: None,
            ticket: Ticket::default(),
        }
    }

    #[inline]
    async fn serve(&mut self) -> Result<Response<Content>, Stop<'v>> {
        let (view, worker) = (self.view, &self.client.worker);
        if let Some(flaw) = self.info.flaw {
            return Err(Stop::Flawed(flaw));
        }
        let dialer = view.config().dialer.as_deref();
        if dialer.is_none() {
            self.describe_original()?;
        }
        let mut billed = self.make_bill(match (dialer, &self.body) {
            (None, _) => Body::Unavailable,
            (_, None) => Body::Whole(b""),
            (_, Some(_)) => Body::Unread,
        });
        if billed.is_err_and(|rejection| rejection.problem == Problem::BodyUnread) {
            billed = Box::pin(self.make_bill_from_body()).await?;
        }
        if let Err(rejection) = billed {
            rejection.policy.inspect(|(policy, _)| view.rules().count(*policy, Outcome::Rejected));
            return Err(Stop::Rejected(rejection));
        }

        let limiter = &worker.proxy.limiter;
        self.ticket = limiter.admit_at_once(view.rules(), &self.bill, &mut self.verdict);
        let &Verdict { decision, id, .. } = match &self.verdict {
            Some(verdict) => verdict,
            None => {
                let (verdict, ticket) = Box::pin(self.admit_unless_shutting_down()).await?;
                self.ticket = ticket;
                &*self.verdict.insert(verdict)
            }
        };
        Stop::unless_admitted(decision)?;
        match dialer {
            Some(dialer) => self.forward(id, dialer).await.map_err(|failure| {
                meters::report_failure(&failure);
                Stop::Failed(failure)
            }),
            None => Ok(forward_auth::approval(
                take(&mut self.head.headers),
                id,
                &mut Pen::new(&mut worker.scratch.borrow_mut()),
            )),
        }
    }

    /// A request that is still waiting its turn at shutdown gives its entries back, and can try another replica.
    async fn admit_unless_shutting_down(&self) -> Result<(Verdict, Ticket), Stop<'v>> {
        let worker = &self.client.worker;
        let shutting_down = async {
            worker.drain.begun().await;
            let config = self.view.config();
            if config.store.is_some() {
                sleep(STORE_GRACE.min(config.settings.shutdown.timeout.duration() / 2)).await;
            }
        };
        tokio::select! {
            biased;
            admitted = worker.proxy.limiter.admit(self.view.rules(), &self.bill) => Ok(admitted),
            () = shutting_down => Err(Stop::Unavailable("the rate limiter is shutting down")),
        }
    }

    #[inline(never)]
    fn describe_original(&mut self) -> Result<(), Stop<'v>> {
        // To the proxy that asks, gRPC's way of refusing with a 200 would mean yes.
        self.info.grpc_type = None;
        if !self.trusted {
            return Err(Stop::Untrusted);
        }
        forward_auth::restore(&mut self.head).map_err(Stop::Flawed)
    }

    #[inline]
    fn make_bill(&mut self, body: Body<'_>) -> Result<(), Rejection<'v>> {
        let (head, identities) = (&self.head, &self.view.config().identities.current());
        let request = policy::Request {
            method: &head.method,
            uri: &head.uri,
            headers: &head.headers,
            ip: self.ip,
            body,
            identities,
        };
        self.view.rules().policies.bill(request, &mut self.bill)
    }

    /// The charges that need no body come first, so that a client whom they refuse holds no memory.
    async fn make_bill_from_body(&mut self) -> Result<Result<(), Rejection<'v>>, Stop<'v>> {
        if let Some(refusal) = self.client.worker.proxy.limiter.precheck(self.view.rules(), &self.bill).await {
            Stop::unless_admitted(self.verdict.insert(refusal).decision)?;
        }
        let most = self.view.config().settings.bounds.key_body_size.bytes();
        let held = match &mut self.body {
            Some(body) => {
                body.hold(most, self.client.worker.proxy.buffered.lease(self.ip, most)).await.map_err(Stop::Failed)?
            }
            None => Some(Default::default()),
        };
        self.bill = Bill::default();
        Ok(self.make_bill(held.as_deref().map_or(Body::TooLarge, Body::Whole)))
    }

    #[inline]
    async fn forward(&mut self, id: EntryId, dialer: &Dialer) -> Result<Response<Content>, Failure> {
        let (client, config, pool, started) = (self.client, self.view.config(), &self.view.pool, Instant::now());
        let request = Outbound {
            head: &self.head,
            info: &self.info,
            peer_text: &client.peer_text,
            over_tls: client.over_tls,
            config,
            id,
        };
        let is_proxied = self.trusted || self.info.names_a_proxy;
        let requester = upstream::Requester { address: self.ip, is_proxied, logins: &client.logins };
        let prepared = upstream::prepare(&request, requester, &mut self.body, dialer, pool, started).await?;
        let answer = prepared.answer(take(&mut self.head.headers), dialer, pool, config).await?;
        let response = answer.response;
        client.worker.meters.answered(response.status(), answer.at - started);
        self.ticket.on_response(response.status(), response.headers());
        if let Some(upstream) = answer.tunnel {
            client.upgrade.set(Some(Box::new(Upgrade { upstream, _ticket: take(&mut self.ticket) })));
        } else if self.head.version == Version::HTTP_10 && matches!(response.body(), Content::Streamed(_)) {
            client.state.set_close_would_end_response(true);
        }
        Ok(response)
    }

    #[inline]
    fn respond(&mut self, result: &mut Result<Response<Content>, Stop<'v>>, must_close: bool) -> Response<Content> {
        let (config, charges) = (self.view.config(), self.bill.charges.as_slice());
        let mut scratch = self.client.worker.scratch.borrow_mut();
        let pen = &mut Pen::new(&mut scratch);
        let mut response = match result {
            Ok(response) => take(response),
            Err(stop) => {
                let responder =
                    Responder { headers: take(&mut self.head.headers), grpc_type: self.info.grpc_type.take(), pen };
                responder.stop(stop, charges, self.verdict.as_ref())
            }
        };
        if self.head.version == Version::HTTP_2 {
            http2::adapt(&mut response, &self.head.method);
        }
        let headers = response.headers_mut();
        if let Some(verdict) = &self.verdict {
            let listing = &mut self.view.last_listing.borrow_mut();
            quota::add(headers, &config.settings.quota_headers.0, listing, charges, verdict, pen);
        }
        cors::add(headers, config, self.info.origin.as_ref(), result.is_err());
        if must_close || matches!(result, Err(Stop::Flawed(_))) {
            // hyper leaves it out of HTTP/2.
            headers.insert(CONNECTION, HeaderValue::from_static("close"));
        }
        response
    }
}
