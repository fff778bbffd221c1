//! The limiter inside an axum service.
//!
//! ```sh
//! cargo run --example service
//! for n in 1 2 3 4 5 6; do curl -i http://127.0.0.1:3000/; done
//! ```

use std::error::Error;
use std::net::SocketAddr;

use axum::Router;
use axum::extract::ConnectInfo;
use axum::routing::get;
use tokio::net::TcpListener;
use weirgate::RateLimiter;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error + Send + Sync>> {
    let listener = TcpListener::bind(std::env::args().nth(1).as_deref().unwrap_or("127.0.0.1:3000")).await?;
    println!("listening on http://{}", listener.local_addr()?);
    serve(listener).await
}

pub async fn serve(listener: TcpListener) -> Result<(), Box<dyn Error + Send + Sync>> {
    let limiter = RateLimiter::with_limit("5/min")?;
    let app = Router::new()
        .route("/", get(async || "hello\n"))
        .layer(limiter.layer(|head| head.extensions.get::<ConnectInfo<SocketAddr>>().map(|peer| peer.ip())));
    Ok(axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?)
}
