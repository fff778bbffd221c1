//! Nothing that a client writes in its headers may change the address that a trusted proxy gave, and nothing that an
//! untrusted peer says about its client may be left after cleaning.
//!
//!     cargo fuzz run --sanitizer none forwarding -- -dict=fuzz/request.dict -max_total_time=300

#![no_main]
#![allow(dead_code, reason = "only a part of each file is fuzzed")]

#[path = "../../src/policy/forwarding.rs"]
mod forwarding;
#[path = "../../src/policy/headers.rs"]
mod headers;
#[path = "../../src/policy/text.rs"]
mod text;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use forwarding::{Forwarding, client_network, parse_address};
use headers::{clean_headers, clean_trailers};
use http::{HeaderMap, HeaderName, HeaderValue};

const PROXY: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 0, 1));
const STRANGER: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
const NAMES: [&str; 8] = [
    "x-forwarded-for",
    "forwarded",
    "cloudfront-viewer-address",
    "x_forwarded_for",
    "connection",
    "upgrade",
    "cookie",
    "host",
];

/// Each line is a header, whose first byte picks its name.
fn headers_in(bytes: &[u8]) -> HeaderMap {
    let header = |line: &[u8]| {
        let (choice, value) = line.split_first()?;
        Some((HeaderName::from_static(NAMES[usize::from(*choice) % NAMES.len()]), HeaderValue::from_bytes(value).ok()?))
    };
    bytes.split(|&byte| byte == b'\n').filter_map(header).take(100).collect()
}

/// The entry that a balancer would write for `client` in the header `name`.
fn entry_for(name: &str, client: SocketAddr, style: u8) -> String {
    match (name, style % 2) {
        ("forwarded", _) => format!("by=_a;for=\"{client}\";proto=https"),
        ("cloudfront-viewer-address", _) => format!("{}:{}", client.ip(), client.port()),
        (_, 0) => client.ip().to_string(),
        _ => client.to_string(),
    }
}

fn check_sender(forwarding: &Forwarding, mut headers: HeaderMap, client: SocketAddr, style: u8) {
    let from_stranger = forwarding.sender(STRANGER, false, &headers);
    assert_eq!((from_stranger.ip, from_stranger.trusted, from_stranger.unreadable), (STRANGER, false, None));
    let from_proxy = forwarding.sender(PROXY, false, &headers);
    assert!(from_proxy.unreadable.is_none() || from_proxy.ip == PROXY);

    // The balancer appends its entry to whatever the client sent.
    let name = &forwarding.header;
    let sent = headers.get(name).map_or(&b""[..], HeaderValue::as_bytes);
    let line = [sent, b", ", entry_for(name.as_str(), client, style).as_bytes()].concat();
    headers.append(name, HeaderValue::from_bytes(&line).unwrap());
    let expected = client.ip().to_canonical();
    if expected != PROXY {
        assert_eq!(forwarding.client_of(PROXY, &headers), expected);
        clean_headers(&mut headers, forwarding, true, true);
        assert_eq!(forwarding.client_of(PROXY, &headers), expected);
    }
}

fn check_cleaning(forwarding: &Forwarding, sent: &HeaderMap) {
    let mut headers = sent.clone();
    let upgrade = clean_headers(&mut headers, forwarding, false, true);
    assert_eq!(headers.get_all("upgrade").iter().collect::<Vec<_>>(), Vec::from_iter(&upgrade));
    assert_eq!(headers.get_all("host"), sent.get_all("host"));
    let names_cookie = sent.get_all("connection").iter().any(|line| {
        line.as_bytes().split(|&byte| byte == b',').any(|name| name.trim_ascii().eq_ignore_ascii_case(b"cookie"))
    });
    assert_eq!(headers.contains_key("cookie"), sent.contains_key("cookie") && !names_cookie);
    let mut trailers = sent.clone();
    clean_trailers(&mut trailers, forwarding, &[]);
    for name in ["x-forwarded-for", "x_forwarded_for", "forwarded", forwarding.header.as_str()] {
        assert!(!headers.contains_key(name) && !trailers.contains_key(name));
    }
    assert!(!trailers.contains_key("host") && !trailers.contains_key("cookie"));
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some(([style, prefix, high, low], rest)) = input.split_first_chunk() else { return };
    let Some((address, text)) = rest.split_first_chunk::<16>() else { return };
    let ip =
        if style & 2 == 0 { IpAddr::from(*address) } else { [address[0], address[1], address[2], address[3]].into() };
    let header = HeaderName::from_static(NAMES[usize::from(style >> 2) % 3]);
    let forwarding = Forwarding { trusted_proxies: vec![PROXY.into()], trusted_hops: 0, header };
    let headers = headers_in(text);
    check_cleaning(&forwarding, &headers);
    check_sender(&forwarding, headers, SocketAddr::new(ip, u16::from_be_bytes([*high, *low])), *style);

    let network = client_network(ip, prefix % 129);
    assert!(network.contains(&ip) || (ip.is_ipv6() && network.addr().is_ipv4() && network.prefix_len() == 32));
    let parsed = parse_address(text);
    let by_std = str::from_utf8(text)
        .ok()
        .and_then(|text| text.parse().ok().or(text.parse().ok().map(|socket: SocketAddr| socket.ip())));
    assert!(by_std.is_none() || parsed == by_std.map(|ip: IpAddr| ip.to_canonical()));
    assert_eq!(parsed.and_then(|ip| parse_address(ip.to_string().as_bytes())), parsed);
});
