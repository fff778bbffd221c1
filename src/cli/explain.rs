//! `weirgate explain`.

use std::io::{self, Write};
use std::net::IpAddr;
use std::sync::Arc;

use http::header::{HeaderMap, HeaderName, HeaderValue};
use http::{Method, Uri};
use percent_encoding::{CONTROLS, utf8_percent_encode};

use super::flags::PolicyFlags;
use super::{Error, explain_credentials};
use crate::config::{ConfigValue, Mode};
use crate::engine::{Request, Snapshot};
use crate::policy::{Body, Charge, Evaluation, Policy, Rejection, Sender, clean_headers};

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    policies: PolicyFlags,
    /// The request's method [default: GET, or POST with --data]
    #[arg(short = 'X', long, value_parser = |text: &str| text.to_ascii_uppercase().parse::<Method>())]
    method: Option<Method>,
    /// A header, as 'Name: value'; repeat it for several
    #[arg(short = 'H', long = "header", value_name = "HEADER", value_parser = parse_header)]
    headers: Vec<(HeaderName, HeaderValue)>,
    /// The address that the request comes from
    #[arg(long, default_value = "203.0.113.7")]
    ip: IpAddr,
    /// The request's body, for form: and json: keys
    #[arg(short, long, value_name = "BODY")]
    data: Option<String>,
    /// A path with any query, or a whole URL
    #[arg(value_parser = parse_target)]
    target: Uri,
}

fn parse_header(text: &str) -> Result<(HeaderName, HeaderValue), &'static str> {
    let parts =
        text.split_once(':').and_then(|(name, value)| Some((name.trim().parse().ok()?, value.trim().parse().ok()?)));
    parts.ok_or("expected 'Name: value'")
}

fn parse_target(text: &str) -> Result<Uri, &'static str> {
    let uri = utf8_percent_encode(text, const { &CONTROLS.add(b' ') }).to_string().parse::<Uri>().ok();
    uri.filter(|uri| uri.path().starts_with('/')).ok_or("expected a path that starts with a slash, or a URL")
}

pub(super) fn run(args: &Args) -> Result<(), Error> {
    let config = Arc::new(args.policies.load()?);
    let engine = Snapshot::offline(config.clone());
    let mut headers: HeaderMap = args.headers.iter().cloned().collect();
    let method = &args.method.clone().unwrap_or(if args.data.is_some() { Method::POST } else { Method::GET });
    let peer = args.ip.to_canonical();
    let Sender { ip, trusted, .. } = engine.identify(peer, false, &headers);
    if *config.settings.mode != Mode::Decide {
        clean_headers(&mut headers, &config.forwarding, trusted, true);
    }
    config.policies.credentials().account_headers.remove_from(&mut headers);
    let body = Body::Whole(args.data.as_deref().unwrap_or_default().as_bytes());

    let mut out = io::stdout().lock();
    let through = if ip == peer { String::new() } else { format!(", through the trusted proxy {peer}") };
    writeln!(out, "{method} {} from {ip}{through}\n", args.target.path())?;
    let request = Request { method, uri: &args.target, headers: &headers, ip };
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    runtime.block_on(explain_credentials::describe(&mut out, &engine, request, body))?;
    let outcomes = match runtime.block_on(engine.explain(request, body)) {
        Ok(outcomes) => outcomes,
        Err(rejection) => return Ok(writeln!(out, "{}", rejected(&rejection))?),
    };
    if let Some(Evaluation::Exempt(entry)) = outcomes.first() {
        return Ok(writeln!(out, "It is exempt, by entry {} of `exempt`: no policy applies.", entry + 1)?);
    }
    for (policy, outcome) in config.policies.all().iter().zip(&outcomes) {
        let shadow = if policy.shadow { " (shadow: it only counts and reports)" } else { "" };
        write!(out, "policy {}{shadow}: ", policy.name)?;
        match outcome {
            Evaluation::Exempt(_) | Evaluation::NoMatch => {
                writeln!(out, "does not apply: the request does not fit its `match`")?
            }
            Evaluation::Unless => writeln!(out, "does not apply: the request fits its `unless`")?,
            Evaluation::Skipped(source) => {
                writeln!(out, "does not apply: the request has no {source}, and on_missing_key is \"skip\"")?
            }
            Evaluation::Rejected(rejection) => writeln!(out, "{}", rejected(rejection))?,
            Evaluation::Charged(charge) => describe(&mut out, policy, charge)?,
            Evaluation::ChargedEach(charges) => {
                for (number, charge) in charges.iter().enumerate() {
                    if number > 0 {
                        write!(out, "policy {}{shadow}, for another client of the same request: ", policy.name)?;
                    }
                    describe(&mut out, policy, charge)?;
                }
            }
        }
    }
    Ok(())
}

fn rejected(rejection: &Rejection<'_>) -> String {
    let source = rejection.source.map(|source| format!(" ({source})")).unwrap_or_default();
    format!("answers {}: {}{source}", rejection.problem.status().as_u16(), rejection.problem)
}

fn describe(out: &mut impl Write, written: &Policy, charge: &Charge<'_>) -> io::Result<()> {
    let policy = &**charge.policy;
    let reason = match written.matchers.as_slice() {
        _ if !std::ptr::eq(written, policy) => "it is a CORS preflight, which is counted apart, by address",
        [only] if *only == Default::default() => "it has no `match`",
        _ => "the request fits its `match`",
    };
    writeln!(out, "applies: {reason}")?;
    let missing = if charge.client().split('|').any(|part| part.starts_with('@')) {
        "; the address stands in for what is missing"
    } else {
        ""
    };
    let tier = policy.tier(charge.tier).map(|tier| format!(" ({})", tier.name.escape_debug())).unwrap_or_default();
    let statuses = policy
        .count_status
        .as_ref()
        .map(|ranges| ranges.iter().map(ConfigValue::to_text).collect::<Vec<_>>().join(", "));
    let rows = [
        ("key", Some(format!("{}{missing}", policy.key.describe(", ")))),
        ("log", Some(String::from_utf8_lossy(&charge.log).into())),
        ("limit", Some(format!("{}{tier}", charge.limits()))),
        ("cost", Some(charge.cost.to_string())),
        ("actual_cost", policy.actual_cost.as_ref().map(ToString::to_string)),
        ("count_status", statuses),
        ("ban", policy.ban.map(|ban| ban.to_string())),
        ("concurrent", policy.concurrent.map(|most| most.to_string())),
        ("max_wait", (!policy.max_wait.is_zero()).then(|| policy.max_wait.to_string())),
    ];
    rows.iter()
        .filter_map(|(name, value)| Some((name, value.as_ref()?)))
        .try_for_each(|(name, value)| writeln!(out, "  {name:<13}{value}"))
}
