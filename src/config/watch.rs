//! Noticing that a file behind the settings has changed.
//!
//! It looks at what each path leads to, so a write in place, a rename over the file, and the swap of links by which
//! Kubernetes updates a volume are all one case.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

/// A file that is being written may be valid at the moment, and lack its last policies. So it is read only once it has
/// been still for this many looks.
const STILL_LOOKS: u32 = 4;
/// A file that has been written from its start this often will never be still for long, and is read between writes.
const FREQUENT_VERSIONS: u32 = 3;
const LOOKS_BEFORE_WARNING: u32 = 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Version {
    device: u64,
    inode: u64,
    /// A new file often gets the inode of one that was just removed.
    created: Option<SystemTime>,
    size: u64,
    changed: (i64, i64),
}

/// `None` for a file that is not there.
pub(super) type Stamp = Option<Version>;

pub(super) fn stamp(path: &Path) -> Stamp {
    let found = path.metadata().ok()?;
    Some(Version {
        device: found.dev(),
        inode: found.ino(),
        created: found.created().ok(),
        size: found.size(),
        changed: (found.ctime(), found.ctime_nsec()),
    })
}

/// What happened to a file between two looks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Change {
    None,
    Grew,
    Rewritten,
    Replaced,
}

impl Change {
    fn between(old: Stamp, new: Stamp) -> Self {
        let identity = |version: Version| (version.device, version.inode, version.created);
        match (old, new) {
            _ if old == new => Self::None,
            (Some(old), Some(new)) if identity(old) != identity(new) => Self::Replaced,
            (Some(old), Some(new)) if new.size > old.size => Self::Grew,
            _ => Self::Rewritten,
        }
    }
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
    last_change: Change,
    still_looks: u32,
    /// How often it was replaced or rewritten since it was read.
    versions: u32,
    /// Looks in a row at which it could not be read.
    unsettled_looks: u32,
}

impl File {
    /// Whether it can be read now without meeting a write that is half done.
    fn look(&mut self) -> bool {
        let now = stamp(&self.path);
        let change = Change::between(std::mem::replace(&mut self.last_seen, now), now);
        let earlier = std::mem::replace(&mut self.last_change, change);
        self.still_looks = if change == Change::None { self.still_looks.saturating_add(1) } else { 0 };
        self.versions = self.versions.saturating_add(matches!(change, Change::Rewritten | Change::Replaced).into());
        let is_between_writes = change == Change::None || (change == Change::Replaced && earlier == change);
        let is_settled = self.still_looks >= STILL_LOOKS || (self.versions >= FREQUENT_VERSIONS && is_between_writes);
        self.unsettled_looks = if is_settled { 0 } else { self.unsettled_looks.saturating_add(1) };
        if self.unsettled_looks == LOOKS_BEFORE_WARNING {
            tracing::warn!(
                "{} is still being written, so nothing is reloaded: write a new file and rename it",
                self.path.display()
            );
        }
        is_settled
    }
}

impl Watched {
    /// How often to call [`Self::has_settled_change`].
    pub const LOOK_EVERY: Duration = Duration::from_millis(100);

    /// Call it before reading the file, so that a write in between is not missed.
    pub fn add(&mut self, path: &Path) {
        let now = stamp(path);
        self.files.push(File {
            path: path.into(),
            when_read: now,
            last_seen: now,
            last_change: Change::None,
            still_looks: STILL_LOOKS,
            versions: 0,
            unsettled_looks: 0,
        });
    }

    /// Whether a file has changed since it was read, and none is being written.
    pub fn has_settled_change(&mut self) -> bool {
        let mut are_settled = true;
        for file in &mut self.files {
            are_settled &= file.look();
        }
        are_settled && self.files.iter().any(|file| file.last_seen != file.when_read)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// The first of twenty looks that finds a change to read, if `write` runs before every `period`th.
    fn first_read(period: usize, write: impl Fn(&Path, usize)) -> Option<usize> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("keys.csv");
        fs::write(&path, [0; 100]).unwrap();
        let mut watched = Watched::default();
        watched.add(&path);
        (0..20).find(|look| {
            if look % period == 0 {
                write(&path, *look);
            }
            watched.has_settled_change()
        })
    }

    fn replace(path: &Path, look: usize) {
        fs::write(path.with_extension("new"), vec![0; 200 + look]).unwrap();
        fs::rename(path.with_extension("new"), path).unwrap();
    }

    #[test]
    fn a_file_that_is_written_afresh_again_and_again_is_read_within_a_second() {
        for period in 1..=5 {
            assert!(first_read(period, replace).is_some_and(|look| look < 10), "every {period} looks");
        }
        assert_eq!(first_read(2, |path, look| fs::write(path, vec![0; 99 - look]).unwrap()), Some(5));
    }

    #[test]
    fn a_file_that_is_written_slowly_is_read_only_once_it_is_still() {
        let grow = |path: &Path, look: usize| fs::write(path, vec![0; 1 + look]).unwrap();
        assert_eq!(first_read(3, grow), None);
        assert_eq!(first_read(20, grow), Some(4));
    }
}
