//! The port for `/metrics`, `/healthz` and `/readyz`.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use http::header::{CONTENT_TYPE, HeaderValue};
use http::{Response, StatusCode};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::timeout;

use super::Metrics;
use crate::limiter::Limiter;
use crate::net::{Descriptors, Listener};

/// Each connection carries one request, so that one timeout covers every wait.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Endpoint {
    pub metrics: Metrics,
    pub limiter: Arc<Limiter>,
    pub ready: AtomicBool,
}

impl Endpoint {
    pub async fn serve(self: Arc<Self>, listener: Listener) {
        let mut open = VecDeque::<JoinHandle<_>>::new();
        loop {
            let Ok(stream) = listener.accept().await.handshake().await else { continue };
            open.retain(|task| !task.is_finished());
            // The oldest makes room, so that silent connections cannot keep a health check waiting.
            if open.len() >= Descriptors::of_process().metrics()
                && let Some(oldest) = open.pop_front()
            {
                oldest.abort();
                let _ = oldest.await;
            }
            let endpoint = self.clone();
            let service = service_fn(move |request: http::Request<_>| {
                std::future::ready(Ok::<_, Infallible>(endpoint.answer(request.uri().path())))
            });
            let connection = http1::Builder::new()
                .keep_alive(false)
                .half_close(true)
                .serve_connection(TokioIo::new(stream), service);
            open.push_back(spawn_local(timeout(CONNECTION_TIMEOUT, connection)));
        }
    }

    fn answer(&self, path: &str) -> Response<String> {
        let (status, body) = match path {
            "/metrics" => (StatusCode::OK, self.metrics.render(&self.limiter)),
            "/healthz" => (StatusCode::OK, "ok\n".into()),
            "/readyz" if self.ready.load(Relaxed) => (StatusCode::OK, "ready\n".into()),
            "/readyz" => (StatusCode::SERVICE_UNAVAILABLE, "shutting down\n".into()),
            _ => (StatusCode::NOT_FOUND, "try /metrics, /healthz or /readyz\n".into()),
        };
        let mut response = Response::new(body);
        *response.status_mut() = status;
        response
            .headers_mut()
            .insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8"));
        response
    }
}
