//! What is on the screen, and what keys do to it. It touches neither the terminal nor the port.

use std::collections::VecDeque;

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use crate::policy::{Limit, Span};
use crate::zset::Millis;

/// Enough for the widest terminal.
const RATES_KEPT: usize = 400;
const DEFAULT_BAN: &str = "10min";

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
pub struct ClientId {
    pub policy: String,
    pub client: Vec<u8>,
}

impl ClientId {
    /// An operator can put any bytes in a key's name, so only printable ASCII reaches the terminal.
    pub fn printable(&self) -> String {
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
    pub id: ClientId,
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
    pub id: ClientId,
    pub window: Span,
    pub counts: Vec<u64>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    Reset(ClientId),
    Ban(ClientId, String),
}

#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    Stay,
    /// The selection has moved, so other data is wanted.
    Refresh,
    Run(Action),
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
    pub chosen: Option<ClientId>,
    /// Waits for a yes.
    pub unconfirmed: Option<Action>,
    /// How the last action went.
    pub notice: Option<String>,
    /// Why the figures are stale.
    pub error: Option<String>,
}

impl Screen {
    pub fn update_totals(&mut self, totals: Vec<Totals>, seconds: f64) {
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
        let chosen = self.clients.iter().position(|row| Some(&row.id) == self.chosen.as_ref());
        chosen.or((!self.clients.is_empty()).then_some(0))
    }

    pub fn press(&mut self, key: KeyEvent) -> Step {
        self.notice = None;
        if key.modifiers.contains(KeyModifiers::CONTROL) {
            return if key.code == KeyCode::Char('c') { Step::Quit } else { Step::Stay };
        }
        if let Some(action) = self.unconfirmed.take() {
            return self.answer(action, key.code);
        }
        let selected = self.selected().map(|at| self.clients[at].id.clone());
        match key.code {
            KeyCode::Char('q') | KeyCode::Esc => return Step::Quit,
            KeyCode::Down | KeyCode::Char('j') => self.move_by(1),
            KeyCode::Up | KeyCode::Char('k') => self.move_by(-1),
            KeyCode::Tab | KeyCode::Right => self.cycle_policy(1),
            KeyCode::BackTab | KeyCode::Left => self.cycle_policy(self.policies.len()),
            KeyCode::Char('r') => self.unconfirmed = selected.map(Action::Reset),
            KeyCode::Char('b') => self.unconfirmed = selected.map(|id| Action::Ban(id, DEFAULT_BAN.into())),
            _ => return Step::Stay,
        }
        Step::Refresh
    }

    fn answer(&mut self, action: Action, key: KeyCode) -> Step {
        const BANS: [&str; 4] = ["1min", DEFAULT_BAN, "1h", "1d"];
        match (action, key) {
            (action, KeyCode::Char('y' | 'Y')) => return Step::Run(action),
            (Action::Ban(id, length), KeyCode::Char('b') | KeyCode::Tab) => {
                let next = BANS.iter().cycle().skip_while(|ban| **ban != length).nth(1).unwrap_or(&DEFAULT_BAN);
                self.unconfirmed = Some(Action::Ban(id, next.to_string()));
            }
            _ => {}
        }
        Step::Stay
    }

    fn move_by(&mut self, rows: isize) {
        let to = self.selected().map(|at| at.saturating_add_signed(rows).min(self.clients.len() - 1));
        self.chosen = to.map(|at| self.clients[at].id.clone());
    }

    /// Through all policies together, and then each alone.
    fn cycle_policy(&mut self, by: usize) {
        let names = || self.policies.iter().map(|row| &row.totals.name);
        let at = names().position(|name| Some(name) == self.only.as_ref()).unwrap_or(self.policies.len());
        self.only = names().nth((at + by) % (self.policies.len() + 1)).cloned();
        self.chosen = None;
    }
}
