//! Settings as people write them.

use weirgate::config::{Sources, warnings};
use weirgate::policy::{Limits, Span};

use crate::{load, load_with};

fn pairs(pairs: &[(&str, &str)]) -> Vec<(String, String)> {
    pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect()
}

#[test]
fn every_format_and_way_of_saving_gives_the_same_settings() {
    let toml = "state_file = 'none'\nmax_memory = '64MiB'\n[policy.api]\nlimit = ['10/s', '1000/h']\ncount_status = [401, '5xx']
        match = { method = 'GET', header = { X-A = true } }\n[[policy.api.tier]]\nanonymous = true\nlimit = '1/min'\n";
    let yaml = "state_file: none\nmax_memory: 64 Mi\npolicy:\n  api:\n    limit: [1k per hour, 10 req/sec]\n    count_status:\n    - 401\n    - 5XX
    match: {method: get, header: {X-A: true}}\n    tier:\n    - anonymous: true\n      limit: 1/60s\n";
    let json = r#"{"$schema": "s.json", "state_file": "None", "max_memory": 67108864, "policy": {"api": {"limit": "1,000/h, 10/1s",
        "count_status": ["401", "5xx"], "match": [{"method": ["Get"], "header": {"X-A": true}}], "tier": {"anonymous": true, "limit": "1/m"}}}}"#;
    let expected = load(toml).listing().unwrap();
    for (name, text) in [("w.toml", toml), ("w.yaml", yaml), ("w.YML", yaml), ("w.json", json)] {
        for saved in [text.into(), format!("\u{feff}{}", text.replace('\n', "\r\n"))] {
            assert_eq!(load_with(name, &saved, Sources::default()).unwrap().listing().unwrap(), expected, "{name}");
        }
    }
}

#[test]
fn the_usual_spellings_of_rates_and_durations() {
    for (text, expected) in [
        ("100 per minute", "100/min"),
        ("5 / 10 Seconds", "5/10s"),
        ("10_000/day", "10000/d"),
        ("2/1.5h", "2/90min"),
        ("7 requests per week", "7/7d"),
        ("500M/30d; 2.5M per minute", "2500000/min, 500000000/30d"),
        ("1GB/h, 10 GiB/day", "1000000000/h, 10737418240/d"),
        ("1000G/day", "1000000000000/d"),
        ("1,000 per Month, 10k/calendar day, 50k/Calendar-Week", "10000/calendar day, 50000/calendar week, 1000/month"),
    ] {
        assert_eq!(text.parse::<Limits>().unwrap().to_string(), expected);
    }
    assert_eq!(
        ["1h30m", "90 minutes", "1 hour 30 min"].map(|text| text.parse::<Span>().unwrap().to_string()),
        ["90min"; 3]
    );
    for text in [
        "",
        "/",
        "5",
        "5/",
        "1,5/s",
        "1.000/s",
        "-1/s",
        "5/0s",
        "5/M",
        "5/2months",
        "5/calendar year",
        "5B/s",
        "5Mb/s",
        "1.000k/s",
        "2,5M/s",
        "5/10",
        "9007199254740993/s",
        "1/9999999d",
        "é/é",
    ] {
        assert!(text.parse::<Limits>().is_err(), "{text:?}");
    }
}

#[test]
fn flags_override_the_environment_which_overrides_the_file() {
    let environment = pairs(&[
        ("WEIRGATE_THREADS", "2"),
        ("WEIRGATE_LISTEN", "127.0.0.1:2"),
        ("WEIRGATE_ADMIN__PASSWORD", "007"),
        ("WEIRGATE_ADMIN__READ_ONLY", "true"),
        ("WEIRGATE_TRUSTED_PROXIES", "[10.0.0.0/8, \"::1\"]"),
        ("WEIRGATE_POLICY__API__LIMIT", "2/s"),
        ("WEIRGATE_PORT_8080_TCP", "tcp://10.0.0.1:8080"),
        ("KUBERNETES_SERVICE_HOST", "10.0.0.1"),
    ]);
    let sources = Sources { file: None, environment, flags: pairs(&[("listen", "127.0.0.1:3")]) };
    let config = load_with("w.toml", "threads = 1\nlisten = 1\npolicy.api.limit = ['1/s', '9/h']", sources).unwrap();
    let settings = &config.settings;
    assert_eq!(
        (settings.threads.unwrap().get(), settings.listen.as_ref().unwrap().to_string()),
        (2, "127.0.0.1:3".into())
    );
    assert_eq!((settings.admin.password.as_ref().unwrap().expose(), settings.admin.read_only), ("007", true));
    assert_eq!(
        (config.forwarding.trusted_proxies.len(), config.policies.all()[0].limits.to_string()),
        (2, "2/s".into())
    );
    assert_eq!(settings.shutdown.delay.unwrap().to_string(), "5s");

    let sources = Sources { environment: pairs(&[("WEIRGATE_ADMIN__PASWORD", "hunter2")]), ..Sources::default() };
    let error = load_with("w.toml", "policy.api.limit = '1/s'", sources).err().unwrap().to_string();
    assert!(
        error.starts_with(
            "the environment (WEIRGATE_ADMIN__PASWORD): admin.pasword: unknown setting; did you mean `password`?"
        ),
        "{error}"
    );
}

#[test]
fn a_wrong_setting_names_the_file_the_key_and_the_cause_but_no_secret() {
    let policy = |line: &str| format!("[policy.api]\nlimit = '9/s'\n{line}");
    let top = |line: &str| format!("{line}\n{}", policy(""));
    for (name, text, expected) in [
        ("w.toml", top("max-memory = '1GiB'"), "max-memory: unknown setting; did you mean `max_memory`?"),
        ("w.toml", top("max_memory = 256"), "max_memory: expected at least"),
        ("w.toml", top("threads = 'many'"), "threads: expected a whole number above zero"),
        ("w.toml", top("admin.listen = '0.0.0.0:6380'"), "admin.listen: other machines can reach"),
        ("w.toml", top("admin.password = 1234"), "admin.password: expected text in quotes"),
        ("w.toml", top("admin.password = hunter2"), "line 1, column 18"),
        ("w.toml", top("admin = 'hunter2'"), "admin: expected a table"),
        ("w.toml", top("listen = “a”"), "curly quote"),
        ("w.toml", top("upstream = 'http://me:hunter2@a'"), "upstream: an upstream takes no user"),
        ("w.toml", top("upstream = 'http://a/api'"), "has a path"),
        ("w.toml", top("upstream = 'localhost:8080'"), "own `listen`"),
        ("w.toml", top("quota_headers = ['x-rate-limit']"), "did you mean `x-ratelimit`?"),
        ("w.toml", policy("trusted_proxies = []"), "goes above the first [section]"),
        ("w.toml", policy("match = { pth = '/' }"), "policy.api.match.pth: unknown setting; did you mean `path`?"),
        (
            "w.toml",
            policy("match.path = '/users/:id'"),
            "policy.api.match.path: in the path \"/users/:id\", write `{id}`",
        ),
        ("w.toml", policy("match.method = 'PSOT'"), "did you mean `POST`?"),
        ("w.toml", policy("key = 'heder:X'"), "did you mean `header:NAME`?"),
        ("w.toml", policy("key = 'path:id'"), "policy.api.key: every path in `match` must have a `{id}`"),
        ("w.toml", policy("cost = 10"), "policy.api.cost: a cost of 10 can never fit a limit of 9"),
        ("w.toml", policy("ban = 60"), "policy.api.ban: \"60\" needs a unit"),
        ("w.toml", policy("tier = [{ limit = '1/s' }]"), "policy.api.tier.0.limit: a tier needs"),
        ("w.toml", "policy.api.limit = '10r/s'".into(), "for `rate` alone write \"10/s\"; for `burst=B`"),
        ("w.toml", "policy.API.limit = '1/s'".into(), "policy.API: a policy's name"),
        (
            "w.toml",
            "mode = 'decide'\ntrusted_proxies = '::1'\npolicy.a.concurrent = 1".into(),
            "policy.a.concurrent: it needs the response",
        ),
        ("w.toml", String::new(), "policy: at least one is required"),
        ("w.yaml", "policy:\n  a: {limit: 1/s}\n  a: {limit: 2/s}".into(), "duplicate"),
        ("w.yaml", "admin:\n  password: [hunter2\n".into(), "line"),
        ("w.json", r#"{"policy": {"a": {"limit": "1/s"}, "a": {"limit": "2/s"}}}"#.into(), "duplicate key \"a\""),
        ("w.json", "[".repeat(100_000), "recursion limit"),
        ("w.yaml", "[".repeat(100_000), ""),
        ("w.toml", format!("a = {}", "[".repeat(100_000)), ""),
        ("w.yaml", "exempt:\n  path:\npolicy: {a: {limit: 1/s}}".into(), "exempt.path: it has no value"),
        ("w.yaml", "listen:\u{a0}80\nthreads: 1".into(), "line 1 has a no-break space"),
        ("w.toml", top("listen = 9464"), "listen: it is the same address as `metrics.listen`"),
        ("w.toml", top("log.access = 'stderr'"), "log.access: standard error is for messages"),
        ("w.toml", top("exempt = ['/healthz']"), "expected a matcher such as { path"),
        ("w.ini", String::new(), "must end in .toml"),
    ] {
        let error =
            load_with(name, &text, Sources::default()).err().unwrap_or_else(|| panic!("accepted {text}")).to_string();
        assert!(
            error.contains(&format!("{name}: ")) && error.contains(expected) && !error.contains("hunter2"),
            "{error}"
        );
    }
}

#[test]
fn policies_that_cannot_work_as_meant_get_a_warning() {
    let warned = |text: &str| warnings(&load(text)).concat();
    let keyed = "policy.api = { match.path = '/api/x/**', key = 'bearer', limit = '1/s' }\n";
    assert!(warned(keyed).contains("inventing values of bearer"));
    assert!(warned(&format!("{keyed}policy.ip = {{ match.path = '/other', limit = '1/s' }}")).contains("inventing"));
    assert_eq!(warned(&format!("{keyed}policy.ip = {{ match.path = '/api/**', limit = '1/s' }}")), "");
    assert!(warned(&format!("{keyed}exempt.path = '/*/x/**'")).contains("policy.api can never apply"));
    assert!(warned(&format!("{keyed}policy.no.deny = true")).contains("policy.no denies"));
}

#[test]
fn a_secret_file_may_have_blank_lines_but_no_space_beside_the_secret() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("secret");
    let read = |text: &str| {
        std::fs::write(&file, text).unwrap();
        let settings = format!("admin.password_file = {file:?}\npolicy.a.limit = '1/s'");
        let config = load_with("w.toml", &settings, Sources::default()).map_err(|error| error.to_string())?;
        Ok::<_, String>(config.settings.admin.password.unwrap().expose().to_owned())
    };
    for text in ["hunter 2", "hunter 2\n", "\u{feff}hunter 2\r\n\r\n", "\nhunter 2\n   \n"] {
        assert_eq!(read(text).unwrap(), "hunter 2", "{text:?}");
    }
    for text in ["hunter 2 \n", " hunter 2", "hunter 2\t\r\n", "hunter 2\u{a0}"] {
        let error = read(text).unwrap_err();
        assert!(
            error.contains("admin.password_file: the secret starts or ends") && !error.contains("hunter"),
            "{error}"
        );
    }
    assert!(read(" \n").unwrap_err().contains("empty"));
}

#[test]
fn an_accounts_file_without_keys_gets_a_warning() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("keys.csv");
    for (text, is_warned) in [("key,account\n", true), ("key,account\n,acme\n", true), ("key,account\nk,acme\n", false)]
    {
        std::fs::write(&file, text).unwrap();
        let config = load(&format!("accounts.file = {file:?}\npolicy.a = {{ key = 'account', limit = '1/s' }}"));
        assert_eq!(warnings(&config).concat().contains("no row has a key"), is_warned, "{text:?}");
    }
}
