//! `weirgate demo`.

use std::convert::Infallible;
use std::io::{self, Write};
use std::net::SocketAddr;

use http::header::{CONTENT_TYPE, HeaderValue};
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::task::spawn_local;

use super::Error;
use super::flags::SettingsFlags;
use super::serve::{self, Ports};
use crate::net::{Address, BoundPort, Listener, TlsSlot, spawn_runtime};

const LIMIT: &str = "5/min";

pub(super) fn run(flags: &SettingsFlags) -> Result<(), Error> {
    let api = BoundPort::new(&Address::Tcp(SocketAddr::from(([127, 0, 0, 1], 0))), TlsSlot::default())?;
    let mut sources = flags.sources();
    let mut defaults = vec![("upstream".into(), api.address().to_string()), ("state_file".into(), "none".into())];
    let has_own_policies = sources.file.is_some() || sources.flags.iter().any(|(key, _)| key.starts_with("policy."));
    if !has_own_policies {
        defaults.push(("policy.default.limit".into(), LIMIT.into()));
    }
    sources.flags.splice(0..0, defaults);
    spawn_runtime("demo-api", move || api.listen().map(echo_api))?;
    let limit = if has_own_policies { "your policies".into() } else { format!("a limit of {LIMIT} for each address") };
    serve::run(sources, |ports| _ = introduce(ports, &limit))
}

fn introduce(ports: &Ports, limit: &str) -> io::Result<()> {
    let mut out = io::stdout().lock();
    let Some(proxy) = &ports.proxy else { return Ok(()) };
    let url = format!("http://{proxy}/hello");
    writeln!(out, "\nweirgate is in front of a built-in echo API, with {limit}. In another terminal, try:\n")?;
    writeln!(out, "  for i in 1 2 3 4 5 6 7; do curl -s -o /dev/null -w '%{{http_code}} ' {url}; done")?;
    writeln!(out, "  curl -i {url}")?;
    if let Some(Address::Tcp(admin)) = &ports.admin {
        writeln!(out, "  redis-cli -p {} ZRANGE rate:default:127.0.0.1 0 -1 WITHSCORES", admin.port())?;
        writeln!(out, "  redis-cli -p {} DEL rate:default:127.0.0.1", admin.port())?;
    }
    if let Some(metrics) = &ports.metrics {
        writeln!(out, "  curl http://{metrics}/metrics")?;
    }
    writeln!(out, "\nWithout redis-cli, `weirgate admin` takes the same commands. Ctrl-C ends the demo.\n")
}

async fn echo_api(listener: Listener) {
    loop {
        if let Ok(stream) = listener.accept().await.handshake().await {
            spawn_local(http1::Builder::new().serve_connection(TokioIo::new(stream), service_fn(echo)));
        }
    }
}

async fn echo(request: Request<Incoming>) -> Result<Response<String>, Infallible> {
    let headers = request
        .headers()
        .iter()
        .map(|(name, value)| (name.to_string(), String::from_utf8_lossy(value.as_bytes()).into()));
    let seen = serde_json::json!({
        "method": request.method().as_str(),
        "target": request.uri().to_string(),
        "headers": headers.collect::<serde_json::Map<_, _>>(),
    });
    let mut response = Response::new(format!("{seen:#}\n"));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    Ok(response)
}
