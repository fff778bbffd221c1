//! What weirgate reads from and writes into HTTP messages. Nothing here does I/O.

pub mod cors;
pub mod failure;
pub mod forward_auth;
pub mod forwarding;
mod header_buf;
pub mod hop_by_hop;
pub mod quota;
pub mod refusal;
pub mod request_info;
pub mod sdk_error;
pub mod usage;
