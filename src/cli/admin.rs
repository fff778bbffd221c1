//! `weirgate admin`.

use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::time::Duration;

use redis::Value;

use super::Error;
use super::flags::PolicyFlags;
use crate::admin::client::Client;
use crate::admin::{format, limiter_help};
use crate::config::AdminAccess;

/// Where a running weirgate's admin port is. Its password comes from the file or the environment, never from a flag
/// that other users could see.
#[derive(clap::Args)]
pub(super) struct PortFlags {
    /// The running weirgate's settings file, for the admin port's address, password and certificate
    #[arg(short, long, env = "WEIRGATE_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The admin port [default: 127.0.0.1:6380]
    #[arg(long, value_name = "ADDRESS")]
    admin: Option<String>,
}

impl PortFlags {
    pub fn access(&self) -> Result<AdminAccess, Error> {
        let mut sources = PolicyFlags::of_file(self.config.clone()).sources();
        sources.flags.extend(self.admin.clone().map(|address| ("admin.listen".into(), address)));
        Ok(AdminAccess::load(&sources)?)
    }
}

/// With no `timeout`, a call waits for as long as its command takes.
pub(super) fn connect(access: &AdminAccess, timeout: Option<Duration>) -> Result<Client, String> {
    let AdminAccess { address, password, cert_file } = access;
    Client::connect(address, password.as_ref().map(|secret| secret.expose()), cert_file.as_deref(), timeout)
        .map_err(|error| format!("cannot use the admin port at {address}: {error}"))
}

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    port: PortFlags,
    /// Print the reply bare, as into a pipe
    #[arg(long, conflicts_with = "no_raw")]
    raw: bool,
    /// Print the reply with types and quotes, as on a terminal
    #[arg(long)]
    no_raw: bool,
    /// The command and its arguments, such as ZCARD rate:api:203.0.113.7; `help` lists the RL. commands
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    command: Vec<OsString>,
}

pub(super) fn run(args: &Args) -> Result<(), Error> {
    let words: Vec<_> = args.command.iter().map(|word| word.as_encoded_bytes()).collect();
    // Such a flag would be sent as an argument, and the command would go to the default port.
    let is_flag =
        |word: &&&[u8]| matches!(word.split(|&byte| byte == b'=').next(), Some(b"--admin" | b"--config" | b"-c"));
    if let Some(flag) = words.iter().find(is_flag) {
        return Err(Error::Usage(format!("{} must come before the command", flag.escape_ascii())));
    }
    if words[0].eq_ignore_ascii_case(b"help") {
        return Ok(write!(io::stdout(), "{}", limiter_help())?);
    }
    let mut client = connect(&args.port.access()?, None).map_err(Error::Failed)?;
    let reply = client.call(&words).map_err(|error| Error::Failed(format!("no reply: {error}")))?;
    if let Value::ServerError(_) = reply {
        return Err(Error::Failed(format::as_text(&reply)));
    }
    let mut out = io::stdout().lock();
    // In RESP2 nothing marks these replies as text for people.
    let is_text = matches!(&words.join(&b' ').to_ascii_lowercase()[..], b"client list" | b"client info")
        || words[0].eq_ignore_ascii_case(b"info");
    if args.raw || !(args.no_raw || out.is_terminal()) {
        out.write_all(&format::for_pipe(&reply))?;
    } else {
        out.write_all(if is_text { format::as_text(&reply) } else { format::for_terminal(&reply) }.as_bytes())?;
    }
    Ok(writeln!(out)?)
}
