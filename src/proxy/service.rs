//! The way of one request: through the engine, to the upstream, and back.

use std::convert::Infallible;
use std::mem::take;
use std::net::IpAddr;
use std::pin::pin;
use std::rc::Rc;

use http::header::{CONNECTION, HeaderValue, USER_AGENT};
use http::request::Parts;
use http::{Request, Response, Version};
use hyper::body::Incoming;
use tokio::time::Instant;

use super::body::{self, Content, RequestBody, ResponseBody};
use super::client::{Client, Upgrade};
use super::connection_state::{InFlight, Part};
use super::outlast::{MustFinish, Outlasting};
use super::shutdown::unless_shutting_down;
use super::worker::WorkerSnapshot;
use super::{access_log, envoy, http2, meters, upstream, vendor};
use crate::config::Mode;
use crate::engine::{self, Check, Meter};
use crate::http::failure::Failure;
use crate::http::forward_auth;
use crate::http::forwarding::{Outbound, clean_head};
use crate::http::refusal::Refusal;
use crate::http::request_info::RequestInfo;
use crate::net::{Descriptors, Dialer};
use crate::policy::{ActualCost, Body, Sender};
use crate::zset::EntryId;

pub(super) fn handle(
    client: &Rc<Client>,
    request: Request<Incoming>,
) -> Outlasting<impl Future<Output = Result<Response<ResponseBody>, Infallible>> + use<>> {
    let snapshot = client.worker.snapshot();
    let must_finish = snapshot.engine.reads_replies.then(MustFinish::default);
    let in_flight = client.state.in_flight(Part::Request);
    Outlasting::new(Box::pin(answer(client.clone(), snapshot, in_flight, must_finish.clone(), request)), must_finish)
}

async fn answer(
    client: Rc<Client>,
    snapshot: Rc<WorkerSnapshot>,
    in_flight: InFlight,
    must_finish: Option<MustFinish>,
    request: Request<Incoming>,
) -> Result<Response<ResponseBody>, Infallible> {
    if *snapshot.config().settings.mode == Mode::Decide && envoy::is_call(&request) {
        let response = Box::pin(envoy::answer(&snapshot, &client, request)).await;
        return Ok(response.map(|content| ResponseBody::new(content, Default::default(), in_flight)));
    }
    let arrived = snapshot.config().settings.log.access.is_some().then(Instant::now);
    let mut call = Call::new(&snapshot, &client, must_finish, request);
    let user_agent = arrived.and_then(|_| call.head.headers.get(USER_AGENT).cloned());
    let (mut response, refusal) = match call.serve().await {
        Ok(response) => (response, None),
        Err(refusal) => (call.refuse(&refusal), Some(refusal)),
    };
    call.finish(&mut response, refusal.as_ref()).await;
    if let Some(arrived) = arrived {
        let request = engine::Request::new(&call.head, call.ip);
        access_log::write(
            request,
            &call.info,
            user_agent.as_ref(),
            &mut call.check,
            refusal.as_ref(),
            response.status(),
            arrived,
        );
    }
    let mut ticket = take(&mut call.check.ticket);
    if Meter::is_needed(&ticket, call.check.bill.quote.as_deref()) {
        let quote = call.check.bill.quote.take();
        match &refusal {
            None => body::meter(&mut response, take(&mut ticket), quote),
            // The upstream may still be at work, so the reservation stands.
            Some(Refusal::Failed(Failure::ResponseTimeout)) => {}
            Some(_) => ticket.on_failure(),
        }
    }
    drop(call);
    Ok(response.map(|content| ResponseBody::new(content, ticket, in_flight)))
}

/// A request, and what has been learnt about it so far.
struct Call<'v> {
    snapshot: &'v WorkerSnapshot,
    client: &'v Client,
    head: Parts,
    body: Option<Box<RequestBody>>,
    info: RequestInfo,
    ip: IpAddr,
    /// Whether the connection's peer is one of `trusted_proxies`.
    trusted: bool,
    check: Check<'v>,
    must_finish: Option<MustFinish>,
}

impl<'v> Call<'v> {
    fn new(
        snapshot: &'v WorkerSnapshot,
        client: &'v Client,
        must_finish: Option<MustFinish>,
        request: Request<Incoming>,
    ) -> Self {
        let config = snapshot.config();
        let (head, body) = request.into_parts();
        let info = RequestInfo::of(&head, || client.state.sent_content_length());
        let body = RequestBody::new(body, config, &client.state);
        client.state.begin_request(body.is_some());
        let sender = snapshot.engine.identify(client.peer, client.over_unix_socket, &head.headers);
        let worker = &client.worker;
        worker.proxy.warnings.inspect(
            &mut worker.forwarding_sample.borrow_mut(),
            &config.forwarding,
            &head.headers,
            sender,
        );
        let Sender { ip, trusted, .. } = sender;
        Self { snapshot, client, head, body, info, ip, trusted, check: Check::new(&snapshot.engine), must_finish }
    }

    async fn serve(&mut self) -> Result<Response<Content>, Refusal<'v>> {
        if let Some(error) = self.info.error {
            return Err(Refusal::BadRequest(error));
        }
        let config = self.snapshot.config();
        let body = match *config.settings.mode {
            Mode::Proxy | Mode::Outbound => {
                self.info.upgrade = clean_head(&mut self.head, config, self.trusted);
                if self.body.is_some() { Body::Unread } else { Body::Whole(b"") }
            }
            Mode::Decide => {
                self.restore_original()?;
                Body::Unavailable
            }
        };
        let account_headers = &config.policies.credentials().account_headers;
        account_headers.remove_from(&mut self.head.headers);
        self.charge(body).await?;
        let id = unless_shutting_down(&self.client.worker.drain, config, pin!(self.check.decide())).await?;
        // Decision mode has no upstream, and ends here.
        let Some(dialer) = &config.dialer else {
            let mut approval = forward_auth::approval(take(&mut self.head.headers), id);
            account_headers.overwrite(approval.headers_mut(), take(&mut self.check.bill.account_headers));
            return Ok(approval.map(Content::Whole));
        };
        account_headers.add(&mut self.head.headers, take(&mut self.check.bill.account_headers));
        self.prepare_for_metering();
        let response = self.forward(id, dialer).await.map_err(|failure| {
            meters::report_failure(&failure);
            Refusal::Failed(failure)
        })?;
        if self.check.is_download(&self.head.method, || response.body().length()) {
            return Box::pin(self.admit_download(response)).await;
        }
        Ok(response)
    }

    async fn admit_download(&mut self, response: Response<Content>) -> Result<Response<Content>, Refusal<'v>> {
        let admitted = self.check.admit_download(response.body().length()).await;
        admitted.map(|()| response).inspect_err(|_| self.client.state.set_close_would_end_response(false))
    }

    /// In decision mode, the request only describes one that another proxy has received.
    fn restore_original(&mut self) -> Result<(), Refusal<'v>> {
        // gRPC refuses with a 200, which that proxy would take for a yes.
        self.info.grpc_type = None;
        if !self.trusted {
            return Err(Refusal::UntrustedPeer);
        }
        forward_auth::restore(&mut self.head).map_err(Refusal::BadRequest)
    }

    async fn charge(&mut self, body: Body<'_>) -> Result<(), Refusal<'v>> {
        let read_body = async {
            let Some(body) = &mut self.body else { return Ok(Some(Default::default())) };
            let most = self.snapshot.config().policies.most_body_bytes();
            let uploader = self.snapshot.engine.uploader(engine::Request::new(&self.head, self.ip));
            Box::pin(body.hold(most, self.client.worker.proxy.buffered.lease(self.ip, uploader, most))).await
        };
        self.check.charge(engine::Request::new(&self.head, self.ip), body, Some(read_body)).await
    }

    fn prepare_for_metering(&mut self) {
        let Check { ticket, bill, .. } = &self.check;
        let quote = bill.quote.as_deref();
        let headers = &mut self.head.headers;
        match &mut self.body {
            _ if !Meter::is_needed(ticket, quote) => {}
            Some(body) => body.edit_held(|frames| engine::prepare_request(ticket, quote, headers, frames)),
            None => engine::prepare_request(ticket, quote, headers, &mut Default::default()),
        }
    }

    async fn forward(&mut self, id: EntryId, dialer: &Dialer) -> Result<Response<Content>, Failure> {
        let client = self.client;
        let config = self.snapshot.config();
        let pool = &self.snapshot.pool;
        let started = Instant::now();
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
        let limiter = &self.snapshot.engine.limiter;
        if config.settings.is_outbound() {
            Box::pin(vendor::keep_distance(&client.worker.proxy.late_calls, limiter, &self.check)).await;
        }
        if let Some(must_finish) = &self.must_finish {
            must_finish.set(self.check.ticket.actual_costs().any(ActualCost::is_in_reply));
        }
        let answer = prepared.answer(take(&mut self.head.headers), dialer, pool, config).await?;
        let response = answer.response;
        client.worker.meters.answered(response.status(), answer.at - started);
        if config.settings.is_outbound() {
            Box::pin(vendor::obey(limiter, &self.check, response.status(), response.headers())).await;
        }
        self.check.ticket.on_response(response.status(), response.headers());
        if let Some(upstream) = answer.tunnel {
            client.upgrade.set(Some(Box::new(Upgrade { upstream, _ticket: take(&mut self.check.ticket) })));
        } else if self.head.version == Version::HTTP_10 && matches!(response.body(), Content::Streamed(_)) {
            client.state.set_close_would_end_response(true);
        }
        Ok(response)
    }

    fn refuse(&mut self, refusal: &Refusal<'_>) -> Response<Content> {
        self.check.refuse(refusal, self.info.grpc_type.take(), take(&mut self.head.headers)).map(Content::Whole)
    }

    /// Adds weirgate's headers, and closes a connection on which the next request's start is in doubt.
    async fn finish(&mut self, response: &mut Response<Content>, refusal: Option<&Refusal<'_>>) {
        let must_close = match (refusal, &mut self.body) {
            (Some(Refusal::BadRequest(_)), None) => true,
            (Some(Refusal::Failed(Failure::NoConnection(_))), _) if Descriptors::are_short() => true,
            (Some(Refusal::BadRequest(_) | Refusal::Failed(_)), _) if self.client.state.may_be_sending() => true,
            (_, Some(body)) => !Box::pin(body.discard(self.info.awaits_continue)).await,
            (_, None) => false,
        };
        if self.head.version == Version::HTTP_2 {
            http2::adapt(response, &self.head.method);
        } else if must_close {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        self.check.add_headers(response.headers_mut(), self.info.origin.as_ref(), refusal.is_some());
    }
}
