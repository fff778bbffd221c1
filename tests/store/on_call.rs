//! What an operator sees and does during an attack, with the settings of the guide.

use std::fs;
use std::thread;

use serde_json::{Value as Json, json};

use crate::common::{Gate, Origin, eventually, weirgate};

const EXAMPLE: &str = include_str!("../../examples/on-call.toml");

fn status(gate: &Gate, path: &str, ip: &str) -> u16 {
    gate.status(&format!("GET {path}"), &[&format!("X-Forwarded-For: {ip}")])
}

#[test]
fn the_guides_network_shares_one_quota_and_its_block_outlasts_a_restart() {
    assert!(include_str!("../../docs/guides/handle-an-attack.md").contains(&format!("```toml\n{EXAMPLE}```")));
    let origin = Origin::echo();
    let settings = format!("state_file = 'state'\n{}", EXAMPLE.replace("6000/min", "3/h"));
    let mut gate = Gate::start(&settings, &origin.address);
    assert_eq!([1, 2, 3, 4].map(|host| status(&gate, "/", &format!("203.0.113.{host}"))), [200, 200, 200, 429]);
    assert_eq!(status(&gate, "/", "203.0.114.1"), 200);
    assert_eq!(gate.admin::<String>("RL.CLIENT network 203.0.113.9"), "203.0.113.0/24");
    assert_eq!(gate.admin::<u8>("RL.RESET network 203.0.113.0/24"), 1);
    gate.admin::<()>("RL.BAN network 198.51.100.0/24 1h");
    gate.admin::<()>("RL.BLOCK 203.0.113.0/24 1h scraper");
    assert!(gate.stop().success());

    let gate = Gate::start_in(gate.folder.clone(), &settings, &origin.address);
    assert_eq!(["203.0.113.9", "198.51.100.9", "203.0.114.1"].map(|ip| status(&gate, "/", ip)), [403, 429, 200]);
    assert_eq!(status(&gate, "/healthz", "203.0.113.9"), 200);
}

#[test]
fn metrics_and_the_access_log_say_why() {
    let origin = Origin::echo();
    let gate = Gate::start(
        "trusted_proxies = '127.0.0.1'\nlog.access = 'access.log'\n\
         policy.site = { match = { path = '/' }, limit = '1/h' }\n\
         policy.slow = { match = { path = '/slow' }, concurrent = 1 }",
        &origin.address,
    );
    gate.admin::<()>("RL.BAN site 192.0.2.2 1h");
    gate.admin::<()>("RL.BLOCK 192.0.2.3 1h");
    gate.admin::<()>("ZADD rate:slow:192.0.2.4:busy 1 another");
    let requests = [("/", 1), ("/", 1), ("/", 2), ("/", 3), ("/slow", 4)];
    let agent = format!("User-Agent: bot\t\"é{}", "x".repeat(900));
    for (path, host) in requests {
        gate.ask(&format!("GET {path}"), &[&format!("X-Forwarded-For: 192.0.2.{host}"), &agent]);
    }
    let log = || fs::read_to_string(gate.path("access.log")).unwrap();
    eventually("every line is written", || log().matches('\n').count() == requests.len());
    let lines: Vec<Json> = log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(
        lines.iter().map(|line| json!([line["outcome"], line["reason"]])).collect::<Json>(),
        json!([
            ["admitted", null],
            ["refused", "limit"],
            ["refused", "ban"],
            ["rejected", "block"],
            ["refused", "concurrency"]
        ])
    );
    assert!(lines.iter().all(|line| line["user_agent"] == format!("bot?\"??{}", "x".repeat(249))));
    for (policy, reason) in [("site", "limit"), ("site", "ban"), ("", "block"), ("slow", "concurrency")] {
        assert_eq!(gate.metric(&format!(r#"weirgate_refusals_total{{policy="{policy}",reason="{reason}"}}"#)), 1.0);
    }
    assert_eq!(gate.metric(r#"weirgate_decisions_total{policy="site",outcome="refused"}"#), 2.0);
}

#[test]
fn a_request_that_waits_for_a_slot_is_refused_once_its_network_is_blocked() {
    let origin = Origin::echo();
    let gate = Gate::start("policy.slow = { concurrent = 1, max_wait = '1h' }", &origin.address);
    gate.admin::<()>("ZADD rate:slow:127.0.0.1:busy 1 another");
    thread::scope(|scope| {
        let waiters = [(); 3].map(|()| scope.spawn(|| gate.status("GET /", &[])));
        eventually("they wait", || gate.metric("weirgate_waiting") == 3.0);
        gate.admin::<()>("RL.BLOCK 127.0.0.0/8 1h");
        assert_eq!(waiters.map(|waiter| waiter.join().unwrap()), [403; 3]);
    });
}

#[test]
fn decision_mode_obeys_blocks() {
    let gate = Gate::start("mode = 'decide'\ntrusted_proxies = '127.0.0.1'\npolicy.site.limit = '9/h'", "");
    gate.admin::<()>("RL.BLOCK 203.0.113.0/24 1h");
    assert_eq!(["203.0.113.7", "192.0.2.1"].map(|ip| status(&gate, "/", ip)), [403, 200]);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_library_obeys_the_blocks_in_its_store() {
    let redis = crate::common::Redis::start();
    redis.ask::<()>("ZADD t:rate:blocks +inf 203.0.113.0/24");
    let builder = weirgate::RateLimiter::builder().limit("site", "1M/h");
    let limiter = builder.set("store.url", &redis.url()).set("store.prefix", "t:").build().unwrap();
    let (head, ()) = http::Request::new(()).into_parts();
    let check = async |ip: &str| limiter.check(&head, ip.parse().unwrap(), None).await.err().map(|it| it.status());
    let blocked = async {
        while check("203.0.113.7").await != Some(http::StatusCode::FORBIDDEN) {
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(crate::common::PATIENCE, blocked).await.unwrap();
    assert_eq!(check("192.0.2.1").await, None);
}

#[test]
#[ignore = "needs redis-server"]
fn the_library_takes_up_a_rotated_password() {
    let redis = crate::common::Redis::start();
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("password");
    let rotate_to = |password: &str| {
        fs::write(&file, password).unwrap();
        redis.ask::<()>(&format!("ACL SETUSER weirgate on ~* +@all resetpass >{password}"));
        redis.ask::<()>("CLIENT KILL USER weirgate");
    };
    rotate_to("first");
    let builder = weirgate::RateLimiter::builder().limit("site", "1M/h").set("store.url", &redis.url());
    let builder = builder.set("store.prefix", "t:").set("store.user", "weirgate");
    let _limiter = builder.set("store.password_file", file.to_str().unwrap()).build().unwrap();
    rotate_to("second");
    eventually("it has logged in again", || redis.ask::<String>("CLIENT LIST").contains("user=weirgate"));
}

#[test]
fn replay_lists_the_networks_that_sent_most() {
    let line = |ip: String| format!("{ip} - - [04/Mar/2026:10:00:00 +0000] \"GET / HTTP/1.1\" 200 5\n");
    let spread = (0..60).map(|number| format!("203.0.113.{}", number % 20));
    let log: String = spread.chain((0..40).map(|number| format!("10.{number}.0.1"))).map(line).collect();
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("log"), log).unwrap();
    let replay = |flags: &[&str]| {
        let output = weirgate().current_dir(&folder).args(["replay", "--limit", "2/h"]).args(flags).arg("log").output();
        String::from_utf8(output.unwrap().stdout).unwrap()
    };
    let first = |flag| serde_json::from_str::<Json>(&replay(&["--json", flag])).unwrap()["networks"]["busiest"].clone();
    assert_eq!(first("--by-network")[0], json!({ "network": "203.0.113.0/24", "requests": 60, "refused": 20 }));
    assert_eq!(first("--by-network=8")[1], json!({ "network": "10.0.0.0/8", "requests": 40, "refused": 0 }));
    assert!(replay(&["--by-network"]).contains("60 (60.0%)") && !replay(&[]).contains("networks"));
}

#[test]
fn help_lists_the_limiters_commands_without_a_server() {
    let output = weirgate().args(["admin", "help"]).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && text.contains("RL.BLOCK network duration [reason]\n") && !text.contains("ZADD"));
}
