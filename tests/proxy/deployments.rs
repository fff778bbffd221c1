//! What the platforms that weirgate runs on send it, and the files in examples/deploy.

use std::net::TcpListener;

use serde_json::Value;

use crate::common::{Gate, Origin, weirgate};

#[test]
fn ingress_nginx_describes_a_request_by_its_url_and_a_client_cannot_change_it() {
    let settings = "mode = 'decide'\ntrusted_proxies = '127.0.0.1'
        [policy.login]\nmatch = { host = 'a.example', path = '/login', method = 'POST' }\nlimit = '2/h'";
    let gate = Gate::start(settings, "");
    let status = |url: &str, own: &[&str]| {
        let url = format!("X-Original-URL: {url}");
        gate.status("GET /auth", &[&[&url, "X-Original-Method: POST"], own].concat())
    };
    let login = "https://a.example:8443/login?next=/";
    assert_eq!(
        [login, login, login, "https://a.example/", "http:///login"].map(|url| status(url, &[])),
        [200, 200, 429, 200, 200]
    );
    assert_eq!(status(login, &["X-Original-URI: /login?next=/", "X-Forwarded-Host: A.example"]), 429);
    for own in ["X-Forwarded-Uri: /", "X-Original-URI: /", "X-Original-URL: https://a.example/", "X-Forwarded-Host: b"]
    {
        assert_eq!(status(login, &[own]), 400, "{own}");
    }
    for host in ["a.example?", "a.example#", "a.example@b"] {
        assert_eq!(status(&format!("https://{host}/login"), &[]), 400, "{host}");
    }
}

#[test]
fn a_variable_may_separate_a_list_by_commas_or_spaces() {
    for list in ["10.0.0.0/8, 127.0.0.1", "10.0.0.0/8,127.0.0.1,", "10.0.0.0/8 127.0.0.1"] {
        let mut command = weirgate();
        command
            .env("WEIRGATE_TRUSTED_PROXIES", list)
            .env("WEIRGATE_CORS_ORIGINS", "https://a.example, https://b.example");
        let output = command.args(["check", "--upstream", "127.0.0.1:1", "--limit", "1/s"]).output().unwrap();
        let listing: toml::Table = String::from_utf8(output.stdout).unwrap().parse().unwrap();
        assert_eq!(["trusted_proxies", "cors_origins"].map(|key| listing[key].as_array().unwrap().len()), [2, 2]);
    }
}

#[test]
fn the_kubernetes_pod_is_ready_only_with_its_application() {
    let documents = include_str!("../../examples/deploy/kubernetes.yaml").split("\n---\n");
    let documents: Vec<Value> = documents.map(|text| serde_saphyr::from_str(text).unwrap()).collect();
    let settings = documents[0]["data"]["weirgate.toml"].as_str().unwrap();
    let pod = &documents[1]["spec"]["template"]["spec"];
    let probe = &pod["containers"][0]["readinessProbe"]["httpGet"];
    assert_eq!(probe["port"], pod["initContainers"][0]["ports"][0]["containerPort"]);
    let request = format!("GET {}", probe["path"].as_str().unwrap());
    let absent = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    assert_eq!(Gate::start(settings, &absent).status(&request, &[]), 502);
    let application = Origin::echo();
    let gate = Gate::start(settings, &application.address);
    assert_eq!((gate.status(&request, &[]), gate.keys().len()), (200, 0));
}

#[test]
fn every_image_has_a_version_and_the_binary_runs_on_the_debian_that_built_it() {
    let files =
        [include_str!("../../examples/deploy/kubernetes.yaml"), include_str!("../../examples/deploy/compose.yaml")];
    for image in files.iter().flat_map(|file| file.split(" image: ").skip(1)) {
        let image = image.split_whitespace().next().unwrap();
        assert!(image.split_once(':').is_some_and(|(_, tag)| tag.contains(char::is_numeric)), "{image}");
    }
    let dockerfile = include_str!("../../examples/deploy/Dockerfile");
    assert!(dockerfile.contains("-trixie AS build") && dockerfile.contains("/cc-debian13:"));
}
