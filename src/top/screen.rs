//! What is on the screen, and what keys do to it. It touches neither the terminal nor the port.

use std::collections::VecDeque;

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use crate::policy::{Limit, Span};
use crate::zset::Millis;

/// Enough for the widest terminal.
const RATES_KEPT: usize = 400;
const USUAL_BAN: &str = "10min";

/// A policy's running totals.
pub struct Totals {
    pub name: String,
    pub limits: String,
    pub shadow: bool,
    pub admitted: u64,
    pub refused: u64,
}

pub struct PolicyRow {
    pub totals: Totals,
    /// Admitted and refused a second, the newest last.
    pub rates: VecDeque<[f64; 2]>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Who {
    pub policy: String,
    pub client: Vec<u8>,
}

impl Who {
    /// An operator can put any bytes in a key's name, so only printable ASCII reaches the terminal.
    pub fn shown(&self) -> String {
        self.client.escape_ascii().to_string()
    }
}

#[derive(Clone, Copy)]
pub struct Quota {
    pub limit: Limit,
    pub used: u64,
}

impl Quota {
    pub fn share(self) -> f64 {
        self.used as f64 / self.limit.count() as f64
    }
}

pub struct ClientRow {
    pub who: Who,
    pub quotas: Vec<Quota>,
    pub refused: u64,
    pub tier: Option<String>,
    pub banned_for: Option<Millis>,
    pub overridden: bool,
}

impl ClientRow {
    pub fn tightest(&self) -> Option<Quota> {
        self.quotas.iter().copied().max_by(|a, b| a.share().total_cmp(&b.share()))
    }
}

/// One log's entries, counted in equal steps up to the present.
pub struct Timeline {
    pub who: Who,
    pub window: Span,
    pub counts: Vec<u64>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Order {
    Reset(Who),
    Ban(Who, String),
}

#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    Stay,
    /// The selection has moved, so other data is wanted.
    Look,
    Give(Order),
    Quit,
}

#[derive(Default)]
pub struct Screen {
    pub address: String,
    pub policies: Vec<PolicyRow>,
    pub clients: Vec<ClientRow>,
    pub timeline: Option<Timeline>,
    /// The one policy whose clients are listed.
    pub only: Option<String>,
    /// By name, so that it stays on its client while rows change places.
    pub chosen: Option<Who>,
    /// Waits for a yes.
    pub proposed: Option<Order>,
    /// How the last order went.
    pub notice: Option<String>,
    /// Why the figures are stale.
    pub trouble: Option<String>,
}

impl Screen {
    pub fn take_totals(&mut self, totals: Vec<Totals>, seconds: f64) {
        let mut before = std::mem::take(&mut self.policies);
        for totals in totals {
            let mut rates = VecDeque::new();
            if let Some(old) = before.iter_mut().find(|old| old.totals.name == totals.name) {
                // Totals fall when the server restarts.
                let rate = |new: u64, old| new.saturating_sub(old) as f64 / seconds;
                rates = std::mem::take(&mut old.rates);
                rates.push_back([rate(totals.admitted, old.totals.admitted), rate(totals.refused, old.totals.refused)]);
                rates.drain(..rates.len().saturating_sub(RATES_KEPT));
            }
            self.policies.push(PolicyRow { totals, rates });
        }
        self.only.take_if(|only| !self.policies.iter().any(|row| row.totals.name == *only));
    }

    /// The chosen client's row, or else the first.
    pub fn selected(&self) -> Option<usize> {
        let chosen = self.clients.iter().position(|row| Some(&row.who) == self.chosen.as_ref());
        chosen.or((!self.clients.is_empty()).then_some(0))
    }

    pub fn press(&mut self, key: KeyEvent) -> Step {
        self.notice = None;
        if key.modifiers.contains(KeyModifiers::CONTROL) {
            return if key.code == KeyCode::Char('c') { Step::Quit } else { Step::Stay };
        }
        if let Some(order) = self.proposed.take() {
            return self.answer(order, key.code);
        }
        let selected = self.selected().map(|at| self.clients[at].who.clone());
        match key.code {
            KeyCode::Char('q') | KeyCode::Esc => return Step::Quit,
            KeyCode::Down | KeyCode::Char('j') => self.move_by(1),
            KeyCode::Up | KeyCode::Char('k') => self.move_by(-1),
            KeyCode::Tab | KeyCode::Right => self.turn_policy(1),
            KeyCode::BackTab | KeyCode::Left => self.turn_policy(self.policies.len()),
            KeyCode::Char('r') => self.proposed = selected.map(Order::Reset),
            KeyCode::Char('b') => self.proposed = selected.map(|who| Order::Ban(who, USUAL_BAN.into())),
            _ => return Step::Stay,
        }
        Step::Look
    }

    fn answer(&mut self, order: Order, key: KeyCode) -> Step {
        const BANS: [&str; 4] = ["1min", USUAL_BAN, "1h", "1d"];
        match (order, key) {
            (order, KeyCode::Char('y' | 'Y')) => return Step::Give(order),
            (Order::Ban(who, length), KeyCode::Char('b') | KeyCode::Tab) => {
                let next = BANS.iter().cycle().skip_while(|ban| **ban != length).nth(1).unwrap_or(&USUAL_BAN);
                self.proposed = Some(Order::Ban(who, next.to_string()));
            }
            _ => {}
        }
        Step::Stay
    }

    fn move_by(&mut self, rows: isize) {
        let to = self.selected().map(|at| at.saturating_add_signed(rows).min(self.clients.len() - 1));
        self.chosen = to.map(|at| self.clients[at].who.clone());
    }

    /// Through all policies together, and then each alone.
    fn turn_policy(&mut self, by: usize) {
        let names = || self.policies.iter().map(|row| &row.totals.name);
        let at = names().position(|name| Some(name) == self.only.as_ref()).unwrap_or(self.policies.len());
        self.only = names().nth((at + by) % (self.policies.len() + 1)).cloned();
        self.chosen = None;
    }
}
