//! Clients' connections, from accept to close. Nothing else in `proxy` imports this folder.
//!
//! Each file imports only from the rows below it.
//!
//! | file | job |
//! |---|---|
//! | `workers` | the threads, accepting, and the drain |
//! | `connection` | one connection's life |
//! | `http1`, `http2`, `tunnel` | serving it in one protocol |
//! | `batch` | joining HTTP/2 frames into few writes |
//! | `socket`, `timer`, `resets` | its socket; its timeouts; counting malformed HTTP/2 requests |

mod batch;
mod connection;
mod http1;
mod http2;
mod resets;
mod socket;
mod timer;
mod tunnel;
mod workers;

pub use workers::Workers;
