//! Who the client is.

use std::collections::BTreeSet;

use crate::{bill, load};

/// The client's name under one policy with these settings, or the status of a rejection.
fn namer(top: &str, policy: &str) -> impl Fn(&str, &str, &[&str]) -> String + use<> {
    let config = load(&format!("{top}\n[policy.p]\nlimit = '9/s'\n{policy}"));
    move |peer, target, headers| {
        let charges = bill(&config, peer, &format!("GET {target}"), headers).concat();
        charges.trim_start_matches("p:").split(' ').next().unwrap().into()
    }
}

#[test]
fn forwarded_addresses_count_only_from_trusted_proxies_and_from_the_right() {
    let name = namer("trusted_proxies = ['10.0.0.0/8', '::ffff:172.16.0.1']", "");
    let cases: [(&str, &[&str], &str); 12] = [
        ("10.0.0.1", &["203.0.113.7:1000"], "203.0.113.7"),
        ("10.0.0.1", &["6.6.6.6", "203.0.113.7, 10.0.0.2"], "203.0.113.7"),
        ("10.0.0.1", &["6.6.6.6, 203.0.113.7,", "10.0.0.2"], "203.0.113.7"),
        ("10.0.0.1", &["nonsense, ::ffff:203.0.113.7"], "203.0.113.7"),
        ("10.0.0.1", &["6.6.6.6, unknown, 10.0.0.2"], "10.0.0.2"),
        ("10.0.0.1", &["10.0.0.3, 10.0.0.2"], "10.0.0.3"),
        ("10.0.0.1", &["[2001:DB8::1]:443"], "2001:db8::/64"),
        ("10.0.0.1", &[], "10.0.0.1"),
        ("172.16.0.1", &["203.0.113.7"], "203.0.113.7"),
        ("192.0.2.1", &["6.6.6.6"], "192.0.2.1"),
        ("::ffff:192.0.2.2", &[], "192.0.2.2"),
        ("2001:db8:0:1::ffff", &[], "2001:db8:0:1::/64"),
    ];
    for (peer, lines, expected) in cases {
        let headers: Vec<String> = lines.iter().map(|line| format!("X-Forwarded-For: {line}")).collect();
        assert_eq!(name(peer, "/", &headers.iter().map(String::as_str).collect::<Vec<_>>()), expected, "{lines:?}");
    }
}

#[test]
fn hops_other_headers_and_prefixes_are_settings() {
    let name = namer("trusted_proxies = '10.0.0.1'\ntrusted_hops = 1", "ipv6_prefix = 48");
    assert_eq!(name("10.0.0.1", "/", &["X-Forwarded-For: 6.6.6.6, 2001:db8:1:2::3, 34.1.1.1"]), "2001:db8:1::/48");
    let name = namer("trusted_proxies = '10.0.0.1'\nclient_ip_header = 'Forwarded'", "");
    let forwarded = r#"Forwarded: for="6.6.6.6, proto=https;For="[2001:db8::1]:_port""#;
    assert_eq!(name("10.0.0.1", "/", &[forwarded, "X-Forwarded-For: 6.6.6.6"]), "2001:db8::/64");
    let name = namer("trusted_proxies = '10.0.0.1'\nclient_ip_header = 'CF-Connecting-IP'", "");
    assert_eq!(name("10.0.0.1", "/", &["CF-Connecting-IP: 192.0.2.1"]), "192.0.2.1");
}

#[test]
fn one_credential_is_one_client_however_it_is_spelled() {
    const DIGEST_OF_ABC: &str = "ba7816bf8f01cfea";
    let cases: [(&str, &str, &[&str]); 11] = [
        ("header:X-Api-Key", "/", &["x-api-key: abc"]),
        ("header:X-Api-Key", "/", &["X-Api-Key: abc", "X-Api-Key: abc"]),
        ("header:X-Api-Key", "/", &["X_Api_Key: abc"]),
        ("bearer", "/", &["Authorization: Bearer abc"]),
        ("bearer", "/", &["Authorization: bEARER \t abc"]),
        ("cookie:id", "/", &["Cookie: xid=1; id=abc"]),
        ("cookie:id", "/", &["Cookie: a=1", "Cookie: id = \"%61bc\""]),
        ("query:key", "/?a&key=abc", &[]),
        ("query:key", "/?%6Bey=a%62c&key=abc", &[]),
        ("form:user", "/?User=+abc", &[]),
        ("json:/user", "/?user=ABC", &[]),
    ];
    for (key, target, headers) in cases {
        assert_eq!(
            namer("", &format!("key = '{key}'"))("192.0.2.1", target, headers),
            DIGEST_OF_ABC,
            "{key} {target} {headers:?}"
        );
    }
    let name = namer("", "key = 'header:Authorization'");
    assert_eq!(
        name("192.0.2.1", "/", &["Authorization: Basic YTo="]),
        name("192.0.2.1", "/", &["Authorization: basic  Y.To"])
    );
    let name = namer("", "key = ['host', 'path:t', 'global']\nmatch.path = '/t/{t}/**'");
    for target in ["/t/acme", "/T/%61cme/x", "//t//acme;v=1/x", "/t/other/../acme/", "/t/other/%2e%2e/acme"] {
        assert_eq!(name("192.0.2.1", target, &["Host: API.test.:8080"]), "api.test|acme|all", "{target}");
    }
}

#[test]
fn two_values_for_one_key_are_refused_and_none_falls_to_the_setting() {
    let header = namer("", "key = 'header:K-1'");
    assert_eq!(
        [header("192.0.2.1", "/", &["K-1: a", "K-1: b"]), header("192.0.2.1", "/", &["K-1: a", "K_1: b"])],
        ["400", "400"]
    );
    assert_eq!([header("192.0.2.1", "/", &[]), header("192.0.2.2", "/", &["K-1:"])], ["@192.0.2.1", "@192.0.2.2"]);
    assert_eq!(namer("", "key = 'query:k'")("192.0.2.1", "/?k=a&k=b", &[]), "400");
    assert_eq!(
        namer("", "key = 'bearer'")("192.0.2.1", "/", &["Authorization: Bearer a", "Authorization: Basic b"]),
        "400"
    );
    assert_eq!(namer("", "key = 'bearer'\non_missing_key = 'skip'")("192.0.2.1", "/", &[]), "");
    assert_eq!(namer("", "key = 'bearer'\non_missing_key = 'reject'")("192.0.2.1", "/", &[]), "401");
    assert_eq!(namer("", "key = 'bearer'\non_missing_key = 'reject'\nshadow = true")("192.0.2.1", "/", &[]), "");
}

#[test]
fn distinct_values_never_merge_and_none_can_spell_anothers_key() {
    let name = namer("", "key = ['query:a', 'query:b']\nhash_key = false");
    let long = "x".repeat(65);
    let values = [
        "",
        "a",
        "A",
        "a|",
        "|a",
        "%2541",
        "%41a",
        "%ff",
        "%fe",
        "@192.0.2.1",
        "a:ban",
        "~",
        &long,
        &long[1..],
        "%0d%0a",
    ];
    let names: BTreeSet<String> =
        values.iter().flat_map(|a| values.map(|b| name("192.0.2.1", &format!("/?a={a}&b={b}"), &[]))).collect();
    assert_eq!(names.len(), values.len() * values.len());
    assert!(
        names
            .iter()
            .all(|name| !name.contains(':') && name.len() <= 129 && name.bytes().all(|byte| byte.is_ascii_graphic()))
    );

    let name = namer("", "key = 'path:t'\nmatch.path = '/{t}/**'");
    assert_eq!(
        ["/a%2Fb", "/a%2541", "/aA", "/a%3Bb"].map(|target| name("192.0.2.1", target, &[])),
        ["a%2Fb", "a%2541", "aA", "a%3Bb"]
    );
}

#[test]
fn the_first_tier_that_fits_replaces_the_limit() {
    let config = load(
        "[policy.p]\nkey = 'header:K'\nlimit = '10/s'\ntier = [
            { clients = ['abc', '3E23E8160039594A'], limit = 'unlimited' },
            { anonymous = true, limit = '1/s' },
            { match.path = '/cheap', limit = '99/s' },
            { match.path = '/dear', limit = '2/s' },
        ]",
    );
    let limit = |target: &str, header| {
        bill(&config, "192.0.2.1", &format!("GET {target}"), &[header])[0].split(' ').nth(1).unwrap().to_owned()
    };
    assert_eq!(
        ["K: abc", "K: b", "K: 3e23e8160039594a-", "J: abc"].map(|header| limit("/", header)),
        ["unlimited", "unlimited", "10/s", "1/s"]
    );
    assert_eq!(
        ["/cheap", "/cheap/../x", "/CHEAP", "/DEAR"].map(|target| limit(target, "K: z")),
        ["99/s", "10/s", "10/s", "2/s"]
    );
}

#[test]
fn every_address_form_that_balancers_send_is_read() {
    let name = namer("trusted_proxies = '10.0.0.1'", "ipv6_prefix = 128");
    for (entry, expected) in [
        ("192.0.2.1:50001", "192.0.2.1"),
        ("::ffff:192.0.2.1:50001", "192.0.2.1"),
        ("[::ffff:192.0.2.1]:50001", "192.0.2.1"),
        ("\"192.0.2.1:_hidden\"", "192.0.2.1"),
        ("2001:db8:1:0:5:6:7:8:443", "2001:db8:1:0:5:6:7:8"),
        ("2001:db8::1:50001", "2001:db8::1"),
        ("2001:db8::1:443", "2001:db8::1:443"),
        ("[2001:db8::1]", "2001:db8::1"),
        ("fe80::1%eth0", "fe80::1"),
        ("[fe80::1%25eth0]:80", "fe80::1"),
        ("192.0.2.1:http", "10.0.0.1"),
    ] {
        assert_eq!(name("10.0.0.1", "/", &[&format!("X-Forwarded-For: {entry}")]), expected, "{entry}");
    }
}

#[test]
fn a_client_behind_nat64_or_a_tunnel_is_its_ipv4_address_but_gains_no_trust_by_it() {
    let name = namer(
        "trusted_proxies = '10.0.0.1'\nexempt.ip = '10.0.0.1'\npolicy.no = { match.ip = '198.51.100.0/24', deny = true }",
        "",
    );
    for (peer, expected) in [
        ("64:ff9b::c000:201", "192.0.2.1"),
        ("64:ff9b::c000:202", "192.0.2.2"),
        ("::ffff:0:c000:201", "192.0.2.1"),
        ("::c000:201", "192.0.2.1"),
        ("2002:c000:201:7::1", "192.0.2.1"),
        ("2001:0:4136:e378:8000:63bf:3fff:fdd2", "192.0.2.45"),
        ("64:ff9b:1::c000:201", "64:ff9b:1::c000:201"),
        ("::1", "::/64"),
        ("2001:db8::c000:201", "2001:db8::/64"),
        ("2002:a00:1::1", "10.0.0.1"),
        ("64:ff9b::c633:6401", "403"),
    ] {
        assert_eq!(name(peer, "/", &["X-Forwarded-For: 6.6.6.6"]), expected, "{peer}");
    }
}

#[test]
fn names_that_the_last_release_stored_are_unchanged_and_case_can_be_kept() {
    let name = namer("", "key = 'form:u'\nhash_key = false");
    // RENÉ and ΟΔΟΣ.
    assert_eq!(name("192.0.2.1", "/?u=REN%C3%89", &[]), "ren%C3%A9");
    assert_eq!(name("192.0.2.1", "/?u=%CE%9F%CE%94%CE%9F%CE%A3", &[]), "%CE%BF%CE%B4%CE%BF%CF%82");
    let name = namer("", "key = 'form:u'\nhash_key = false\nfold_case = false");
    assert_eq!(name("192.0.2.1", "/?u=%EF%BC%B2ene%CC%81", &[]), "Ren%C3%A9");
}
