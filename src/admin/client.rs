//! A blocking client of the admin port, for the subcommands that talk to a running weirgate.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use redis::Value;
use socket2::{SockAddr, Socket, Type};

use super::protocol::format::as_text;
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
    pub fn call(&mut self, args: &[impl AsRef<[u8]>]) -> io::Result<Value> {
        let mut command = redis::Cmd::new();
        args.iter().for_each(|arg| _ = command.arg(arg.as_ref()));
        self.channel.write_all(&command.get_packed_command())?;
        self.parser.parse_value(&mut self.channel).map_err(|error| match error.kind() {
            redis::ErrorKind::Parse => {
                io::Error::other("the answer is not in the Redis protocol; if the port has `admin.tls`, pass --config")
            }
            _ => io::Error::other(error),
        })
    }
}
