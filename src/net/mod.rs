//! Listening and connecting over TCP, Unix sockets and TLS, once for every port.

mod address;
mod alarm;
mod listener;
mod pinned;
mod proxy_protocol;
mod runtime;
mod stream;
mod tls;
mod upstream;

pub use address::Address;
pub use alarm::Alarm;
pub use listener::{Bound, Incoming, Listener, Parcel, Peer};
pub use pinned::pinned_tls;
pub use proxy_protocol::read_proxy_header;
pub use runtime::spawn_runtime;
pub use stream::Stream;
pub use tls::{Alpn, ServerTls, TlsSlot};
pub use upstream::{Dialer, Protocol, Upstream};
