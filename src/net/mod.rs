//! Listening and connecting over TCP, Unix sockets and TLS, once for every port.

mod address_shares;
mod deadline;
mod descriptors;
mod dialer;
mod incoming;
mod listener;
mod pinned;
mod proxy_protocol;
mod runtime;
mod stage;
mod stream;
mod tls;

pub use address_shares::{AddressShares, host_of};
pub use deadline::{Deadline, Stall};
pub use descriptors::Descriptors;
pub use dialer::Dialer;
pub use incoming::{Incoming, Peer};
pub use listener::{BoundPort, Listener};
pub use pinned::pinned_tls;
pub use runtime::spawn_runtime;
pub use stage::Stage;
pub use stream::Stream;
pub use tls::{Alpn, ServerTls, TlsSlot};

pub use crate::address::{Address, Protocol, Upstream};
