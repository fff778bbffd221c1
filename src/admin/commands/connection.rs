//! Commands about the connection itself.

use std::collections::BTreeSet;

use crate::admin::protocol::{Args, Error, Protocol, Result, args, excerpt, is, one_of, parser};
use crate::admin::state::Run::{OnKeys, OnSession};
use crate::admin::state::{Call, Command, Flags, Keys, REDIS_VERSION, SessionCall, State, container, help, row};

const ALWAYS: Flags = Flags::NO_AUTH.and(Flags::NO_QUEUE);

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    row("hello", -1, Keys::None, Flags::NO_AUTH,
        ["[protover [AUTH username password] [SETNAME name]]", "Chooses RESP2 or RESP3."],
        OnSession(hello)),
    row("auth", -2, Keys::None, Flags::NO_AUTH, ["[username] password", "Gives the password."], OnSession(auth)),
    row("ping", -1, Keys::None, Flags::NONE, ["[message]", "Answers PONG, or the message."], OnKeys(ping)),
    row("echo", 2, Keys::None, Flags::NONE, ["message", "Answers the message."], OnKeys(ping)),
    row("quit", -1, Keys::None, ALWAYS, ["", "Closes the connection."], OnSession(quit)),
    row("reset", 1, Keys::None, ALWAYS, ["", "Makes the connection as new."], OnSession(reset)),
    row("select", 2, Keys::None, Flags::NONE, ["index", "Accepts 0, the only database."], OnKeys(select)),
    container("client", "Names and lists connections."),
    help("client|help"),
    row("client|id", 2, Keys::None, Flags::NONE, ["", "Gives this connection's id."], OnSession(client_id)),
    row("client|setname", 3, Keys::None, Flags::NONE, ["name", "Names this connection."], OnSession(set_name)),
    row("client|getname", 2, Keys::None, Flags::NONE, ["", "Gives that name."], OnSession(get_name)),
    row("client|setinfo", 4, Keys::None, Flags::NONE,
        ["(LIB-NAME name | LIB-VER version)", "Notes the client library."],
        OnSession(set_info)),
    row("client|info", 2, Keys::None, Flags::NONE, ["", "Describes this connection."], OnSession(client_info)),
    row("client|list", -2, Keys::None, Flags::NONE,
        ["[TYPE type | ID id...]", "Describes all connections."],
        OnSession(client_list)),
];

fn ping(call: &mut Call, args: Args) -> Result {
    match args {
        [] => call.reply.status("PONG"),
        [message] => call.reply.bulk(message),
        _ => return Err(Error::arity("ping")),
    }
    Ok(())
}

fn select(call: &mut Call, args: Args) -> Result {
    args::database(args[0]).map(|()| call.reply.ok())
}

fn auth(call: &mut SessionCall, args: Args) -> Result {
    match args {
        [_] if !call.session.server.needs_password() => {
            Err("ERR AUTH <password> called without any password configured \
            for the default user. Are you sure your configuration is correct?"
                .into())
        }
        [password] => call.session.authenticate(b"default", password),
        [user, password] => call.session.authenticate(user, password),
        _ => Err(Error::SYNTAX),
    }
    .map(|()| call.reply.ok())
}

fn hello(call: &mut SessionCall, args: Args) -> Result {
    let protocol = match args.first().map(|version| parser::integer(version)) {
        None => call.reply.protocol,
        Some(Some(2)) => Protocol::Resp2,
        Some(Some(3)) => Protocol::Resp3,
        Some(Some(_)) => return Err("NOPROTO unsupported protocol version".into()),
        Some(None) => return Err("ERR Protocol version is not an integer or out of range".into()),
    };
    let mut options = args.get(1..).unwrap_or_default();
    let mut credentials = None;
    let mut name = None;
    while let [option, rest @ ..] = options {
        match rest {
            [user, password, rest @ ..] if is(option, "auth") => {
                credentials = Some((user, password));
                options = rest;
            }
            [given, rest @ ..] if is(option, "setname") => {
                name = Some(label("Client names", given)?);
                options = rest;
            }
            _ => return Err(format!("ERR Syntax error in HELLO option '{}'", excerpt(option)).into()),
        }
    }
    if let Some((user, password)) = credentials {
        call.session.authenticate(user, password)?;
    }
    if !call.session.is_authenticated() {
        return Err("NOAUTH HELLO must be called with the client already authenticated, otherwise the HELLO <proto> \
            AUTH <user> <pass> option can be used to authenticate the client and select the RESP protocol version at \
            the same time"
            .into());
    }
    if let Some(name) = name {
        call.session.client.name.replace(name);
    }
    call.reply.protocol = protocol;
    call.session.client.protocol.set(protocol);
    call.reply.map(7);
    ["server", "redis", "version", REDIS_VERSION, "proto"].iter().for_each(|text| call.reply.bulk(text));
    call.reply.count(protocol as usize);
    call.reply.bulk("id");
    call.reply.count(call.session.client.id);
    ["mode", "standalone", "role", "master", "modules"].iter().for_each(|text| call.reply.bulk(text));
    call.reply.array(0);
    Ok(())
}

fn quit(call: &mut SessionCall, _: Args) -> Result {
    call.session.state = State::Closing { was_authenticated: call.session.is_authenticated() };
    call.reply.ok();
    Ok(())
}

fn reset(call: &mut SessionCall, _: Args) -> Result {
    call.session.watch = None;
    call.session.state = State::initial(&call.session.server);
    call.session.client.name.take();
    call.reply.protocol = Protocol::Resp2;
    call.session.client.protocol.set(call.reply.protocol);
    call.reply.status("RESET");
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

fn client_id(call: &mut SessionCall, _: Args) -> Result {
    call.reply.count(call.session.client.id);
    Ok(())
}

fn set_name(call: &mut SessionCall, args: Args) -> Result {
    call.session.client.name.replace(label("Client names", args[0])?);
    call.reply.ok();
    Ok(())
}

fn get_name(call: &mut SessionCall, _: Args) -> Result {
    match call.session.client.name.borrow().as_str() {
        "" => call.reply.null(),
        name => call.reply.bulk(name),
    }
    Ok(())
}

fn set_info(call: &mut SessionCall, args: Args) -> Result {
    let client = &call.session.client;
    let attribute = excerpt(args[0]);
    let field = one_of(args[0], &[("lib-name", &client.library), ("lib-ver", &client.library_version)])
        .ok_or_else(|| format!("ERR Unrecognized option '{attribute}'"))?;
    field.replace(label(&attribute, args[1])?);
    call.reply.ok();
    Ok(())
}

fn client_info(call: &mut SessionCall, _: Args) -> Result {
    call.reply.verbatim(&call.session.client.to_string());
    Ok(())
}

fn client_list(call: &mut SessionCall, args: Args) -> Result {
    let clients = call.session.server.clients.by_id.borrow();
    let listed: Vec<_> = match args {
        [] => clients.values().collect(),
        [option, kind] if is(option, "type") => {
            let kinds = [("normal", true), ("master", false), ("replica", false), ("slave", false), ("pubsub", false)];
            let is_ours = one_of(kind, &kinds).ok_or_else(|| format!("ERR Unknown client type '{}'", excerpt(kind)))?;
            clients.values().filter(|_| is_ours).collect()
        }
        [option, ids @ ..] if is(option, "id") && !ids.is_empty() => {
            let ids: Option<BTreeSet<_>> = ids.iter().map(|id| parser::integer(id)).collect();
            ids.ok_or("ERR Invalid client ID")?.iter().filter_map(|id| clients.get(&(*id as usize))).collect()
        }
        _ => return Err(Error::SYNTAX),
    };
    call.reply.verbatim(&listed.iter().map(ToString::to_string).collect::<String>());
    Ok(())
}
