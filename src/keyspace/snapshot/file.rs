//! Owning the state file: locking it, replacing it atomically, and setting a damaged one aside.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::format::{self, ReadError};
use crate::keyspace::{Keyspace, Shards};

#[derive(Debug, thiserror::Error)]
pub enum StateError {
    #[error("another process holds the state file {0}; give each its own `state_file`")]
    InUse(PathBuf),
    #[error(
        "the state file {path} has format version {version}, from a newer weirgate; \
         run that release, or move the file away to start empty"
    )]
    Newer { path: PathBuf, version: u32 },
    #[error("cannot use the state file {path}: {source}")]
    Io { path: PathBuf, source: io::Error },
}

#[derive(Debug, PartialEq, Eq)]
pub enum Restored {
    NoFile,
    Keys(usize),
    SetAside { reason: &'static str, moved_to: PathBuf },
}

pub struct StateFile {
    path: PathBuf,
    /// The lock is on a file of its own, because each save replaces the state file.
    lock: File,
    saved_changes: Option<u64>,
}

impl StateFile {
    /// Takes the file for this process, and checks that it can be replaced.
    pub fn open(path: &Path) -> Result<Self, StateError> {
        Self::take_over(path, None)
    }

    /// As [`Self::open`], given the lock of another process's state file, which may be this one.
    pub fn take_over(path: &Path, inherited_lock: Option<File>) -> Result<Self, StateError> {
        let failed = |source| StateError::Io { path: path.into(), source };
        DirBuilder::new().recursive(true).mode(0o700).create(folder(path)).map_err(failed)?;
        // Through a link, it is the target that must be replaced.
        let path = &fs::canonicalize(path).unwrap_or_else(|_| path.into());
        if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
            return Err(failed(io::Error::other("it is not a regular file")));
        }
        let lock = private().create(true).truncate(false).open(beside(path, "lock")).map_err(failed)?;
        let identity = |file: &File| file.metadata().ok().map(|found| (found.dev(), found.ino()));
        let lock = inherited_lock.filter(|inherited| identity(inherited) == identity(&lock)).unwrap_or(lock);
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => StateError::InUse(path.into()),
            TryLockError::Error(source) => failed(source),
        })?;
        create_draft(path).and_then(|_| fs::remove_file(beside(path, "tmp"))).map_err(failed)?;
        Ok(Self { path: path.into(), lock, saved_changes: None })
    }

    /// The lock lasts for as long as any process has this open.
    pub fn lock(&self) -> BorrowedFd<'_> {
        self.lock.as_fd()
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn restore(&mut self, keyspace: &Keyspace) -> Result<Restored, StateError> {
        let mut file = match File::open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Restored::NoFile),
            other => other.map_err(|source| self.failed(source))?,
        };
        match format::read(keyspace, &mut file) {
            Ok(()) => {
                keyspace.clock().watch_wall_clock();
                keyspace.sweep(Shards::ALL);
                let totals = keyspace.totals(Shards::ALL);
                self.saved_changes = Some(totals.changes);
                Ok(Restored::Keys(totals.keys))
            }
            Err(ReadError::Newer(version)) => Err(StateError::Newer { path: self.path.clone(), version }),
            Err(ReadError::Io(source)) => Err(self.failed(source)),
            Err(ReadError::Damaged(reason)) => {
                let moved_to = beside(&self.path, &format!("damaged-{}", keyspace.clock().now()));
                fs::rename(&self.path, &moved_to).map_err(|source| self.failed(source))?;
                Ok(Restored::SetAside { reason, moved_to })
            }
        }
    }

    /// Returns false if nothing has changed since the last save. On failure the earlier file stays as it was.
    pub fn save(&mut self, keyspace: &Keyspace) -> Result<bool, StateError> {
        let changes = Some(keyspace.totals(Shards::ALL).changes);
        if changes == self.saved_changes {
            return Ok(false);
        }
        replace(&self.path, |draft| format::write(keyspace, draft))?;
        self.saved_changes = changes;
        Ok(true)
    }

    /// Saves a further file, whose name is the state file's with `extension` added.
    pub fn replace_beside(
        &self,
        extension: &str,
        write: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> Result<(), StateError> {
        replace(&beside(&self.path, extension), write)
    }

    /// Reads what [`Self::replace_beside`] saved, if it is there.
    pub fn read_beside(&self, extension: &str, read: impl FnOnce(File) -> io::Result<()>) -> Result<(), StateError> {
        let path = beside(&self.path, extension);
        match File::open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            file => file.and_then(read).map_err(|source| StateError::Io { path, source }),
        }
    }

    fn failed(&self, source: io::Error) -> StateError {
        StateError::Io { path: self.path.clone(), source }
    }
}

fn replace(path: &Path, write: impl FnOnce(&mut File) -> io::Result<()>) -> Result<(), StateError> {
    let replaced = create_draft(path).and_then(|mut draft| {
        write(&mut draft)?;
        draft.sync_all()?;
        fs::rename(beside(path, "tmp"), path)?;
        File::open(folder(path))?.sync_all()
    });
    replaced.map_err(|source| {
        // A partial draft would keep a full disk full.
        let _ = fs::remove_file(beside(path, "tmp"));
        StateError::Io { path: path.into(), source }
    })
}

fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.write(true).mode(0o600);
    options
}

/// Always a new file: one left by a crash, or a link in its place, could have other permissions.
fn create_draft(path: &Path) -> io::Result<File> {
    let draft = beside(path, "tmp");
    let _ = fs::remove_file(&draft);
    private().create_new(true).open(draft)
}

fn beside(path: &Path, extension: &str) -> PathBuf {
    path.with_added_extension(extension)
}

fn folder(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
