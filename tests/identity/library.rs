use http::{Request, Response};
use weirgate::{Error, RateLimiter, TakeError};

use super::*;

pub fn limiter(settings: &str) -> RateLimiter {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("limits.toml"), settings).unwrap();
    RateLimiter::from_file(folder.path().join("limits.toml")).unwrap()
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn two_services_share_a_quota_through_a_store() {
    let redis = common::Redis::start();
    let file = redis.folder.path().join("limits.toml");
    fs::write(&file, format!("policy.api.limit = '1/h'\n{}", redis.section())).unwrap();
    let [first, second] = [(); 2].map(|()| RateLimiter::from_file(&file).unwrap());
    let (head, peer) = (Request::new(()).into_parts().0, [192, 0, 2, 1].into());
    assert!(first.check(&head, peer, None).await.is_ok());
    // Spawned, as a server on several threads would.
    let refusal = tokio::spawn(async move { second.check(&head, peer, None).await.unwrap_err() });
    assert_eq!(refusal.await.unwrap().status(), 429);
}

#[tokio::test]
async fn a_service_of_ones_own_gets_keys_settlement_and_slots() {
    let folder = tempfile::tempdir().unwrap();
    let settings = "[policy.login]\nkey = 'form:user'\nlimit = '1/h'\ncount_status = 401\nconcurrent = 1";
    fs::write(folder.path().join("limits.toml"), settings).unwrap();
    let limiter = RateLimiter::from_file(folder.path().join("limits.toml")).unwrap();
    let head = Request::post("/").body(()).unwrap().into_parts().0;
    let check = |body: Option<&'static str>| limiter.check(&head, [192, 0, 2, 1].into(), body.map(str::as_bytes));
    let answer = |status: u16| Response::builder().status(status).body(()).unwrap();

    let mut first = check(Some("user=a")).await.unwrap();
    first.finish(&mut answer(200));
    assert!(check(Some("user=a")).await.unwrap_err().body().escape_ascii().to_string().contains("in Flight"));
    drop(first);
    check(Some("user=a")).await.unwrap().finish(&mut answer(401));
    let refusal = check(Some("user=A")).await.unwrap_err();
    assert!(
        refusal.status() == 429
            && ["retry-after", "ratelimit"].iter().all(|name| refusal.headers().contains_key(*name))
    );
    assert!(check(Some("user=b")).await.is_ok());
    assert_eq!(check(None).await.unwrap_err().status(), 400);
    assert!(RateLimiter::with_limit("fast").unwrap_err().to_string().contains("100/min"));
}

async fn takes_and_settles(store: &str) {
    let limiter = limiter(&format!("policy.mail.limit = '100/h'\n{store}"));
    let take = async |cost| limiter.take("mail", "a@example.com:ban", cost).await;
    let permit = take(100).await.unwrap();
    assert!(matches!(take(1).await, Err(TakeError::OverLimit { retry_after }) if retry_after.as_secs() > 3000));
    permit.settle(10);
    take(1).await.unwrap().settle(30);
    take(5).await.unwrap().settle(0);
    assert_eq!(take(1).await.unwrap().remaining, Some(59));
    assert_eq!(take(0).await.unwrap().remaining, Some(59));
    assert!(take(u64::MAX).await.is_err());
    assert_eq!(limiter.take("mail", "another", 1).await.unwrap().remaining, Some(99));
}

#[tokio::test]
async fn other_work_takes_and_settles() {
    takes_and_settles("").await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn other_work_takes_and_settles_in_a_store() {
    let redis = common::Redis::start();
    takes_and_settles(&redis.section()).await;
}

#[tokio::test]
async fn a_take_shares_the_quota_and_slots_of_requests_with_the_same_key() {
    let limiter = limiter(
        "policy.no.deny = true\npolicy.no.match.path = '/no'\n[policy.api]\nkey = 'bearer'\nlimit = '2/h'\nconcurrent = 1",
    );
    let head = Request::get("/").header("authorization", "Bearer secret").body(()).unwrap().into_parts().0;
    let check = async || limiter.check(&head, [192, 0, 2, 1].into(), None).await.is_ok();
    let permit = limiter.take("api", "secret", 1).await.unwrap();
    assert!(!check().await);
    drop(permit);
    assert_eq!([check().await, check().await], [true, false]);
    assert_eq!(limiter.take("no", "a", 1).await.unwrap_err(), TakeError::Forbidden);
    assert_eq!(limiter.take("api", " ", 1).await.unwrap_err(), TakeError::EmptyClient);
    assert_eq!(limiter.take("nil", "a", 1).await.unwrap_err(), TakeError::UnknownPolicy("nil".into()));
}

#[test]
fn the_builder_names_a_bad_setting() {
    let error = RateLimiter::builder().limit("api", "1/s").set("policy.api.key", "nothing").build().unwrap_err();
    assert!(matches!(&error, Error::Settings(text) if text.starts_with("policy.api.key: ")), "{error}");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn two_limiters_on_one_thread_keep_their_store_connections() {
    let redis = common::Redis::start();
    let limiters = [(); 2].map(|()| limiter(&format!("policy.api.limit = '100/h'\n{}", redis.section())));
    // Redis numbers connections in order, and each question here is one of its own.
    let connections = || redis.ask::<u64>("CLIENT ID");
    let mut before = 0;
    for round in 0..20 {
        for limiter in &limiters {
            limiter.take("api", "a", 1).await.unwrap();
        }
        if round == 0 {
            before = connections();
        }
    }
    assert_eq!(connections(), before + 1);
    assert_eq!(limiters[0].take("api", "a", 1).await.unwrap().remaining, Some(59));
}

#[tokio::test]
async fn a_take_by_key_or_by_account_spends_the_accounts_quota_under_its_plan() {
    let keys = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/keys.csv");
    let limiter = limiter(&format!(
        "accounts = {{ from = 'bearer', file = '{keys}' }}
        policy.api = {{ key = 'account', limit = '5/h', tier = [{{ plan = 'pro', limit = '50/h' }}] }}"
    ));
    for (client, remaining) in [("acme", 49), ("demo-acme-ci", 48), ("globex", 4)] {
        assert_eq!(limiter.take("api", client, 1).await.unwrap().remaining, Some(remaining), "{client}");
    }
}
