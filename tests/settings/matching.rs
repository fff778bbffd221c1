//! Which policies apply.

use crate::{bill, load};

/// Whether the matcher holds where it restricts, and where it favours.
fn reads(matcher: &str, request: &str, headers: &[&str]) -> (bool, bool) {
    let config = load(&format!(
        "policy.a = {{ match = {matcher}, limit = '1/s' }}\npolicy.b = {{ unless = {matcher}, limit = '1/s' }}"
    ));
    let charges = bill(&config, "192.0.2.1", request, headers);
    let charged = |policy| charges.iter().any(|charge| charge.starts_with(policy));
    (charged("a:"), !charged("b:"))
}

const BOTH: (bool, bool) = (true, true);
const ONLY_RESTRICTS: (bool, bool) = (true, false);
const NEITHER: (bool, bool) = (false, false);

#[test]
fn no_spelling_escapes_a_restriction_and_only_the_plain_one_earns_a_favour() {
    for target in [
        "/LOGIN",
        "/login/",
        "/%6cogin",
        "//login",
        "/./login",
        "/x/../login",
        "/x/%2e%2E/login",
        "/x/..%2flogin",
        "/x/..;/login",
        "/login;jsessionid=1",
        "/%256cogin",
        "/x\\..\\login",
        "/../login",
        "/login/.",
        "/login%20",
        "/login%00.png",
        "/log%C4%B1n",
    ] {
        assert_eq!(reads("{ path = '/login' }", &format!("GET {target}"), &[]), ONLY_RESTRICTS, "{target}");
    }
    for target in
        ["/health/../login", "/health/%2e%2e/login", "/health/..%2Flogin", "/health/..;/login", "/health/%252e%252e/x"]
    {
        assert_eq!(reads("{ path = '/health/**' }", &format!("GET {target}"), &[]), ONLY_RESTRICTS, "{target}");
    }
}

#[test]
fn the_path_grammar() {
    for (pattern, target, expected) in [
        ("/login", "/login?a=1", BOTH),
        ("/login", "http://a.test/login", BOTH),
        ("/login", "/login2", NEITHER),
        ("/login", "/login/x", NEITHER),
        ("/login/", "/login/", BOTH),
        ("/login/", "/login", ONLY_RESTRICTS),
        ("/", "/", BOTH),
        ("/", "/a", NEITHER),
        ("/**", "/", BOTH),
        ("/api/**", "/api", BOTH),
        ("/api/**", "/api/a%20b/.c/", BOTH),
        ("/api/**", "/apis", NEITHER),
        ("/items/*/lock", "/items/2/lock", BOTH),
        ("/items/*/lock", "/items/2/3/lock", NEITHER),
        ("/items/{id}/lock", "/%69tems/a%2Fb/lock", ONLY_RESTRICTS),
        ("/items/{id}", "/items/", NEITHER),
        ("/a*b*c.css", "/abbcc.css", BOTH),
        ("/ab*ba", "/aba", NEITHER),
        ("/Café", "/Caf%C3%A9", BOTH),
        ("/Café", "/CAF%C3%89", ONLY_RESTRICTS),
    ] {
        assert_eq!(
            reads(&format!("{{ path = '{pattern}' }}"), &format!("GET {target}"), &[]),
            expected,
            "{pattern} {target}"
        );
    }
}

#[test]
fn the_other_fields() {
    let cases: [(&str, &str, &[&str], _); 17] = [
        ("method = 'get'", "HEAD /", &[], BOTH),
        ("method = ['PUT', 'POST']", "post /", &[], ONLY_RESTRICTS),
        ("method = 'DELETE'", "POST /", &["X-HTTP-Method-Override: DELETE"], ONLY_RESTRICTS),
        ("method = 'POST', path = '/a'", "GET /a", &[], NEITHER),
        ("host = '*.Example.com'", "GET /", &["Host: API.example.com.:443"], BOTH),
        ("host = '*.example.com'", "GET http://other.test/", &["Host: api.example.com"], NEITHER),
        ("ip = ['10.0.0.0/8', '192.0.2.0/24']", "GET /", &[], BOTH),
        ("ip = '192.0.2.2'", "GET /", &[], NEITHER),
        ("header.User-Agent = ['curl*', '*bot*']", "GET /", &["User-Agent: a bot"], BOTH),
        ("header.User-Agent = '*bot*'", "GET /", &["User-Agent: BOT"], ONLY_RESTRICTS),
        ("header.X-A = 'yes'", "GET /", &["X-A: yes", "X-A: no"], ONLY_RESTRICTS),
        ("header.X-A = true", "GET /", &["X_A: 1"], ONLY_RESTRICTS),
        ("header.X-A = false", "GET /", &[], BOTH),
        ("header.X-A = false", "GET /", &["X-A:"], ONLY_RESTRICTS),
        ("query.v = 2", "GET /?%76=2", &[], BOTH),
        ("query.v = '2'", "GET /?v=1&v=2", &[], ONLY_RESTRICTS),
        ("query.v = true", "GET /?vv=1", &[], NEITHER),
    ];
    for (fields, request, headers, expected) in cases {
        assert_eq!(reads(&format!("{{ {fields} }}"), request, headers), expected, "{fields} {request} {headers:?}");
    }
}

#[test]
fn a_cost_is_lowered_only_by_the_plain_spelling() {
    let config = load(
        "exempt = { ip = '10.1.0.0/16' }\n[policy.p]\nlimit = '99/s'
        cost = [{ match.path = '/free', cost = 0 }, { match.path = '/dear', cost = 9 }, { cost = 3 }]",
    );
    let cost =
        |target| bill(&config, "192.0.2.1", &format!("GET {target}"), &[])[0].rsplit('x').next().unwrap().to_owned();
    assert_eq!(["/free", "/FREE", "/DEAR", "/other"].map(cost), ["0", "3", "9", "3"]);
    assert!(bill(&config, "10.1.2.3", "GET /dear", &[]).is_empty());
}

#[test]
fn the_index_finds_what_trying_every_policy_finds() {
    let mut random = fastrand::Rng::with_seed(9);
    let mut path = |parts: &[&str]| {
        (0..random.usize(1..4)).map(|_| format!("/{}", random.choice(parts).unwrap())).collect::<String>()
    };
    let patterns: Vec<String> = (0..40).map(|n| path(&["a", "B", "*", "a*"]) + ["", "/", "/**"][n % 3]).collect();
    let policy = |(n, pattern)| format!("policy.p{n} = {{ match.path = '{pattern}', limit = '1/s' }}\n");
    let config = load(&patterns.iter().enumerate().map(policy).collect::<String>());
    for _ in 0..500 {
        let target = path(&["a", "b", "A", "ab", "", "..", "%61", "a;x", "a%2Fb"]);
        let (method, uri, headers) = (&http::Method::GET, &target.parse().unwrap(), &Default::default());
        let request = weirgate::policy::Request {
            method,
            uri,
            headers,
            ip: [192, 0, 2, 1].into(),
            body: weirgate::policy::Body::Unread,
            identities: &(),
        };
        let tried = config.policies.explain(request).unwrap();
        let charged =
            tried.iter().filter(|outcome| matches!(outcome, weirgate::policy::Evaluation::Charged(_))).count();
        assert_eq!(bill(&config, "192.0.2.1", &format!("GET {target}"), &[]).len(), charged, "{target}");
    }
}

#[test]
fn a_path_built_to_be_ambiguous_is_refused() {
    let target = format!("GET {}", "/a;b/%252e%252e//%2e%2e%5c%3b/../%20".repeat(1500));
    assert_eq!(bill(&load("policy.p.limit = '1/s'"), "192.0.2.1", &target, &[]), ["400"]);
}

#[test]
fn a_long_path_may_have_the_spellings_of_an_encoded_url_but_not_hundreds() {
    let config = load("policy.p = { match.path = '/img/**', limit = '1/s' }");
    let charges =
        |part: &str| bill(&config, "192.0.2.1", &format!("GET /img{}", part.repeat(1900 / part.len())), &[]).concat();
    assert!(charges("/w;q=1/https%3A%2F%2Fa.test%2Fcaf%C3%A9%2520b.png%3Fa%3D1%3Bb").starts_with("p:"));
    assert_eq!(charges("/a;b/%252e%252e//%2e%2e%5c%3b/../%20"), "400");
}
