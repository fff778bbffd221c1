//! The `RL.` commands with which a worker spends quota. They are no operator's edits, so they cause no message.

use std::sync::LazyLock;

use super::target::{check_name, place_of_policy};
use crate::admin::protocol::{Args, Error, Reply, Result, excerpt, is, parser};
use crate::admin::state::Run::Batched;
use crate::admin::state::{Command, Flags, Keys, Session, Started, later, row};
use crate::engine::take::{Answer, Take, Taken};
use crate::policy::{Policies, Span};
use crate::telemetry::Throttle;
use crate::zset::{EntryId, MAX_WEIGHT, Weight};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    row("rl.take", -3, Keys::None, Flags::BLOCK,
        ["policy client [cost] [PLAN name] [WAIT ms]", "Spends a client's quota, if it has enough."],
        Batched(take)),
    row("rl.settle", 5, Keys::None, Flags::WRITE,
        ["policy client id cost", "Ends a take's work, and corrects its cost."],
        Batched(settle)),
];

const LONGEST_WAIT: Span = Span::from_secs(24 * 3600);

fn up_to(most: u64, argument: &[u8]) -> Option<u64> {
    parser::integer(argument)?.try_into().ok().filter(|number| *number <= most)
}

fn cost(argument: &[u8]) -> Result<Weight> {
    up_to(MAX_WEIGHT, argument).ok_or("ERR the cost must be a whole number from 0 to 2^53".into())
}

/// What follows the client.
struct Options<'a> {
    cost: Weight,
    plan: Option<&'a [u8]>,
    wait: Span,
}

impl<'a> Options<'a> {
    fn read(mut args: Args<'a>) -> Result<Self> {
        let mut options = Self { cost: 1, plan: None, wait: Span::ZERO };
        if let [first, rest @ ..] = args
            && !is(first, "plan")
            && !is(first, "wait")
        {
            options.cost = cost(first)?;
            args = rest;
        }
        for pair in args.chunks(2) {
            match *pair {
                [option, name] if is(option, "plan") => options.plan = Some(name),
                [option, millis] if is(option, "wait") => {
                    let millis = up_to(LONGEST_WAIT.millis(), millis);
                    options.wait = Span::from_millis(millis.ok_or("ERR WAIT takes whole milliseconds, up to a day")?);
                }
                _ => return Err(Error::SYNTAX),
            }
        }
        Ok(options)
    }
}

fn take(session: &mut Session, args: Args) -> Result<Option<Started>> {
    let rules = session.server.limiter.rules();
    let index = place_of_policy(&rules.policies, args[0])?;
    let policy = &rules.policies.all()[index];
    let log = check_name(session, &rules.policies, policy, args[1])?;
    let Options { cost, plan, wait } = Options::read(&args[2..])?;
    let tier = plan.map(|plan| policy.tier_of_name(policy.client_in(&log), known_plan(&rules.policies, plan)));
    let take = Take { rules, index, log, tier, cost, wait };
    if session.server.takes.is_quick(&take) {
        session.gathered_takes.push(take);
        return Ok(None);
    }
    let server = session.server.clone();
    let reply = later(session, async move |reply| write(reply, server.takes.take(take).await))?;
    Ok(Some(Started { reply, may_block: cost > 0 && !wait.is_zero() }))
}

/// Decides the takes that the session has gathered, and writes their replies.
pub fn answer_gathered(session: &mut Session, reply: &mut Reply) {
    if session.gathered_takes.is_empty() {
        return;
    }
    reply.begin();
    let answer = |taken| write(reply, taken).unwrap_or_else(|error| reply.error(&error));
    session.server.takes.take_at_once(&session.gathered_takes, answer);
    session.gathered_takes.clear();
}

/// A plan that no tier of any policy names has the base limits, as for a request. It may be a typing error.
fn known_plan<'a>(policies: &Policies, plan: &'a [u8]) -> Option<&'a str> {
    static WARNING: LazyLock<Throttle> = LazyLock::new(Throttle::default);
    let known = str::from_utf8(plan).ok().filter(|plan| policies.names_plan(plan));
    if known.is_none() && WARNING.is_due() {
        tracing::warn!("no tier names the plan '{}', which a take gave, so it has the base limits", excerpt(plan));
    }
    known
}

fn write(reply: &mut Reply, taken: std::result::Result<Taken, &str>) -> Result {
    let Taken { answer, remaining } = taken.map_err(|reason| format!("ERR {reason}"))?;
    let (is_allowed, retry_after) = match answer {
        Answer::Admitted(_) | Answer::WouldPass => (true, 0),
        Answer::RetryAfter(millis) => (false, millis as i64),
        Answer::Never => (false, -1),
    };
    reply.array(4);
    reply.integer(is_allowed.into());
    reply.integer(remaining.map_or(-1, |remaining| remaining as i64));
    reply.integer(retry_after);
    match answer {
        Answer::Admitted(id) => reply.bulk(id.text()),
        _ => reply.null(),
    }
    Ok(())
}

fn settle(session: &mut Session, args: Args) -> Result<Option<Started>> {
    let rules = session.server.limiter.rules();
    let index = place_of_policy(&rules.policies, args[0])?;
    let log = check_name(session, &rules.policies, &rules.policies.all()[index], args[1])?;
    let id = EntryId::parse(args[2]).filter(|id| id.is_take()).ok_or("ERR that is not an id that RL.TAKE gave")?;
    let cost = cost(args[3])?;
    let server = session.server.clone();
    let reply = later(session, async move |reply| {
        reply.integer(server.takes.settle(&rules.policies.all()[index], &log, id, cost).await.into());
        Ok(())
    })?;
    Ok(Some(Started { reply, may_block: false }))
}
