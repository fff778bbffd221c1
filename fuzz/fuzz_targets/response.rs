//! The parser of the upstream's responses must never panic, must read the same however the bytes are split, must pass
//! on no header of the connection, and must end each response at the same byte whatever follows it.
//!
//!     cargo fuzz run --sanitizer none response -- -dict=fuzz/response.dict -max_total_time=300

#![no_main]
#![allow(dead_code, reason = "only a part of each file is fuzzed")]

#[path = "../../src/proxy/upstream/decode.rs"]
mod decode;
#[path = "../../src/http/hop_by_hop.rs"]
pub mod hop_by_hop;
#[path = "../../src/proxy/upstream/response.rs"]
mod response;
#[path = "../../src/policy/text.rs"]
mod text;
#[path = "../../src/proxy/upstream/whole.rs"]
mod whole;

// The paths that those files import.
mod policy {
    pub use crate::text::tokens;
}
mod http {
    pub use crate::hop_by_hop;
}

use ::http::header::{CONTENT_LENGTH, UPGRADE};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [choice, wire @ ..] = input else { return };
    let to_head_request = choice & 1 == 1;
    let read = |wire: &[u8], step: usize| whole::read(wire, to_head_request, step.max(1));

    let at_once = read(wire, wire.len());
    assert_eq!(at_once, read(wire, usize::from(choice >> 1)));
    let Some(response) = at_once else { return };
    assert!(response.body.len() < response.length);
    for name in response.headers.keys().filter(|name| hop_by_hop::is_hop_by_hop(name)) {
        assert!(
            (name == CONTENT_LENGTH && to_head_request) || (name == UPGRADE && matches!(response.status, 101 | 426))
        );
    }
    if response.keep_alive {
        let own = &wire[..response.length];
        assert_eq!(read(&own[..own.len() - 1], own.len()), None);
        assert_eq!(read(&own.repeat(2), 2 * own.len()), Some(response));
    }
});
