//! The bytes of the state file. Numbers are little-endian.
//!
//! ```text
//! file    = "WEIRGATE" version:u32 record* END saved_at:u64 crc32:u32     the CRC covers all before it
//! record  = LOG     name expiry:u64 count:u64 id:u128*                    expiry 0 means none
//!         | GENERAL name expiry:u64 count:u64 (score:f64 member)*
//! name, member = length:u32 bytes
//! ```
//!
//! A name may occur twice; the later record is the newer one.

use std::io::{self, BufReader, Read, Seek, Write};

use flate2::CrcWriter;

use crate::keyspace::{Companion, Keyspace, LogName, Record, ShardId, Shards};
use crate::zset::{EntryId, Score, ZSet};

const MAGIC: &[u8; 8] = b"WEIRGATE";
const VERSION: u32 = 1;
const END: u8 = 0;
const LOG: u8 = 1;
const GENERAL: u8 = 2;
/// Copied under one hold of a shard; small, because a record can be long.
const RECORDS_PER_HOLD: usize = 32;
const WRITE_BYTES: usize = 256 * 1024;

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
    let mut out = CrcWriter::new(out);
    let mut buffer = [MAGIC.as_slice(), &VERSION.to_le_bytes()].concat();
    for shard in Shards::ALL.iter() {
        // Operators' sets are copied in one hold, so that a member moved between two of them is in exactly one.
        let count = if shard == ShardId::OPERATOR { usize::MAX } else { RECORDS_PER_HOLD };
        let mut cursor = usize::MAX;
        while cursor > 0 {
            let locked = keyspace.lock(shard.into());
            cursor = locked.scan(shard, cursor, count, |record| encode(record, &mut buffer));
            locked.hand_over();
            if buffer.len() >= WRITE_BYTES {
                out.write_all(&buffer)?;
                buffer.clear();
            }
        }
    }
    buffer.push(END);
    buffer.extend(keyspace.clock().now().to_le_bytes());
    out.write_all(&buffer)?;
    out.write_all(&out.crc().sum().to_le_bytes())
}

fn encode(record: &Record, out: &mut Vec<u8>) {
    if LogName::parse(record.name()).is_some_and(|name| name.companion == Some(Companion::Busy)) {
        return;
    }
    let put_text = |out: &mut Vec<u8>, text: &[u8]| {
        out.extend((text.len() as u32).to_le_bytes());
        out.extend_from_slice(text);
    };
    out.push(if record.set.is_log() { LOG } else { GENERAL });
    put_text(out, record.name());
    out.extend(record.expires_at().unwrap_or(0).to_le_bytes());
    out.extend((record.set.len() as u64).to_le_bytes());
    match record.set.ids() {
        Some(ids) => ids.for_each(|id| out.extend_from_slice(&id.bits().to_le_bytes())),
        None => record.set.for_each(0..record.set.len(), |member, score| {
            out.extend(score.to_le_bytes());
            put_text(out, member);
        }),
    }
}

/// Adds the file's keys to the keyspace, but only once its checksum has proved it whole.
pub(super) fn read(keyspace: &Keyspace, file: &mut (impl Read + Seek)) -> Result<(), ReadError> {
    let length = file.seek(io::SeekFrom::End(0))?;
    file.rewind()?;
    let mut input = BufReader::with_capacity(WRITE_BYTES, file);
    if take(&mut input)? != *MAGIC {
        return Err(ReadError::Damaged("it does not start as a state file does"));
    }
    match u32::from_le_bytes(take(&mut input)?) {
        VERSION => {}
        0 => return Err(ReadError::Damaged("it has no version")),
        newer => return Err(ReadError::Newer(newer)),
    }
    let first_record = input.stream_position()?;
    input.rewind()?;
    let mut checksum = CrcWriter::new(io::sink());
    io::copy(&mut input.by_ref().take(length - 4), &mut checksum)?;
    if checksum.crc().sum().to_le_bytes() != take(&mut input)? {
        return Err(ReadError::Damaged("its checksum does not match"));
    }
    input.seek(io::SeekFrom::Start(first_record))?;

    let (mut name, mut member) = (Vec::new(), Vec::new());
    loop {
        let [tag] = take(&mut input)?;
        if tag == END {
            keyspace.clock().advance_to(u64::from_le_bytes(take(&mut input)?).min(EntryId::MAX_MILLIS));
            return Ok(());
        }
        take_text(&mut input, &mut name)?;
        let expiry = u64::from_le_bytes(take(&mut input)?);
        let mut set = ZSet::new();
        for _ in 0..u64::from_le_bytes(take(&mut input)?) {
            match tag {
                LOG => {
                    let id = EntryId::from_bits(u128::from_le_bytes(take(&mut input)?));
                    set.record(id.ok_or(ReadError::Damaged("an id is not a UUIDv7"))?, 1);
                }
                GENERAL => {
                    let score = Score::new(f64::from_le_bytes(take(&mut input)?));
                    take_text(&mut input, &mut member)?;
                    set.insert(&member, score.ok_or(ReadError::Damaged("a score is not a number"))?);
                }
                _ => return Err(ReadError::Damaged("a record is of an unknown kind")),
            }
        }
        let key = keyspace.key(&name);
        keyspace.lock(key.shard().into()).edit(key, |record| {
            record.set = set;
            record.set_expiry((expiry != 0).then_some(expiry));
        });
    }
}

fn take<const N: usize>(input: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes).map(|()| bytes)
}

fn take_text(input: &mut impl Read, text: &mut Vec<u8>) -> io::Result<()> {
    let length = u32::from_le_bytes(take(input)?);
    text.clear();
    let read = input.take(length.into()).read_to_end(text)?;
    if read == length as usize { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}
