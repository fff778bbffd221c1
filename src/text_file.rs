//! Reading a file that a person wrote.

use std::path::Path;

use bytesize::ByteSize;

/// Without the byte order mark that some editors add. The error names the file.
pub fn read(path: &Path, largest: ByteSize) -> Result<String, String> {
    if path.metadata().is_ok_and(|found| found.len() > largest.0) {
        return Err(format!("{} is over the {largest} that it may be", path.display()));
    }
    let mut text = std::fs::read_to_string(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
    Ok(text)
}

/// Keys, certificates, secrets and settings are all far smaller.
pub const LARGEST: ByteSize = ByteSize::mib(64);
