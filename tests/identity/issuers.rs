//! Tokens and key sets in the shapes that identity providers document, with keys of our own.

use std::sync::LazyLock;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE, URL_SAFE_NO_PAD};
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, get_current_timestamp};
use rcgen::KeyPair;
use serde_json::{Value, json};

use super::*;

/// A token that verifies gets 1, and one with the plan 3.
const POLICY: &str = "[policy.api]\nkey = 'jwt:sub'\non_missing_key = 'reject'\nlimit = '1/h'
    tier = [{ plan = 'pro', limit = '3/h' }, { plan = 'basic', limit = '2/h' }]";

struct Signer {
    algorithm: Algorithm,
    key: EncodingKey,
    public: Jwk,
}

static RSA: LazyLock<Signer> = LazyLock::new(|| {
    let pem = KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256).unwrap().serialize_pem();
    let key = EncodingKey::from_rsa_pem(pem.as_bytes()).unwrap();
    Signer { algorithm: Algorithm::RS256, public: Jwk::from_encoding_key(&key, Algorithm::RS256).unwrap(), key }
});
static EC: LazyLock<Signer> = LazyLock::new(|| {
    let pair = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
    let public = Jwk::from_decoding_key(&DecodingKey::from_ec_der(pair.public_key_raw()), Some(Algorithm::ES256));
    Signer {
        algorithm: Algorithm::ES256,
        key: EncodingKey::from_ec_der(&pair.serialize_der()),
        public: public.unwrap(),
    }
});

fn merged(mut base: Value, more: Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base
}

impl Signer {
    /// Its type, numbers and id, and `fields`.
    fn jwk(&self, fields: Value) -> Value {
        let mut jwk = serde_json::to_value(&self.public).unwrap();
        jwk.as_object_mut().unwrap().remove("alg");
        merged(merged(jwk, json!({ "kid": "a+b/c=" })), fields)
    }

    fn admitted(&self, gate: &Gate, header: Value, claims: Value) -> usize {
        let Self { algorithm, key, .. } = self;
        let header: Header =
            serde_json::from_value(merged(json!({ "alg": algorithm, "kid": "a+b/c=" }), header)).unwrap();
        let now = get_current_timestamp();
        let claims = merged(json!({ "sub": fastrand::u64(..).to_string(), "iat": now, "exp": now + 3600 }), claims);
        let authorization = bearer(&jsonwebtoken::encode(&header, &claims, key).unwrap());
        (0..4).filter(|_| gate.status("GET /", &[&authorization]) == 200).count()
    }
}

fn start_on(settings: &str, keys: Value) -> (Gate, Origin) {
    let settings = format!("[jwt]\njwks_file = 'keys'\n{}\n{POLICY}", settings.replace("; ", "\n"));
    start_with(&settings, &[("keys", &json!({ "keys": keys }).to_string())])
}

fn usual_rsa() -> Value {
    RSA.jwk(json!({ "alg": "RS256", "use": "sig" }))
}

#[test]
fn auth0() {
    let key = merged(usual_rsa(), json!({ "x5t": "dGh1bWI", "x5c": ["MIIB"] }));
    let settings =
        "issuer = 'https://t.auth0.com/'; audience = 'https://api'; plan_claim = 'https://a.example/app.plan'";
    let (gate, _origin) = start_on(settings, json!([key]));
    let claims = json!({ "iss": "https://t.auth0.com/", "sub": "auth0|65", "azp": "app", "scope": "openid",
        "aud": ["https://api", "https://t.auth0.com/userinfo"], "https://a.example/app": { "plan": "pro" } });
    assert_eq!(RSA.admitted(&gate, json!({ "typ": "JWT" }), claims), 3);
    let machine =
        json!({ "iss": "https://t.auth0.com/", "sub": "app@clients", "aud": "https://api", "client_id": "app" });
    assert_eq!(RSA.admitted(&gate, json!({ "typ": "at+jwt" }), machine), 1);
}

#[test]
fn cognito() {
    let iss = "https://cognito-idp.eu-west-1.amazonaws.com/eu-west-1_x";
    let updated = iss.replace("//", "//issuer-");
    let settings = format!("issuer = ['{iss}', '{updated}']; audience = 'app'; plan_claim = 'cognito:groups'");
    let (gate, _origin) = start_on(&settings, json!([usual_rsa()]));
    let admitted = |claims| RSA.admitted(&gate, json!({}), merged(json!({ "iss": iss, "origin_jti": null }), claims));
    assert_eq!(admitted(json!({ "token_use": "access", "client_id": "app", "cognito:groups": ["staff", "pro"] })), 3);
    assert_eq!(admitted(json!({ "token_use": "id", "aud": "app", "cognito:username": "a" })), 1);
    assert_eq!(admitted(json!({ "iss": updated, "token_use": "access", "client_id": "app" })), 1);
    assert_eq!(admitted(json!({ "token_use": "access", "client_id": "other" })), 0);
    assert_eq!(admitted(json!({ "token_use": "access", "client_id": "app", "aud": "https://other" })), 0);
}

#[test]
fn entra_id() {
    let template = "https://login.microsoftonline.com/{tenantid}/v2.0";
    let key = RSA.jwk(json!({ "use": "sig", "x5t": "dA", "x5c": ["MIIB"], "issuer": template }));
    let settings =
        format!("issuer = ['{template}', 'https://sts.windows.net/t1/']; audience = 'id'; plan_claim = 'roles'");
    let (gate, _origin) = start_on(&settings, json!([key]));
    let admitted = |iss: &str, tid: &str| {
        let claims = json!({ "iss": iss, "tid": tid, "aud": "id", "nbf": get_current_timestamp(), "roles": ["Pro"] });
        RSA.admitted(&gate, json!({ "typ": "JWT", "x5t": "dA" }), claims)
    };
    let second = &template.replace("{tenantid}", "t2");
    assert_eq!([admitted(second, "t2"), admitted(second, "t3")], [3, 0]);
    assert_eq!(["t1", "t2"].map(|tid| admitted(&format!("https://sts.windows.net/{tid}/"), tid)), [3, 0]);
}

#[test]
fn google() {
    let settings =
        "issuer = ['https://accounts.google.com', 'accounts.google.com']; audience = '1.apps'; plan_claim = 'hd'";
    let (gate, _origin) = start_on(settings, json!([merged(usual_rsa(), json!({ "kid": "older" })), usual_rsa()]));
    for iss in ["https://accounts.google.com", "accounts.google.com"] {
        let claims = json!({ "iss": iss, "aud": "1.apps", "azp": "2.apps", "hd": "a.example", "email_verified": true });
        assert_eq!(RSA.admitted(&gate, json!({ "typ": "JWT" }), claims), 1);
    }
}

#[test]
fn keycloak() {
    let for_encryption = RSA.jwk(json!({ "kid": "enc", "alg": "RSA-OAEP", "use": "enc", "x5t#S256": "dA" }));
    let settings = "issuer = 'https://id/realms/r'; audience = 'api'; plan_claim = 'realm_access.roles'";
    let (gate, _origin) = start_on(settings, json!([for_encryption, usual_rsa()]));
    let claims = |roles: &[&str]| {
        json!({ "iss": "https://id/realms/r", "aud": ["api", "account"], "typ": "Bearer", "azp": "web",
            "realm_access": { "roles": roles } })
    };
    let roles = [&["offline_access", "basic", "pro"][..], &["basic"], &["offline_access"], &[]];
    assert_eq!(roles.map(|roles| RSA.admitted(&gate, json!({}), claims(roles))), [3, 2, 1, 1]);
    assert_eq!(RSA.admitted(&gate, json!({ "kid": "enc" }), claims(&[])), 0);
    assert_eq!(RSA.admitted(&gate, json!({}), merged(claims(&[]), json!({ "sub": ["a", "b"] }))), 0);
}

#[test]
fn okta() {
    let settings = "issuer = 'https://t.okta.com/oauth2/default'; audience = 'api://default'; plan_claim = 'scp'";
    let (gate, _origin) = start_on(settings, json!([usual_rsa()]));
    let claims = json!({ "ver": 1, "iss": "https://t.okta.com/oauth2/default", "aud": "api://default", "cid": "app",
        "sub": "a@a.example", "uid": "00u1", "scp": ["openid", "pro"] });
    assert_eq!(RSA.admitted(&gate, json!({ "typ": "application/okta-internal-at+jwt" }), claims), 3);
}

#[test]
fn supabase() {
    let key = EC.jwk(json!({ "alg": "ES256", "use": "sig", "key_ops": ["verify"], "ext": true }));
    let settings =
        "issuer = 'https://p.supabase.co/auth/v1'; audience = 'authenticated'; plan_claim = 'app_metadata.plan'";
    let (gate, _origin) = start_on(settings, json!([key]));
    let claims = json!({ "iss": "https://p.supabase.co/auth/v1", "aud": "authenticated", "role": "authenticated",
        "app_metadata": { "plan": "basic" }, "user_metadata": { "plan": "pro" }, "amr": [{ "method": "password" }] });
    assert_eq!(EC.admitted(&gate, json!({ "typ": "JWT" }), claims), 2);
}

#[test]
fn a_key_is_used_however_its_numbers_are_spelled() {
    for (signer, number) in [(&RSA, "n"), (&RSA, "e"), (&EC, "x")] {
        let plain = URL_SAFE_NO_PAD.decode(signer.jwk(json!({}))[number].as_str().unwrap()).unwrap();
        let signed = [&[0], &plain[..]].concat();
        let spellings = [URL_SAFE.encode(&plain), URL_SAFE_NO_PAD.encode(&signed), STANDARD.encode(&signed)];
        let keys = spellings.each_ref().map(|spelling| signer.jwk(json!({ number: spelling, "kid": spelling })));
        let (gate, _origin) = start_on("plan_claim = 'plan'", json!(keys));
        assert_eq!(spellings.map(|kid| signer.admitted(&gate, json!({ "kid": kid }), json!({}))), [1; 3], "{number}");
    }
}

#[test]
fn a_key_for_encryption_is_not_used_and_an_emptied_file_leaves_none() {
    let keys = json!([RSA.jwk(json!({ "key_ops": ["encrypt"] })), EC.jwk(json!({}))]);
    let (gate, _origin) = start_on("algorithms = ['RS256', 'ES256']; plan_claim = 'plan'", keys);
    let admitted = || [&RSA, &EC].map(|signer| signer.admitted(&gate, json!({}), json!({})));
    assert_eq!(admitted(), [0, 1]);
    replace_file(&gate, "keys", r#"{"keys":[]}"#);
    gate.wait_for_log("reloaded the settings");
    assert_eq!(admitted(), [0, 0]);
}
