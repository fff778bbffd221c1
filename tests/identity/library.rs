use http::{Request, Response};
use weirgate::RateLimiter;

use super::*;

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
