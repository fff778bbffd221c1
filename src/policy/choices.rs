//! Going through every client that one request may stand for.
//!
//! A policy reads the request once for each item of a batch, and within an item once for each combination of the
//! values that the application may choose from, such as those of a repeated cookie. Reading finds out what there is to
//! choose, so the usual request is read once and nothing is allocated.

use std::cell::{Cell, RefCell};

use super::problem::Problem;

/// Browsers send a cookie twice when it was set for two paths or domains. Many more is no accident.
pub(super) const MOST_ALTERNATIVES: usize = 4;

/// What has several values.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Subject {
    Cookie(String),
    Account,
    Token,
    BasicUser,
    FormatSuffix,
    ContentEncoding,
}

struct Choice {
    subject: Subject,
    taken: usize,
    count: usize,
}

#[derive(Default)]
pub(super) struct Choices {
    open: RefCell<Vec<Choice>>,
    item: usize,
    /// Zero until a batch is met.
    items: Cell<usize>,
}

impl Choices {
    /// Which of `count` values to take in this reading.
    pub fn pick(&self, count: usize, subject: impl FnOnce() -> Subject) -> Result<usize, Problem> {
        if count <= 1 {
            return Ok(0);
        }
        let subject = subject();
        let mut open = self.open.borrow_mut();
        if let Some(choice) = open.iter().find(|choice| choice.subject == subject) {
            return Ok(choice.taken);
        }
        open.push(Choice { subject, taken: 0, count });
        let combinations: usize = open.iter().map(|choice| choice.count).product();
        if combinations > MOST_ALTERNATIVES { Err(Problem::Repeated) } else { Ok(0) }
    }

    /// Which of a field's `count` items to take in this reading. A field outside the batch has one, for all of them.
    pub fn pick_item(&self, count: usize) -> Result<usize, Problem> {
        if count <= 1 {
            return Ok(0);
        }
        let known = self.items.replace(count);
        if known == 0 || known == count { Ok(self.item) } else { Err(Problem::Repeated) }
    }

    pub fn item(&self) -> usize {
        self.item
    }

    /// Moves on to the next reading, if there is one.
    pub fn advance(&mut self) -> bool {
        for choice in self.open.get_mut() {
            choice.taken = (choice.taken + 1) % choice.count;
            if choice.taken > 0 {
                return true;
            }
        }
        self.item += 1;
        self.item < self.items.get()
    }
}
