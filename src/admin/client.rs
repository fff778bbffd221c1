//! A blocking client of the admin port, for the subcommands that talk to a running weirgate.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::time::Duration;

pub use redis::Value;
use socket2::{SockAddr, Socket, Type};

use crate::net::{Address, pinned_tls};

const TIME_TO_CONNECT: Duration = Duration::from_secs(5);

trait Channel: Read + Write + Send {}

impl<T: Read + Write + Send> Channel for T {}

pub struct Client {
    channel: Box<dyn Channel>,
    parser: redis::Parser,
}

impl Client {
    /// `cert_file` is the certificate that a TLS port must present. `timeout` bounds each later wait.
    pub fn connect(
        address: &Address,
        password: Option<&str>,
        cert_file: Option<&Path>,
        timeout: Option<Duration>,
    ) -> io::Result<Self> {
        let target = match address {
            Address::Unix(path) => SockAddr::unix(path)?,
            Address::Tcp(address) => {
                // A port that listens on every address is reached on loopback.
                let ip: IpAddr = match address.ip() {
                    IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
                    IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
                    ip => ip,
                };
                SocketAddr::new(ip, address.port()).into()
            }
        };
        let socket = Socket::new(target.domain(), Type::STREAM, None)?;
        socket.connect_timeout(&target, TIME_TO_CONNECT)?;
        socket.set_read_timeout(timeout)?;
        let channel: Box<dyn Channel> = match cert_file {
            Some(file) => Box::new(rustls::StreamOwned::new(pinned_tls(file)?, socket)),
            None => Box::new(socket),
        };
        let mut client = Self { channel, parser: redis::Parser::new() };
        match password.map(|password| client.call(&["AUTH", "default", password])).transpose()? {
            Some(refusal @ Value::ServerError(_)) => Err(io::Error::other(as_text(&refusal))),
            _ => Ok(client),
        }
    }

    /// An error reply is a [`Value::ServerError`]; `Err` is a failure of the connection.
    pub fn call(&mut self, words: &[impl AsRef<[u8]>]) -> io::Result<Value> {
        let mut command = redis::Cmd::new();
        words.iter().for_each(|word| _ = command.arg(word.as_ref()));
        self.channel.write_all(&command.get_packed_command())?;
        self.parser.parse_value(&mut self.channel).map_err(io::Error::other)
    }
}

/// As `redis-cli` prints a reply on a terminal, without the last line break.
pub fn for_terminal(value: &Value) -> String {
    match value {
        Value::Nil => "(nil)".into(),
        Value::Int(number) => format!("(integer) {number}"),
        Value::Double(number) => format!("(double) {number}"),
        Value::BulkString(bytes) => format!("\"{}\"", bytes.escape_ascii()).replace("\\'", "'"),
        Value::ServerError(_) => format!("(error) {}", as_text(value)),
        Value::Array(items) | Value::Set(items) if items.is_empty() => "(empty array)".into(),
        Value::Array(items) | Value::Set(items) => numbered(items.iter().map(for_terminal), ')'),
        Value::Map(pairs) => {
            numbered(pairs.iter().map(|(key, value)| format!("{} => {}", for_terminal(key), for_terminal(value))), '#')
        }
        _ => as_text(value),
    }
}

fn numbered(items: impl ExactSizeIterator<Item = String>, mark: char) -> String {
    let width = items.len().to_string().len();
    let indent = format!("\n{:1$}", "", width + 2);
    let lines =
        items.enumerate().map(|(index, item)| format!("{:>width$}{mark} {}", index + 1, item.replace('\n', &indent)));
    lines.collect::<Vec<_>>().join("\n")
}

/// Unquoted, but with no control character that could command a terminal.
pub fn as_text(value: &Value) -> String {
    let text = String::from_utf8_lossy(&for_pipe(value)).replace("\r\n", "\n");
    text.replace(|character: char| character.is_control() && character != '\n', "\u{fffd}")
}

/// As `redis-cli` prints a reply into a pipe, without the last line break.
pub fn for_pipe(value: &Value) -> Vec<u8> {
    let lines = |values: &mut dyn Iterator<Item = &Value>| values.map(for_pipe).collect::<Vec<_>>().join(&b'\n');
    match value {
        Value::Okay => b"OK".into(),
        Value::Int(number) => number.to_string().into(),
        Value::Double(number) => number.to_string().into(),
        Value::Boolean(value) => format!("({value})").into(),
        Value::BulkString(bytes) => bytes.clone(),
        Value::SimpleString(text) | Value::VerbatimString { text, .. } => text.clone().into(),
        Value::ServerError(error) => format!("{} {}", error.code(), error.details().unwrap_or_default()).into(),
        Value::Array(items) | Value::Set(items) => lines(&mut items.iter()),
        Value::Map(pairs) => lines(&mut pairs.iter().flat_map(|(key, value)| [key, value])),
        _ => Vec::new(),
    }
}
