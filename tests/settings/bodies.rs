//! Fields of bodies: batches, and what reading one may cost.

use http::{HeaderMap, HeaderValue, Method, header};
use weirgate::config::Config;
use weirgate::policy::{Bill, Body, Problem, Request};

use crate::load;

/// The charges as `client xCOST`, and the problem if there is one.
fn post(config: &Config, target: &str, content_type: &'static str, body: Body<'_>) -> (Vec<String>, Option<Problem>) {
    let headers = &HeaderMap::from_iter([(header::CONTENT_TYPE, HeaderValue::from_static(content_type))]);
    let uri = &target.parse().unwrap();
    let request = Request { method: &Method::POST, uri, headers, ip: [192, 0, 2, 1].into(), body, identities: &() };
    let mut bill = Bill::default();
    let problem = config.policies.bill(request, &mut bill).err().map(|rejection| rejection.problem);
    (bill.charges.iter().map(|charge| format!("{} x{}", charge.client(), charge.cost)).collect(), problem)
}

#[test]
fn the_parts_of_a_key_stay_together_in_each_item_of_a_batch() {
    let cases: [(_, _, _, Result<&[&str], _>); 9] = [
        (
            "key = ['json:/a', 'json:/b']",
            "/",
            r#"[{"a":1,"b":2},{"b":4,"a":3},{"a":1,"b":2}]"#,
            Ok(&["1|2 x2", "3|4 x1"]),
        ),
        ("key = ['json:/t', 'json:/r/u']", "/", r#"{"t":1,"r":[{"u":2},{"u":3}]}"#, Ok(&["1|2 x1", "1|3 x1"])),
        ("key = 'json:/a'\ncost = 3", "/", r#"[[{"a":1},{"a":1}],7,{"a":1}]"#, Ok(&["1 x9"])),
        ("key = 'json:/a'", "/?a=1", "[{},{}]", Ok(&["1 x2"])),
        ("key = 'json:/a'", "/?a=1", r#"[{"a":1},{"a":2}]"#, Err(Problem::Repeated)),
        ("key = 'json:/a'", "/", r#"[{"a":1},{"a":1,"A":2}]"#, Err(Problem::Repeated)),
        ("key = 'json:/1/a'", "/", r#"[{"a":1},{"a":2}]"#, Ok(&["2 x1"])),
        ("key = 'json:/a'\non_missing_key = 'skip'", "/", r#"[{},{"a":1},{}]"#, Ok(&["1 x1"])),
        ("key = 'json:/a'\non_missing_key = 'reject'", "/", r#"[{"a":1},{}]"#, Err(Problem::MissingKey)),
    ];
    for (policy, target, body, expected) in cases {
        let config = load(&format!("[policy.p]\nlimit = '9/s'\nhash_key = false\n{policy}"));
        let (charges, problem) = post(&config, target, "application/json", Body::Whole(body.as_bytes()));
        let charges: Vec<&str> = charges.iter().map(String::as_str).collect();
        assert_eq!(problem.map_or(Ok(charges.as_slice()), Err), expected, "{policy} {body}");
    }
}

#[test]
fn what_needs_no_body_is_known_before_it_is_read() {
    let config = load(
        "policy.a = { key = 'form:user', limit = '9/s' }
        policy.b.limit = '9/s'
        policy.c = { match.path = '/closed', deny = true }",
    );
    assert_eq!(post(&config, "/", "", Body::Unread), (vec!["192.0.2.1 x1".into()], Some(Problem::BodyUnread)));
    assert_eq!(post(&config, "/closed", "", Body::Unread).1, Some(Problem::Denied));
}

#[test]
fn a_method_in_the_body_is_waited_for_only_by_a_caller_that_can_read_it() {
    let config = load("policy.p = { unless.method = 'POST', limit = '9/s' }");
    assert_eq!(post(&config, "/", "", Body::Unread), (vec![], Some(Problem::BodyUnread)));
    assert_eq!(post(&config, "/", "", Body::Unavailable), (vec![], None));
    assert_eq!(post(&config, "/", "", Body::Whole(b"a=1")), (vec![], None));
    assert_eq!(post(&config, "/", "", Body::Whole(b"_method=put")), (vec!["192.0.2.1 x1".into()], None));
}

#[test]
fn a_form_of_the_largest_size_is_read_unless_too_many_of_its_fields_must_be_compared() {
    let config = load("policy.p = { key = 'form:user', hash_key = false, limit = '9/s' }");
    let read = |content_type, body: String| post(&config, "/", content_type, Body::Whole(body.as_bytes()));
    let found = (vec!["ann x1".to_owned()], None);
    let refused = (vec![], Some(Problem::TooManyFields));
    let form = |field: &str, count| read("", format!("{}user=ann", field.repeat(count)));
    assert_eq!(form("a=1&", 1_000_000), found);
    assert_eq!(form("%75ses=1&", 9_999), found);
    assert_eq!(form("%75ses=1&", 10_000), refused);

    let part = |name| format!("--b\r\nContent-Disposition: form-data; name={name}\r\n\r\nann\r\n");
    let parts = |count| read("multipart/form-data; boundary=b", part("a").repeat(count) + &part("user") + "--b--");
    assert_eq!([parts(9_999), parts(10_000)], [found, refused]);
}
