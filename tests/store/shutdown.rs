//! What a replica leaves in the store when it stops.

use rustix::process::Signal;

use crate::common::{Redis, eventually};
use crate::fleet::Fleet;

#[test]
#[ignore = "needs redis-server"]
fn waiting_requests_get_503_and_their_entries_leave_the_store() {
    let redis = Redis::start();
    let mut fleet = Fleet::on(&redis, "policy.api = { limit = '50/h', max_wait = '1d' }\n");
    let [stopping, staying, _] = &mut fleet.gates;
    let entries = || staying.admin::<u32>("ZCARD rate:api:127.0.0.1");
    assert_eq!(stopping.passes(50, "GET /", &[]), 50);
    let mut waiters: Vec<_> = (0..100).map(|_| stopping.connect()).collect();
    waiters.iter_mut().for_each(|wire| _ = wire.send("GET /", &[], b""));
    eventually("all are waiting", || entries() == 150);
    stopping.signal(Signal::TERM);
    assert!(waiters.into_iter().all(|mut wire| wire.read().unwrap().status() == 503));
    assert!(stopping.wait().success());
    assert_eq!(entries(), 50);
}
