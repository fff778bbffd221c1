//! The three listeners. Each comes from systemd or from the process that this one replaces, or else is bound here.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use crate::cli::Error;
use crate::config::{Settings, SocketMode, Text};
use crate::net::{Address, BoundPort, TlsSlot};
use crate::upgrade::PortOrigin;

pub(in crate::cli) struct Ports {
    pub proxy: Option<Address>,
    pub admin: Option<Address>,
    pub metrics: Option<Address>,
}

pub(super) struct Listeners {
    pub proxy: Option<BoundPort>,
    pub admin: Option<BoundPort>,
    pub metrics: Option<BoundPort>,
    /// A second handle on each, for the next process.
    pub handles: Vec<(PortOrigin, OwnedFd)>,
    /// The proxy's socket file, unless it is systemd's to remove.
    pub own_file: Option<std::path::PathBuf>,
}

struct Opener {
    inherited: Vec<(PortOrigin, BoundPort)>,
    handles: Vec<(PortOrigin, OwnedFd)>,
}

impl Listeners {
    /// A socket from systemd serves the setting that has its address. One that no setting names is the proxy's.
    pub fn open(
        settings: &Settings,
        inherited: Vec<(PortOrigin, OwnedFd)>,
        tls: TlsSlot,
        admin_tls: TlsSlot,
    ) -> Result<Self, Error> {
        let inherited = inherited.into_iter().map(|(origin, socket)| Ok((origin, BoundPort::inherit(socket)?)));
        let mut opener = Opener { inherited: inherited.collect::<io::Result<_>>()?, handles: Vec::new() };
        let others = [&*settings.admin.listen, &*settings.metrics.listen];
        let unnamed: Vec<Address> = (opener.inherited.iter())
            .filter(|(origin, _)| *origin == PortOrigin::Systemd)
            .map(|(_, port)| port.address().clone())
            .filter(|address| !others.iter().any(|other| other.as_ref() == Some(address)))
            .collect();
        if let (None, [first, ..]) = (&*settings.listen, &unnamed[..]) {
            return Err(Error::Usage(format!(
                "systemd passed {first}, which no setting names, and `listen` is \"none\""
            )));
        }
        if let [first, second, ..] = &unnamed[..] {
            return Err(Error::Usage(format!(
                "systemd passed both {first} and {second}, but the proxy has one listener; \
                 a socket for the admin or metrics port needs its address in `admin.listen` or `metrics.listen`"
            )));
        }
        let mut open = |key, address: &Option<Address>, mode| {
            address.as_ref().map(|address| opener.open(key, address, mode)).transpose()
        };
        let proxy = open("listen", &unnamed.first().or(settings.listen.as_ref()).cloned(), settings.socket_mode)?;
        let own_file = match proxy.as_ref().map(BoundPort::address) {
            Some(Address::Unix(path)) if unnamed.is_empty() => Some(path.clone()),
            _ => None,
        };
        let admin = open("admin.listen", &settings.admin.listen, settings.admin.socket_mode)?;
        let metrics = open("metrics.listen", &settings.metrics.listen, settings.metrics.socket_mode)?;
        let admin = admin.map(|port| port.with_tls(admin_tls));
        Ok(Self { proxy: proxy.map(|port| port.with_tls(tls)), admin, metrics, handles: opener.handles, own_file })
    }

    pub fn addresses(&self) -> Ports {
        let address = |port: &BoundPort| port.address().clone();
        Ports {
            proxy: self.proxy.as_ref().map(address),
            admin: self.admin.as_ref().map(address),
            metrics: self.metrics.as_ref().map(address),
        }
    }
}

impl Opener {
    fn open(&mut self, key: &str, address: &Address, mode: Option<Text<SocketMode>>) -> Result<BoundPort, Error> {
        let own = PortOrigin::Setting { key: key.into(), address: address.to_string() };
        let fits = |(origin, port): &(PortOrigin, BoundPort)| *origin == own || port.address() == address;
        let inherited = self.inherited.iter().position(fits).map(|found| self.inherited.swap_remove(found));
        let (origin, port) = match inherited {
            Some((PortOrigin::Systemd, port)) => (PortOrigin::Systemd, port),
            Some((_, port)) => (own, port),
            None => {
                (own, BoundPort::new(address, TlsSlot::default()).map_err(|error| cannot_listen(key, address, &error))?)
            }
        };
        if let Some(Text(SocketMode(mode))) = mode.filter(|_| origin != PortOrigin::Systemd) {
            port.set_mode(mode).map_err(|error| cannot_listen(key, address, &error))?;
        }
        self.handles.push((origin, port.as_fd().try_clone_to_owned()?));
        Ok(port)
    }
}

fn cannot_listen(key: &str, address: &Address, error: &io::Error) -> Error {
    let flag = key.trim_end_matches(".listen");
    Error::Failed(format!("cannot listen on {address}: {error}; choose another address with --{flag} or `{key}`"))
}
