//! The bytes of the state file. Numbers are little-endian.
//!
//! ```text
//! file    = "WEIRGATE" version:u32 header record* END saved_at:u64 crc32:u32    the CRC covers all before it
//! header  = keyspace_id:u64 wall_offset:i64                                     not in version 1
//! record  = LOG      name expiry:u64 count:u64 id:u128*                         expiry 0 means none
//!         | WEIGHTED name expiry:u64 count:u64 (id:u128 weight:u64)*            not in version 1
//!         | GENERAL  name expiry:u64 count:u64 (score:f64 member)*
//! name, member = length:u32 bytes
//! ```
//!
//! A name may occur twice; the later record is the newer one. Times are the limiter's. If the wall clock had stepped
//! away from it, reading adds `wall_offset` to them, so that scores are Unix time again.

use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::sync::atomic::Ordering::Relaxed;

use flate2::CrcWriter;

use crate::keyspace::{Companion, Keyspace, LOG_PREFIX, LogName, Record, Shards};
use crate::zset::{Entry, EntryId, Millis, Score, ZSet};

const MAGIC: &[u8; 8] = b"WEIRGATE";
const VERSION: u32 = 2;
pub(super) const END: u8 = 0;
const LOG: u8 = 1;
const GENERAL: u8 = 2;
const WEIGHTED: u8 = 3;
pub(super) const BUFFER_BYTES: usize = 256 * 1024;

#[derive(Debug, thiserror::Error)]
pub(super) enum ReadError {
    #[error("it has format version {0}")]
    Newer(u32),
    #[error("{0}")]
    Damaged(&'static str),
    #[error(transparent)]
    Io(io::Error),
}

impl From<io::Error> for ReadError {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::UnexpectedEof { Self::Damaged("it is cut short") } else { Self::Io(error) }
    }
}

pub(super) fn write(keyspace: &Keyspace, out: &mut impl Write) -> io::Result<()> {
    let clock = keyspace.clock();
    // With a shared store, entries must keep the times that they have there.
    let wall_offset = if clock.follows_store() { 0 } else { clock.wall_offset().present };
    let mut out = BufWriter::with_capacity(BUFFER_BYTES, CrcWriter::new(out));
    out.write_all(MAGIC)?;
    out.write_all(&VERSION.to_le_bytes())?;
    out.write_all(&keyspace.id().to_le_bytes())?;
    out.write_all(&wall_offset.to_le_bytes())?;
    let is_kept =
        |record: &Record| LogName::parse(record.name()).is_none_or(|name| name.companion != Some(Companion::Busy));
    keyspace
        .copies(Shards::ALL, is_kept)
        .try_for_each(|record| put_record(&mut out, record.name(), record.expires_at(), &record.set))?;
    out.write_all(&[END])?;
    out.write_all(&clock.now().to_le_bytes())?;
    let mut out = out.into_inner()?;
    out.write_all(&out.crc().sum().to_le_bytes())
}

pub(super) fn put_record(out: &mut impl Write, name: &[u8], expiry: Option<Millis>, set: &ZSet) -> io::Result<()> {
    let tag = match set.is_log() {
        true if set.weight_after(-1) == set.len() as u64 => LOG,
        true => WEIGHTED,
        false => GENERAL,
    };
    out.write_all(&[tag])?;
    put_text(out, name)?;
    out.write_all(&expiry.unwrap_or(0).to_le_bytes())?;
    out.write_all(&(set.len() as u64).to_le_bytes())?;
    if let Some(mut entries) = set.log_entries(0..set.len()) {
        return entries.try_for_each(|entry| {
            out.write_all(&entry.id().bits().to_le_bytes())?;
            if tag == WEIGHTED { out.write_all(&entry.weight().to_le_bytes()) } else { Ok(()) }
        });
    }
    let mut written = Ok(());
    set.for_each(0..set.len(), |member, score| {
        if written.is_ok() {
            written = out.write_all(&score.to_le_bytes()).and_then(|()| put_text(out, member));
        }
    });
    written
}

fn put_text(out: &mut impl Write, text: &[u8]) -> io::Result<()> {
    out.write_all(&(text.len() as u32).to_le_bytes())?;
    out.write_all(text)
}

/// Adds the file's keys to the keyspace, but only once its checksum has proved it whole.
pub(super) fn read(keyspace: &Keyspace, file: &mut (impl Read + Seek)) -> Result<(), ReadError> {
    let length = file.seek(io::SeekFrom::End(0))?;
    file.rewind()?;
    let mut input = BufReader::with_capacity(BUFFER_BYTES, file);
    if take(&mut input)? != *MAGIC {
        return Err(ReadError::Damaged("it does not start as a state file does"));
    }
    let version = u32::from_le_bytes(take(&mut input)?);
    match version {
        1..=VERSION => {}
        0 => return Err(ReadError::Damaged("it has no version")),
        newer => return Err(ReadError::Newer(newer)),
    }
    let after_version = input.stream_position()?;
    input.rewind()?;
    let mut checksum = CrcWriter::new(io::sink());
    io::copy(&mut input.by_ref().take(length - 4), &mut checksum)?;
    if checksum.crc().sum().to_le_bytes() != take(&mut input)? {
        return Err(ReadError::Damaged("its checksum does not match"));
    }
    input.seek(io::SeekFrom::Start(after_version))?;

    let mut wall_offset = 0;
    if version > 1 {
        keyspace.id.store(u64::from_le_bytes(take(&mut input)?), Relaxed);
        wall_offset = i64::from_le_bytes(take(&mut input)?);
    }
    read_records(keyspace, &mut input, wall_offset, |_| {})?;
    keyspace.clock().advance_to(take_time(&mut input, wall_offset)?.unwrap_or(0).min(EntryId::MAX_MILLIS));
    Ok(())
}

/// Reads through `END`, and names each key after writing it.
pub(super) fn read_records(
    keyspace: &Keyspace,
    input: &mut impl Read,
    wall_offset: i64,
    mut on_key: impl FnMut(&[u8]),
) -> Result<(), ReadError> {
    let mut name = Vec::new();
    loop {
        let [tag] = take(input)?;
        if tag == END {
            return Ok(());
        }
        take_text(input, &mut name)?;
        let expiry = take_time(input, wall_offset)?;
        let set = take_set(input, tag, if name.starts_with(LOG_PREFIX.as_bytes()) { wall_offset } else { 0 })?;
        let key = keyspace.key(&name);
        keyspace.lock(key.shard().into()).update(key, |record| {
            record.set = set;
            record.set_expiry(expiry);
        });
        on_key(&name);
    }
}

fn take_time(input: &mut impl Read, shift: i64) -> io::Result<Option<Millis>> {
    let time = u64::from_le_bytes(take(input)?);
    Ok((time != 0).then(|| time.saturating_add_signed(shift)))
}

fn take_set(input: &mut impl Read, tag: u8, shift: i64) -> Result<ZSet, ReadError> {
    let mut set = ZSet::new();
    let mut member = Vec::new();
    for _ in 0..u64::from_le_bytes(take(input)?) {
        match tag {
            LOG | WEIGHTED => {
                let id = EntryId::from_bits(u128::from_le_bytes(take(input)?));
                let id = id.ok_or(ReadError::Damaged("an id is not a UUIDv7"))?;
                let weight = if tag == WEIGHTED { u64::from_le_bytes(take(input)?) } else { 1 };
                set.record(Entry::new(id.at(id.millis().saturating_add_signed(shift)), weight));
            }
            GENERAL => {
                let score = Score::new(f64::from_le_bytes(take(input)?) + shift as f64);
                take_text(input, &mut member)?;
                set.insert(&member, score.ok_or(ReadError::Damaged("a score is not a number"))?);
            }
            _ => return Err(ReadError::Damaged("a record is of an unknown kind")),
        }
    }
    Ok(set)
}

pub(super) fn take<const N: usize>(input: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes).map(|()| bytes)
}

fn take_text(input: &mut impl Read, text: &mut Vec<u8>) -> io::Result<()> {
    let length = u32::from_le_bytes(take(input)?);
    text.clear();
    let read = input.take(length.into()).read_to_end(text)?;
    if read == length as usize { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}
