//! What is known of keys and tokens passes to the new process, and the old one follows it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header};
use serde_json::json;

use crate::application::Application;
use crate::common::Origin;
use crate::limits::half_sent_to;
use crate::service::Service;

const POLICY: &str = "[policy.api]\nkey = 'account'\non_missing_key = 'reject'\nlimit = '100/h'
    tier = [{ plan = 'pro', limit = '500/h' }]";

fn start(application: &Application) -> Service {
    let accounts = application.section();
    Service::start(&format!("usage_path = '/usage'\n{accounts}\nlookup_timeout = '30s'\nlookup_ttl = '1h'\n{POLICY}"))
}

fn bearer(key: &str) -> String {
    format!("Authorization: Bearer {key}")
}

#[test]
fn the_new_process_asks_about_no_key_that_the_old_one_knew() {
    let application = Application::start();
    let keys: Vec<_> = (0..5000).map(|number| format!("key-{number}")).collect();
    keys.iter().for_each(|key| application.set(key, key, "pro"));
    let service = start(&application);
    let all_are_pro = || {
        let mut wire = service.connect();
        keys.iter().all(|key| wire.ask("GET /usage", &[&bearer(key)], b"").json()["plan"] == "pro")
    };
    assert!(all_are_pro());
    application.set_broken(true);
    service.upgrade();
    service.upgrade();
    assert!(all_are_pro());
    assert_eq!(application.questions(), keys.len());
}

#[test]
fn the_old_process_forgets_with_the_new_one_and_shows_its_usage() {
    let application = Application::start();
    application.set("revoked", "acme", "pro");
    application.set("good", "globex", "");
    let service = start(&application);
    let call = |key: &str| service.status("GET /", &[&bearer(key)]);
    assert_eq!([call("revoked"), call("good")], [200, 200]);
    let [mut request, mut page] = ["/", "/usage"].map(|path| half_sent_to(&service, path));
    service.upgrade();

    application.revoke("revoked");
    assert_eq!(service.admin::<u64>("RL.FORGET acme"), 1);
    assert_eq!(request.write(format!("{}\r\n\r\n", bearer("revoked"))).read().unwrap().status(), 401);

    assert_eq!([call("good"), call("good")], [200, 200]);
    service.admin::<()>("RL.OVERRIDE api globex 7/h 1h");
    let page = page.write(format!("{}\r\n\r\n", bearer("good"))).read().unwrap().json();
    assert_eq!([&page["quotas"][0]["used"], &page["quotas"][0]["limit"]], [3, 7]);
}

#[test]
fn tokens_verify_after_an_upgrade_while_their_issuer_is_down() {
    let pair = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
    let public = Jwk::from_decoding_key(&DecodingKey::from_ec_der(pair.public_key_raw()), Some(Algorithm::ES256));
    let document = json!({ "keys": [public.unwrap()] }).to_string();
    let key = EncodingKey::from_ec_der(&pair.serialize_der());
    let token = jsonwebtoken::encode(&Header::new(Algorithm::ES256), &json!({ "sub": "a" }), &key).unwrap();
    let is_down = Arc::new(AtomicBool::new(false));
    let issuer = Origin::scripted({
        let is_down = is_down.clone();
        move |mut wire, _| {
            _ = wire.read();
            wire.reply(if is_down.load(SeqCst) { "500" } else { "200" }, &[], document.as_bytes());
        }
    });
    let service = Service::start(&format!(
        "jwt.jwks_url = 'http://{}'\npolicy.api = {{ key = 'jwt:sub', on_missing_key = 'reject', limit = '9/h' }}",
        issuer.address
    ));
    is_down.store(true, SeqCst);
    service.upgrade();
    assert_eq!(service.status("GET /", &[&bearer(&token)]), 200);
}
