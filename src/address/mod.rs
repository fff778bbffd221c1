//! Where to listen and where to connect, as settings write it. Nothing here opens a socket.

mod listen;
mod upstream;
mod url;

pub use listen::Address;
pub(crate) use upstream::Place;
pub use upstream::{Protocol, Upstream};
pub use url::HttpUrl;
