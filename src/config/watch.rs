//! Noticing that a file behind the settings has changed.
//!
//! It looks at what each path leads to, so a write in place, a rename over the file, and the swap of links by which
//! Kubernetes updates a volume are all one case.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// `None` for a file that is not there.
pub(super) type Stamp = Option<[i128; 5]>;

pub(super) fn stamp(path: &Path) -> Stamp {
    let found = path.metadata().ok()?;
    Some([found.dev().into(), found.ino().into(), found.size().into(), found.ctime().into(), found.ctime_nsec().into()])
}

#[derive(Debug, Default)]
pub struct Watched {
    files: Vec<File>,
}

#[derive(Debug)]
struct File {
    path: PathBuf,
    when_read: Stamp,
    last_seen: Stamp,
}

impl Watched {
    /// Call it before reading the file, so that a write in between is not missed.
    pub fn add(&mut self, path: &Path) {
        let now = stamp(path);
        self.files.push(File { path: path.into(), when_read: now, last_seen: now });
    }

    /// Whether a file has changed since it was read, and all have been still since the previous call: a file that is
    /// being written may be valid at the moment, and lack its last policies.
    pub fn has_settled_change(&mut self) -> bool {
        let mut still = true;
        for file in &mut self.files {
            let now = stamp(&file.path);
            still &= now == std::mem::replace(&mut file.last_seen, now);
        }
        still && self.files.iter().any(|file| file.last_seen != file.when_read)
    }
}
