//! The limiter inside a hyper service of one's own.
//!
//! ```sh
//! cargo run --example service
//! for n in 1 2 3 4 5 6; do curl -i http://127.0.0.1:3000/; done
//! ```

use std::convert::Infallible;
use std::net::IpAddr;

use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;
use weirgate::RateLimiter;

async fn answer(limiter: &RateLimiter, peer: IpAddr, request: Request<Incoming>) -> Response<Bytes> {
    let (head, _body) = request.into_parts();
    let mut admission = match limiter.check(&head, peer, None).await {
        Ok(admission) => admission,
        Err(refusal) => return refusal,
    };
    let mut response = Response::new(Bytes::from("hello\n"));
    admission.finish(&mut response);
    response
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let limiter = RateLimiter::with_limit("5/min")?;
    let listener = TcpListener::bind(std::env::args().nth(1).as_deref().unwrap_or("127.0.0.1:3000")).await?;
    println!("listening on http://{}", listener.local_addr()?);
    loop {
        let ((stream, peer), limiter) = (listener.accept().await?, limiter.clone());
        tokio::spawn(async move {
            let limiter = &limiter;
            let service = service_fn(|request| async move {
                Ok::<_, Infallible>(answer(limiter, peer.ip(), request).await.map(Full::new))
            });
            let _ =
                http1::Builder::new().timer(TokioTimer::new()).serve_connection(TokioIo::new(stream), service).await;
        });
    }
}
