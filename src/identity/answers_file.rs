//! The application's answers over a restart, as lines of JSON. They hold digests, and no key.

use std::io::{self, BufReader, BufWriter, Read, Write};

use super::answer::{Lookups, SentAnswers};

pub fn write_answers(lookups: &dyn Lookups, out: impl Write) -> io::Result<()> {
    let mut out = BufWriter::new(out);
    for mut batch in lookups.export_all() {
        // Nobody can say RL.FORGET to a process that is down, so after a restart each key is asked about again.
        for answer in batch.answers.iter_mut().filter_map(|(_, answer)| answer.as_mut()) {
            answer.refresh_in = 0;
            answer.expires_in = 0;
        }
        serde_json::to_writer(&mut out, &batch)?;
        out.write_all(b"\n")?;
    }
    out.flush()
}

pub fn read_answers(lookups: &dyn Lookups, input: impl Read) -> io::Result<()> {
    for batch in serde_json::Deserializer::from_reader(BufReader::new(input)).into_iter::<SentAnswers>() {
        lookups.import(batch?);
    }
    Ok(())
}
