//! Reading what a reply says that it cost, as its bytes pass. Pure, and in constant memory.
//!
//! | file | job |
//! |---|---|
//! | `reader` | a reply's headers choose how it is read |
//! | `coding` | undoing compression |
//! | `events` | server-sent events and JSON lines |
//! | `output` | how much a model has written, for a stream that ends without its usage |
//! | `scanner`, `paths` | finding the wanted values in JSON |
//! | `report` | where each API puts its usage, and what the values add up to |

mod coding;
mod events;
mod output;
mod paths;
mod reader;
mod report;
mod scanner;
#[cfg(test)]
mod tests;

pub use paths::Paths;
pub use reader::Reader;
pub use report::{BYTES_PER_TOKEN, Report, Tokens, token_paths};
pub use scanner::string_end;
