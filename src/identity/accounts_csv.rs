//! Reading the accounts file as a spreadsheet saves it. No message quotes a cell, since any of them might be a key.

use csv::{ReaderBuilder, StringRecord};

const DELIMITERS: [u8; 4] = *b",;\t|";
/// A title or a note may stand above the header.
const LINES_BEFORE_HEADER: usize = 20;

// In lower case, without spaces or punctuation. The first that the header has is taken.
const DIGEST_NAMES: [&str; 2] = ["keysha256", "sha256"];
const KEY_NAMES: [&str; 3] = ["key", "apikey", "token"];
const ACCOUNT_NAMES: [&str; 4] = ["account", "accountid", "accountname", "customer"];
const PLAN_NAMES: [&str; 2] = ["plan", "tier"];

#[derive(Clone, Copy)]
pub(super) struct Row<'a> {
    offset: usize,
    pub key: &'a str,
    pub account: &'a str,
    /// Empty if there is none.
    pub plan: &'a str,
}

pub(super) struct AccountsCsv<'a> {
    text: &'a str,
    header_offset: usize,
    delimiter: u8,
    header: Vec<String>,
    key: usize,
    account: usize,
    plan: Option<usize>,
}

impl<'a> AccountsCsv<'a> {
    pub fn open(text: &'a str) -> Result<Self, String> {
        let line_starts = [0].into_iter().chain(line_ends(text));
        line_starts
            .take(LINES_BEFORE_HEADER)
            .find_map(|offset| DELIMITERS.into_iter().find_map(|delimiter| Self::with_header(text, offset, delimiter)))
            .ok_or_else(|| "found no header with the columns `key` and `account`, such as `key,account,plan`".into())
    }

    fn with_header(text: &'a str, header_offset: usize, delimiter: u8) -> Option<Self> {
        let line = text[header_offset..].split(['\r', '\n']).next()?;
        let header: Vec<String> = reader(line, delimiter).records().next()?.ok()?.iter().map(plain_name).collect();
        let column = |names: &[&str]| names.iter().find_map(|name| header.iter().position(|found| found == name));
        let key = column(&KEY_NAMES).or(column(&DIGEST_NAMES))?;
        let account = column(&ACCOUNT_NAMES)?;
        Some(Self { text, header_offset, delimiter, key, account, plan: column(&PLAN_NAMES), header })
    }

    pub fn has_plans(&self) -> bool {
        self.plan.is_some()
    }

    pub fn holds_only_digests(&self) -> bool {
        DIGEST_NAMES.contains(&self.header[self.key].as_str())
    }

    /// Counts from the top, so it is for messages only.
    pub fn line_of(&self, row: Row<'_>) -> usize {
        let blank = self.text[row.offset..].bytes().take_while(|byte| matches!(byte, b'\r' | b'\n')).count();
        1 + line_ends(self.text).take_while(|&end| end <= row.offset + blank).count()
    }

    /// Visits the rows that have a key.
    pub fn for_each(&self, mut visit: impl FnMut(Row<'_>) -> Result<(), String>) -> Result<(), String> {
        for name in [Some(self.key), Some(self.account), self.plan].into_iter().flatten().map(|at| &self.header[at]) {
            if self.header.iter().filter(|other| *other == name).count() > 1 {
                return Err(format!("the header has the column `{name}` twice"));
            }
        }
        let mut reader = reader(&self.text[self.header_offset..], self.delimiter);
        let mut record = StringRecord::new();
        while reader.read_record(&mut record).map_err(|error| error.to_string())? {
            let cell = |at: usize| record.get(at).unwrap_or_default().trim();
            let row = Row {
                offset: self.header_offset + record.position().map_or(0, |position| position.byte() as usize),
                key: cell(self.key),
                account: cell(self.account),
                plan: self.plan.map_or("", cell),
            };
            let is_header = row.key.len() < 16
                && row.key.get(..1).is_some_and(|first| first.eq_ignore_ascii_case(&self.header[self.key][..1]))
                && plain_name(row.key) == self.header[self.key]
                && plain_name(row.account) == self.header[self.account];
            let is_comment = cell(0).starts_with("# ") || (cell(0).starts_with('#') && record.len() == 1);
            if row.key.is_empty() || is_header || is_comment {
                continue;
            }
            let reaches_end = self.header_offset + reader.position().byte() as usize == self.text.len();
            match self.fault(&record, row, reaches_end) {
                Some(fault) => return Err(format!("row {}: {fault}", self.line_of(row))),
                None => visit(row)?,
            }
        }
        Ok(())
    }

    fn fault(&self, record: &StringRecord, row: Row<'_>, reaches_end: bool) -> Option<&'static str> {
        let spans_lines = |cell: &str| memchr::memchr2(b'\r', b'\n', cell.as_bytes()).is_some();
        let runs_to_end =
            reaches_end && record.iter().any(spans_lines) && self.text[row.offset..].matches('"').count() % 2 == 1;
        if runs_to_end || [row.key, row.account, row.plan].into_iter().any(spans_lines) {
            Some("a cell runs over several lines; is a closing quote missing?")
        } else if row.account.is_empty() {
            Some("the key has no account")
        } else if record.iter().skip(self.header.len()).any(|cell| !cell.trim().is_empty()) {
            Some("it has more cells than the header; put a cell that holds the separator in quotes")
        } else if [row.key, row.account].into_iter().any(is_rounded_number) {
            Some(
                "a spreadsheet has rounded a long number, as in 1.23E+15; format the column as text and enter it again",
            )
        } else {
            None
        }
    }
}

fn reader(text: &str, delimiter: u8) -> csv::Reader<&[u8]> {
    ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(text.as_bytes())
}

/// The offset after each LF, CRLF or lone CR.
fn line_ends(text: &str) -> impl Iterator<Item = usize> {
    let bytes = text.as_bytes();
    memchr::memchr2_iter(b'\r', b'\n', bytes).filter(|&at| !bytes[at..].starts_with(b"\r\n")).map(|at| at + 1)
}

fn plain_name(cell: &str) -> String {
    cell.chars().filter(char::is_ascii_alphanumeric).map(|c| c.to_ascii_lowercase()).collect()
}

fn is_rounded_number(cell: &str) -> bool {
    cell.starts_with(|c: char| c.is_ascii_digit())
        && cell.split_once("E+").is_some_and(|(digits, exponent)| {
            digits.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'.' | b',')) && exponent.parse::<u8>().is_ok()
        })
}
