//! What weirgate reads from and writes into HTTP messages. Nothing here does I/O or keeps state.

pub mod failure;
pub mod forwarding;
pub mod hop_by_hop;
pub mod request_info;
