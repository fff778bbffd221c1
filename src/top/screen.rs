//! What is on the screen, and what keys do to it. It touches neither the terminal nor the port.

use std::collections::VecDeque;

use ipnet::IpNet;
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use crate::policy::{Limit, Span};
use crate::zset::Millis;

/// Enough for the widest terminal.
const RATES_KEPT: usize = 400;
const LENGTHS: [&str; 4] = ["1min", "10min", "1h", "1d"];
const DEFAULT_BAN: &str = "10min";
const DEFAULT_BLOCK: &str = "1h";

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

/// The clients of one policy in one network.
pub struct NetworkRow {
    pub network: IpNet,
    pub policy: String,
    pub clients: u64,
    pub used: u64,
    /// Of all that the policy's clients have used.
    pub percent: u64,
    pub refused: u64,
    pub blocked_for: Option<Millis>,
}

impl NetworkRow {
    /// Whether it uses much, spread over clients that may each look modest.
    pub fn stands_out(&self) -> bool {
        self.clients >= 4 && self.percent >= 10
    }
}

/// What a row is about.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Subject {
    Client(ClientId),
    Network(IpNet),
}

/// A client's ban, or a network's block.
pub struct BanRow {
    pub subject: Subject,
    pub left: Millis,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Page {
    /// Below any networks that stand out.
    #[default]
    Clients,
    Networks,
    Bans,
}

/// The rows of a page, in the order in which they are drawn.
#[derive(Default)]
pub struct Rows {
    pub networks: Vec<NetworkRow>,
    pub clients: Vec<ClientRow>,
    pub bans: Vec<BanRow>,
}

impl Rows {
    fn subjects(&self) -> impl Iterator<Item = Subject> {
        let networks = self.networks.iter().map(|row| Subject::Network(row.network));
        let clients = self.clients.iter().map(|row| Subject::Client(row.id.clone()));
        networks.chain(clients).chain(self.bans.iter().map(|row| row.subject.clone()))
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
    /// For a network, that is a block.
    Ban(Subject, &'static str),
    Unban(Subject),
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
    pub page: Page,
    pub rows: Rows,
    pub timeline: Option<Timeline>,
    /// The one policy whose clients are listed.
    pub only: Option<String>,
    /// By name, so that it stays on its subject while rows change places.
    pub chosen: Option<Subject>,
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

    /// The chosen row's place among all rows, or else the first's.
    pub fn selected(&self) -> Option<usize> {
        let chosen = self.rows.subjects().position(|subject| Some(subject) == self.chosen);
        chosen.or(self.rows.subjects().next().map(|_| 0))
    }

    /// Its place among the clients, if a client is selected.
    pub fn selected_client(&self) -> Option<usize> {
        self.selected()?.checked_sub(self.rows.networks.len()).filter(|at| *at < self.rows.clients.len())
    }

    pub fn press(&mut self, key: KeyEvent) -> Step {
        self.notice = None;
        if key.modifiers.contains(KeyModifiers::CONTROL) {
            return if key.code == KeyCode::Char('c') { Step::Quit } else { Step::Stay };
        }
        if let Some(action) = self.unconfirmed.take() {
            return self.answer(action, key.code);
        }
        let selected = self.selected().and_then(|at| self.rows.subjects().nth(at));
        match key.code {
            KeyCode::Esc if self.page != Page::Clients => self.turn_to(Page::Clients),
            KeyCode::Char('q') | KeyCode::Esc => return Step::Quit,
            KeyCode::Down | KeyCode::Char('j') => self.move_by(1),
            KeyCode::Up | KeyCode::Char('k') => self.move_by(-1),
            KeyCode::Tab | KeyCode::Right => self.cycle_policy(1),
            KeyCode::BackTab | KeyCode::Left => self.cycle_policy(self.policies.len()),
            KeyCode::Char('n') => self.turn_to(Page::Networks),
            KeyCode::Char('l') => self.turn_to(Page::Bans),
            KeyCode::Char(letter @ ('r' | 'b' | 'u')) => {
                self.unconfirmed = selected.and_then(|subject| action_for(letter, subject));
            }
            _ => return Step::Stay,
        }
        Step::Refresh
    }

    fn answer(&mut self, action: Action, key: KeyCode) -> Step {
        match (action, key) {
            (action, KeyCode::Char('y' | 'Y')) => return Step::Run(action),
            (Action::Ban(subject, length), KeyCode::Char('b') | KeyCode::Tab) => {
                let next = LENGTHS.into_iter().skip_while(|other| *other != length).nth(1);
                self.unconfirmed = Some(Action::Ban(subject, next.unwrap_or(LENGTHS[0])));
            }
            _ => {}
        }
        Step::Stay
    }

    /// The key that opened a page also leaves it.
    fn turn_to(&mut self, page: Page) {
        self.page = if self.page == page { Page::Clients } else { page };
        self.rows = Rows::default();
        self.chosen = None;
    }

    fn move_by(&mut self, rows: isize) {
        let to = self.selected().map(|at| at.saturating_add_signed(rows));
        self.chosen = to.and_then(|to| self.rows.subjects().take(to + 1).last());
    }

    /// Through all policies together, and then each alone.
    fn cycle_policy(&mut self, by: usize) {
        let names = || self.policies.iter().map(|row| &row.totals.name);
        let at = names().position(|name| Some(name) == self.only.as_ref()).unwrap_or(self.policies.len());
        self.only = names().nth((at + by) % (self.policies.len() + 1)).cloned();
        self.chosen = None;
    }
}

fn action_for(letter: char, subject: Subject) -> Option<Action> {
    Some(match (letter, subject) {
        ('u', subject) => Action::Unban(subject),
        ('r', Subject::Client(id)) => Action::Reset(id),
        ('r', Subject::Network(_)) => return None,
        (_, client @ Subject::Client(_)) => Action::Ban(client, DEFAULT_BAN),
        (_, network) => Action::Ban(network, DEFAULT_BLOCK),
    })
}
