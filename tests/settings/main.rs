//! From a settings file to what it makes of a request, without a server; and checks on the repository itself.
#![allow(clippy::unwrap_used)]

mod bodies;
mod clients;
mod files;
mod imports;
mod matching;
mod repository;

use std::fs;

use http::{HeaderMap, HeaderName, HeaderValue};
use weirgate::config::{Config, ConfigError, Purpose, Sources, Watched};
use weirgate::policy::{Bill, Body, Request};

fn load_with(name: &str, text: &str, sources: Sources) -> Result<Config, ConfigError> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(name), text).unwrap();
    Config::load(
        &Sources { file: Some(folder.path().join(name)), ..sources },
        Purpose::Inspect,
        &mut Watched::default(),
    )
}

fn load(text: &str) -> Config {
    load_with("w.toml", text, Sources::default()).unwrap_or_else(|error| panic!("{error}"))
}

/// Each charge as `policy:client limits xCOST`, or the status of a rejection. `request` is a method and a target.
fn bill(config: &Config, peer: &str, request: &str, headers: &[&str]) -> Vec<String> {
    let (method, target) = request.split_once(' ').unwrap();
    let field = |line: &&str| {
        line.split_once(':').map(|(name, value)| (name.parse().unwrap(), value.trim().parse().unwrap())).unwrap()
    };
    let headers = &HeaderMap::from_iter(headers.iter().map::<(HeaderName, HeaderValue), _>(field));
    let peer = peer.parse::<std::net::IpAddr>().unwrap().to_canonical();
    let ip = config.forwarding.client_of(peer, headers);
    let (method, uri, mut bill) = (&method.parse().unwrap(), &target.parse().unwrap(), Bill::default());
    match config.policies.bill(Request { method, uri, headers, ip, body: Body::Whole(b""), identities: &() }, &mut bill)
    {
        Ok(()) => bill
            .charges
            .iter()
            .map(|c| format!("{}:{} {} x{}", c.policy.name, c.client(), c.limits(), c.cost))
            .collect(),
        Err(rejection) => vec![rejection.problem.status().as_str().into()],
    }
}
