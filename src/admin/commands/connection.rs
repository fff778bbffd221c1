//! Commands about the connection itself.

use std::cell::RefCell;
use std::time::SystemTime;

use crate::admin::args::{self, Args, is, one_of};
use crate::admin::dispatch::Call;
use crate::admin::error::{Error, Result, excerpt};
use crate::admin::resp::{Protocol, Reply, parser};
use crate::admin::session::Session;
use crate::admin::{REDIS_VERSION, transaction};

pub fn ping(call: &mut Call, args: Args) -> Result {
    match args {
        [] => call.reply.status("PONG"),
        [message] => call.reply.bulk(message),
        _ => return Err(Error::arity("ping")),
    }
    Ok(())
}

/// The limiter's time, by which logs are scored. Its clock counts milliseconds; the wall clock adds the rest.
pub fn time(call: &mut Call, _: Args) -> Result {
    let millis = call.server.keyspace.clock().now();
    let wall = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_micros() as u64);
    let micros = wall.clamp(millis.saturating_mul(1000), millis.saturating_mul(1000).saturating_add(999));
    call.reply.array(2);
    call.reply.bulk((micros / 1_000_000).to_string());
    call.reply.bulk((micros % 1_000_000).to_string());
    Ok(())
}

pub fn select(call: &mut Call, args: Args) -> Result {
    args::database(args[0]).map(|()| call.reply.ok())
}

pub fn auth(session: &mut Session, args: Args, reply: &mut Reply) -> Result {
    match args {
        [_] if !session.server.needs_password() => Err("ERR AUTH <password> called without any password configured \
            for the default user. Are you sure your configuration is correct?"
            .into()),
        [password] => session.authenticate(b"default", password),
        [user, password] => session.authenticate(user, password),
        _ => Err(Error::SYNTAX),
    }
    .map(|()| reply.ok())
}

pub fn hello(session: &mut Session, args: Args, reply: &mut Reply) -> Result {
    let protocol = match args.first().map(|version| parser::integer(version)) {
        None => reply.protocol,
        Some(Some(2)) => Protocol::Resp2,
        Some(Some(3)) => Protocol::Resp3,
        Some(Some(_)) => return Err("NOPROTO unsupported protocol version".into()),
        Some(None) => return Err("ERR Protocol version is not an integer or out of range".into()),
    };
    let (mut options, mut credentials, mut name) = (args.get(1..).unwrap_or_default(), None, None);
    while let [option, rest @ ..] = options {
        match rest {
            [user, password, rest @ ..] if is(option, "auth") => {
                (credentials, options) = (Some((user, password)), rest)
            }
            [given, rest @ ..] if is(option, "setname") => {
                (name, options) = (Some(label("Client names", given)?), rest)
            }
            _ => return Err(format!("ERR Syntax error in HELLO option '{}'", excerpt(option)).into()),
        }
    }
    if let Some((user, password)) = credentials {
        session.authenticate(user, password)?;
    }
    if !session.is_authenticated {
        return Err("NOAUTH HELLO must be called with the client already authenticated, otherwise the HELLO <proto> \
            AUTH <user> <pass> option can be used to authenticate the client and select the RESP protocol version at \
            the same time"
            .into());
    }
    if let Some(name) = name {
        session.client.name.replace(name);
    }
    reply.protocol = protocol;
    session.client.protocol.set(protocol);
    reply.map(7);
    ["server", "redis", "version", REDIS_VERSION, "proto"].iter().for_each(|text| reply.bulk(text));
    reply.count(protocol as usize);
    reply.bulk("id");
    reply.count(session.client.id);
    ["mode", "standalone", "role", "master", "modules"].iter().for_each(|text| reply.bulk(text));
    reply.array(0);
    Ok(())
}

pub fn quit(session: &mut Session, _: Args, reply: &mut Reply) -> Result {
    session.has_quit = true;
    reply.ok();
    Ok(())
}

pub fn reset(session: &mut Session, _: Args, reply: &mut Reply) -> Result {
    transaction::abandon(session);
    session.is_authenticated = !session.server.needs_password();
    session.client.name.take();
    reply.protocol = Protocol::Resp2;
    session.client.protocol.set(reply.protocol);
    reply.status("RESET");
    Ok(())
}

/// A value for `CLIENT LIST`, whose fields are parted by spaces.
fn label(what: &str, value: &[u8]) -> Result<String> {
    if !value.iter().all(u8::is_ascii_graphic) {
        Err(format!("ERR {what} cannot contain spaces, newlines or special characters.").into())
    } else if value.len() > 1024 {
        Err(format!("ERR {what} cannot be longer than 1024 bytes.").into())
    } else {
        Ok(String::from_utf8_lossy(value).into_owned())
    }
}

pub fn client_id(session: &mut Session, _: Args, reply: &mut Reply) -> Result {
    reply.count(session.client.id);
    Ok(())
}

pub fn set_name(session: &mut Session, args: Args, reply: &mut Reply) -> Result {
    session.client.name.replace(label("Client names", args[0])?);
    reply.ok();
    Ok(())
}

pub fn get_name(session: &mut Session, _: Args, reply: &mut Reply) -> Result {
    let name = session.client.name.borrow();
    if name.is_empty() {
        reply.null()
    } else {
        reply.bulk(&*name)
    }
    Ok(())
}

pub fn set_info(session: &mut Session, args: Args, reply: &mut Reply) -> Result {
    let (client, attribute) = (&session.client, excerpt(args[0]));
    let field: &RefCell<String> =
        one_of(args[0], &[("lib-name", &client.library), ("lib-ver", &client.library_version)])
            .ok_or_else(|| format!("ERR Unrecognized option '{attribute}'"))?;
    field.replace(label(&attribute, args[1])?);
    reply.ok();
    Ok(())
}

pub fn client_info(session: &mut Session, _: Args, reply: &mut Reply) -> Result {
    reply.verbatim(&session.client.to_string());
    Ok(())
}

pub fn client_list(session: &mut Session, args: Args, reply: &mut Reply) -> Result {
    let clients = session.server.clients.borrow();
    let listed: Vec<_> = match args {
        [] => clients.values().collect(),
        [option, kind] if is(option, "type") => {
            let kinds = [("normal", true), ("master", false), ("replica", false), ("slave", false), ("pubsub", false)];
            let is_ours = one_of(kind, &kinds).ok_or_else(|| format!("ERR Unknown client type '{}'", excerpt(kind)))?;
            clients.values().filter(|_| is_ours).collect()
        }
        [option, ids @ ..] if is(option, "id") && !ids.is_empty() => {
            let ids: Option<std::collections::BTreeSet<_>> = ids.iter().map(|id| parser::integer(id)).collect();
            ids.ok_or("ERR Invalid client ID")?.iter().filter_map(|id| clients.get(&(*id as usize))).collect()
        }
        _ => return Err(Error::SYNTAX),
    };
    reply.verbatim(&listed.iter().map(ToString::to_string).collect::<String>());
    Ok(())
}
