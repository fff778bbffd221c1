use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, get_current_timestamp};
use parking_lot::Mutex;
use rcgen::KeyPair;
use rustls::pki_types::PrivateKeyDer;
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};

use super::common::{Wire, eventually};
use super::*;

const POLICY: &str = "[policy.api]\nkey = 'jwt:sub'\non_missing_key = 'reject'\nlimit = '100000/h'";

fn signed(claims: Value, secret: &str) -> String {
    let key = EncodingKey::from_secret(secret.as_bytes()).unwrap();
    bearer(&jsonwebtoken::encode(&Header::default(), &claims, &key).unwrap())
}

struct Issuer {
    jwk: Jwk,
    pem: String,
    authorization: String,
}

fn issuer(id: &str) -> Issuer {
    let pair = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
    let key = EncodingKey::from_ec_der(&pair.serialize_der());
    let mut jwk =
        Jwk::from_decoding_key(&DecodingKey::from_ec_der(pair.public_key_raw()), Some(Algorithm::ES256)).unwrap();
    jwk.common.key_id = Some(id.into());
    let header = Header { kid: Some(id.into()), ..Header::new(Algorithm::ES256) };
    let authorization = bearer(&jsonwebtoken::encode(&header, &json!({ "sub": id }), &key).unwrap());
    Issuer { jwk, pem: pair.public_key_pem(), authorization }
}

#[test]
fn a_token_that_fails_spends_no_quota_but_its_senders_and_claims_no_plan() {
    let settings = "[jwt]\nsecret_file = 'secret'\nissuer = 'us'\naudience = 'api'\nplan_claim = 'org.plan'
        [policy.api]\nkey = 'jwt:sub'\nlimit = '2/h'\ntier = [{ plan = 'pro', limit = '4/h' }]";
    let (gate, _origin) = start_with(settings, &[("secret", "right\r\n")]);
    let good = json!({ "sub": "alice", "iss": "us", "aud": "api", "org": { "plan": "pro" } });
    let with = |name: &str, value: Value| {
        let mut claims = good.clone();
        claims[name] = value;
        signed(claims, "right")
    };
    let now = get_current_timestamp();
    let bad = [
        signed(good.clone(), "wrong"),
        with("exp", json!(now - 1)),
        with("exp", json!("never")),
        with("nbf", json!(now + 3600)),
        with("iss", json!("them")),
        with("iss", Value::Null),
        with("aud", json!(["other"])),
        with("aud", Value::Null),
    ];
    assert_eq!(bad.iter().map(|token| gate.passes(2, "GET /", &[token])).sum::<usize>(), 2);
    assert_eq!(gate.keys(), ["rate:api:@127.0.0.1"]);
    assert_eq!([1, 2].map(|hours| gate.passes(3, "GET /", &[&with("exp", json!(now + hours * 3600))])), [3, 1]);
    assert_eq!(gate.metric(r#"weirgate_jwt_checks_total{outcome="valid"}"#), 2.0);
    gate.wait_for_log(r#"reason="wrong_audience" iss="us" aud=["other"]"#);
    for reason in ["bad_signature", "expired", "malformed", "not_yet_valid", "wrong_issuer", "wrong_audience"] {
        assert_eq!(gate.log().matches(reason).count(), 1, "{reason}");
    }
}

#[test]
fn a_claim_can_be_the_key_of_the_accounts_file() {
    let settings = "jwt = { secret = 's', from = 'cookie:session' }\naccounts = { from = 'jwt:sub', file = 'a.csv' }
        [policy.api]\nkey = 'account'\nlimit = '2/h'";
    let (gate, _origin) = start_with(settings, &[("a.csv", "key,account\n7,acme\n")]);
    gate.ask("GET /", &[&signed(json!({ "sub": 7 }), "s").replace("Authorization: Bearer ", "Cookie: a=b; session=")]);
    assert_eq!(gate.keys(), ["rate:api:acme"]);
}

#[test]
fn a_key_that_leaves_its_file_ends_its_cached_tokens() {
    let (old, new) = (issuer("old"), issuer("new"));
    let settings = format!("jwt.public_key_file = 'keys.pem'\n{POLICY}");
    let (gate, _origin) = start_with(&settings, &[("keys.pem", &format!("{}{}", old.pem, new.pem))]);
    let statuses = || [&old, &new].map(|issuer| gate.status("GET /", &[&issuer.authorization]));
    assert_eq!(statuses(), [200, 200]);
    replace_file(&gate, "keys.pem", &format!("\u{feff}{}", new.pem.replace('\n', "\r\n")));
    gate.wait_for_log("reloaded the settings");
    assert_eq!(statuses(), [401, 200]);
}

#[test]
fn published_keys_follow_the_provider_and_outlast_its_outage() {
    let (old, new) = (issuer("old"), issuer("new"));
    let published = Arc::new(Mutex::new(None::<Value>));
    let served = published.clone();
    let provider = Origin::scripted(move |mut wire, _| {
        assert_eq!(wire.read().unwrap().target(), "/keys?v=1");
        match served.lock().clone() {
            Some(keys) => wire.reply("200", &[], json!({ "keys": keys }).to_string().as_bytes()),
            None => wire.reply("503", &[], b""),
        }
    });
    let settings = format!("[jwt]\njwks_url = 'http://{}/keys?v=1'\njwks_refresh = '1s'\n{POLICY}", provider.address);
    let (gate, _origin) = start_with(&settings, &[]);
    let statuses = || [&old, &new].map(|issuer| gate.status("GET /", &[&issuer.authorization]));
    assert_eq!(statuses(), [401, 401]);

    *published.lock() = Some(json!([{ "kty": "future" }, { "kty": "oct", "k": "cw" }, old.jwk]));
    eventually("the first key verifies", || statuses() == [200, 401]);
    assert_eq!(gate.status("GET /", &[&signed(json!({ "sub": "a" }), "s")]), 401);
    *published.lock() = Some(json!([new.jwk]));
    eventually("the keys have rotated", || statuses() == [401, 200]);

    *published.lock() = Some(json!([]));
    eventually("no key is left", || statuses() == [401, 401]);
    *published.lock() = Some(json!([new.jwk]));
    eventually("the key is back", || statuses() == [401, 200]);

    *published.lock() = None;
    gate.wait_for_log("the last keys stand");
    gate.reload(&format!("{settings}\nadvertise = false"));
    assert_eq!(statuses(), [401, 200]);

    let refreshers = || {
        let threads = fs::read_dir(format!("/proc/{}/task", gate.pid())).unwrap().flatten();
        threads.filter(|thread| fs::read(thread.path().join("comm")).is_ok_and(|name| name == b"jwks\n")).count()
    };
    if cfg!(target_os = "linux") {
        assert_eq!(refreshers(), 1);
        gate.reload("[policy.api]\nlimit = '1/s'");
        eventually("the refresher has ended", || refreshers() == 0);
    }
}

#[test]
fn keys_come_over_tls_only_from_a_trusted_server() {
    let [server, stranger] = [(); 2].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap());
    let key = PrivateKeyDer::try_from(server.signing_key.serialize_der()).unwrap();
    let tls = ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![server.cert.der().clone()], key);
    let (tls, issuer) = (Arc::new(tls.unwrap()), issuer("a"));
    let document = json!({ "keys": [issuer.jwk] }).to_string();
    let provider = Origin::scripted(move |wire, _| {
        let mut wire = Wire::over(StreamOwned::new(ServerConnection::new(tls.clone()).unwrap(), wire.0.into_inner()));
        if wire.read().is_ok() {
            wire.reply("200", &[], document.as_bytes());
        }
    });
    let settings = format!("[jwt]\njwks_url = 'https://{}'\njwks_ca_file = 'ca.pem'\n{POLICY}", provider.address);
    for (trusted, status) in [(server, 200), (stranger, 401)] {
        let (gate, _origin) = start_with(&settings, &[("ca.pem", &trusted.cert.pem())]);
        assert_eq!(gate.status("GET /", &[&issuer.authorization]), status);
    }
}

#[test]
fn settings_that_cannot_work_name_their_cause_and_no_secret() {
    let pair = KeyPair::generate().unwrap();
    let files =
        [("private", &*pair.serialize_pem()), ("public", &pair.public_key_pem()), ("set", r#"{"keys":"hush"}"#)];
    for (jwt, cause) in [
        ("issuer = 'a'", "give one of"),
        ("secret = 'hush', public_key_file = 'public'", "give one of"),
        ("secret = ''", "it is empty"),
        ("secret_file = 'public'", "PEM key"),
        ("public_key_file = 'private'", "private key"),
        ("public_key_file = 'public', algorithms = 'HS256'", "none of them fits"),
        ("secret = 'hush', algorithms = 'none'", "expected HS256"),
        ("jwks_file = 'set'", "expected a JWKS"),
        ("jwks_url = 'https://a:hush@127.0.0.1/'", "without a user"),
        ("secret = 'hush', from = 'jwt:sub'", "jwt.from"),
    ] {
        let said = complaint(&format!("jwt = {{ {jwt} }}\n{POLICY}"), &files);
        assert!(said.contains(cause) && !said.contains("hush"), "{jwt}: {said}");
    }
}
