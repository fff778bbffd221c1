//! Drawing a [`Screen`]. On a small terminal, the timeline and the lesser columns give way.

use indicatif::HumanCount as Count;
use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, BorderType, Cell, HighlightSpacing, Paragraph, Row, Sparkline, Table, TableState};

use super::screen::{Action, BanRow, ClientRow, NetworkRow, Page, PolicyRow, Quota, Screen, Subject};
use crate::policy;
use crate::zset::Millis;

const OUTCOME_COLORS: [Color; 2] = [Color::Green, Color::Red];
const LEVELS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
/// Borders and a header.
const TABLE_FRAME: u16 = 3;
const NARROW: u16 = 70;

pub fn draw(frame: &mut Frame<'_>, screen: &Screen) {
    let height = frame.area().height;
    let policies = (screen.policies.len().min(usize::from(height / 4).max(1))) as u16 + TABLE_FRAME;
    let timeline = if height < 20 || screen.selected_client().is_none() { 0 } else { (height / 4).min(12) };
    let [top, middle, bottom, footer] =
        Layout::vertical([Length(policies), Fill(1), Length(timeline), Length(1)]).areas(frame.area());
    draw_policies(frame, screen, top);
    match screen.page {
        Page::Clients => {
            let networks = screen.rows.networks.len() as u16;
            let [upper, lower] =
                Layout::vertical([Length(if networks == 0 { 0 } else { networks + TABLE_FRAME }), Fill(1)])
                    .areas(middle);
            draw_networks(frame, screen, upper);
            draw_clients(frame, screen, lower);
        }
        Page::Networks => draw_networks(frame, screen, middle),
        Page::Bans => draw_bans(frame, screen, middle),
    }
    draw_timeline(frame, screen, bottom);
    frame.render_widget(footer_line(screen, footer.width), footer);
}

fn panel(title: String) -> Block<'static> {
    let block = Block::bordered().border_type(BorderType::Rounded).border_style(Color::DarkGray);
    block.title_style(Color::Reset).title(format!(" {title} ").bold())
}

fn right(text: impl Into<Span<'static>>) -> Cell<'static> {
    Line::from(text.into()).right_aligned().into()
}

fn widest(texts: impl Iterator<Item = usize>, least: usize, most: u16) -> u16 {
    texts.max().unwrap_or(0).max(least).min(most.into()) as u16
}

fn draw_policies(frame: &mut Frame<'_>, screen: &Screen, area: Rect) {
    let label = |row: &PolicyRow| format!("{}{}", row.totals.name, if row.totals.shadow { " (shadow)" } else { "" });
    let names = widest(screen.policies.iter().map(|row| label(row).len()), 6, area.width / 4);
    let room_for_limits = if area.width < NARROW { 0 } else { area.width / 5 };
    let limits = widest(screen.policies.iter().map(|row| row.totals.limits.len()), 5, room_for_limits);
    let spark = area.width.saturating_sub(2 + names + limits + 10 + 9 + 5) / 2;
    let rows = screen.policies.iter().map(|row| {
        // One scale for both, so that they can be compared.
        let visible = || row.rates.iter().skip(row.rates.len().saturating_sub(spark.into()));
        let highest = visible().flatten().copied().fold(f64::MIN_POSITIVE, f64::max);
        let outcomes = OUTCOME_COLORS.into_iter().enumerate().flat_map(|(outcome, color)| {
            let bars: String =
                visible().map(|rates| LEVELS[(rates[outcome] / highest * 7.0).ceil() as usize]).collect();
            let now = row.rates.back().map_or("-".into(), |rates| Count(rates[outcome].round() as u64).to_string());
            [right(now), right(bars.fg(color))]
        });
        Row::new([Cell::from(label(row)), Cell::from(row.totals.limits.clone())].into_iter().chain(outcomes))
    });
    let header = ["policy".into(), "limit".into(), right("admitted/s"), Cell::from(""), right("refused/s")];
    let table = Table::new(rows, [names, limits, 10, spark, 9, spark]).header(Row::new(header).dim());
    let table =
        table.block(panel(format!("weirgate {}", screen.address))).row_highlight_style(Style::new().bold().cyan());
    let only = screen.policies.iter().position(|row| Some(&row.totals.name) == screen.only.as_ref());
    frame.render_stateful_widget(table, area, &mut TableState::default().with_selected(only));
}

fn busiest(what: &str, screen: &Screen) -> Block<'static> {
    panel(screen.only.as_ref().map_or(format!("busiest {what}"), |only| format!("busiest {what} of {only}")))
}

/// A table whose rows can be chosen.
fn draw_list(frame: &mut Frame<'_>, table: Table<'_>, selected: Option<usize>, area: Rect) {
    let table = table.highlight_symbol("> ").highlight_spacing(HighlightSpacing::Always);
    let mut selection = TableState::default().with_selected(selected);
    frame.render_stateful_widget(table.row_highlight_style(Style::new().bold()), area, &mut selection);
}

fn draw_none(frame: &mut Frame<'_>, block: Block<'_>, area: Rect) {
    frame.render_widget(Paragraph::new(" none yet").dim().block(block), area);
}

/// Without the characters that command a terminal or reorder its text.
fn printable(text: &str) -> String {
    text.replace(|c: char| !c.is_ascii_punctuation() && c.escape_debug().len() > 1, "?")
}

fn refusals(count: u64) -> Cell<'static> {
    if count == 0 { Cell::from("") } else { right(Count(count).to_string().red()) }
}

fn draw_networks(frame: &mut Frame<'_>, screen: &Screen, area: Rect) {
    let networks = &screen.rows.networks;
    let block = busiest("networks", screen);
    if networks.is_empty() {
        return draw_none(frame, block, area);
    }
    let row = |row: &NetworkRow| {
        let state = row.blocked_for.map(|left| format!("blocked {}", roughly(left)));
        Row::new([
            Cell::from(row.network.to_string()).fg(if state.is_some() { Color::Red } else { Color::Reset }),
            row.policy.clone().into(),
            right(format!("{}%", row.percent).fg(if row.stands_out() { Color::Yellow } else { Color::Reset })),
            right(Count(row.clients).to_string()),
            right(Count(row.used).to_string()),
            refusals(row.refused),
            state.unwrap_or_default().red().into(),
        ])
    };
    let optional = |width: u16| Length(if area.width < NARROW { 0 } else { width });
    let names = widest(networks.iter().map(|row| row.network.to_string().len()), 7, area.width / 2);
    let policies = widest(networks.iter().map(|row| row.policy.len()), 6, area.width / 8);
    let uses = widest(networks.iter().map(|row| Count(row.used).to_string().len()), 4, area.width / 5);
    let widths = [Length(names), optional(policies), Length(5), optional(7), Length(uses), optional(7), Fill(1)];
    let header = ["network".into(), "policy".into(), right("share"), right("clients"), right("used"), right("refused")];
    let table = Table::new(networks.iter().map(row), widths).header(Row::new(header).dim()).block(block);
    draw_list(frame, table, screen.selected().filter(|at| *at < networks.len()), area);
}

fn draw_bans(frame: &mut Frame<'_>, screen: &Screen, area: Rect) {
    let bans = &screen.rows.bans;
    let block = panel("blocks and bans".into());
    if bans.is_empty() {
        return draw_none(frame, block, area);
    }
    let names = |row: &BanRow| match &row.subject {
        Subject::Client(id) => [id.printable(), printable(&id.policy)],
        Subject::Network(network) => [network.to_string(), "(all)".into()],
    };
    let width = |at: usize, most| Length(widest(bans.iter().map(|row| names(row)[at].len()), 6, most));
    let rows = bans.iter().map(|row| {
        let [name, policy] = names(row).map(Cell::from);
        Row::new([name, policy, right(roughly(row.left)), printable(&row.reason).into()])
    });
    let header = Row::new(["who".into(), "policy".into(), right("left"), "reason".into()]).dim();
    let table = Table::new(rows, [width(0, area.width / 2), width(1, area.width / 5), Length(7), Fill(1)]);
    draw_list(frame, table.header(header).block(block), screen.selected(), area);
}

fn draw_clients(frame: &mut Frame<'_>, screen: &Screen, area: Rect) {
    let block = busiest("clients", screen);
    if screen.rows.clients.is_empty() {
        return draw_none(frame, block, area);
    }
    let used = |row: &ClientRow| {
        row.tightest().map_or("unlimited".into(), |quota| format!("{} of {}", quota.used, quota.limit))
    };
    let column = |text: &dyn Fn(&ClientRow) -> String, least, most| {
        widest(screen.rows.clients.iter().map(|row| text(row).len()), least, most)
    };
    let optional_width = if area.width < NARROW { 0 } else { area.width / 5 };
    let clients = column(&|row| row.id.printable(), 6, area.width * 2 / 5);
    let policies = column(&|row| row.id.policy.clone(), 6, optional_width);
    let uses = column(&used, 4, area.width / 3);
    let states = column(&|row| state(row).content.into(), 0, optional_width);
    let bar = area.width.saturating_sub(2 + 2 + clients + policies + uses + 7 + states + 5);
    let rows = screen.rows.clients.iter().map(|row| {
        Row::new([
            Cell::from(row.id.printable()).fg(if row.banned_for.is_some() { Color::Red } else { Color::Reset }),
            row.id.policy.clone().into(),
            row.tightest().map(|quota| quota_bar(quota, bar)).unwrap_or_default().into(),
            right(used(row)),
            refusals(row.refused),
            state(row).into(),
        ])
    });
    let header = ["client".into(), "policy".into(), "quota".into(), right("used"), right("refused")];
    let table = Table::new(rows, [clients, policies, bar, uses, 7, states].map(Constraint::Length));
    draw_list(frame, table.header(Row::new(header).dim()).block(block), screen.selected_client(), area);
}

fn quota_bar(quota: Quota, width: u16) -> Line<'static> {
    let color = match quota.share() {
        1.0.. => Color::Red,
        0.75.. => Color::Yellow,
        _ => Color::Green,
    };
    let filled = (quota.share().min(1.0) * f64::from(width)).ceil() as usize;
    Line::from(vec!["━".repeat(filled).fg(color), "─".repeat(usize::from(width) - filled).dark_gray()])
}

fn state(row: &ClientRow) -> Span<'static> {
    match (row.banned_for, &row.tier) {
        (Some(left), _) => format!("banned {}", roughly(left)).red(),
        _ if row.overridden => "override".cyan(),
        (_, tier) => tier.clone().unwrap_or_default().dim(),
    }
}

/// Rounded up to one unit.
fn roughly(millis: Millis) -> String {
    if millis == Millis::MAX {
        return "forever".into();
    }
    let unit = [86_400_000, 3_600_000, 60_000].into_iter().find(|unit| millis >= 2 * unit).unwrap_or(1000);
    policy::Span::from_millis(millis.checked_next_multiple_of(unit).unwrap_or(millis)).to_string()
}

fn draw_timeline(frame: &mut Frame<'_>, screen: &Screen, area: Rect) {
    let selected = screen.selected_client().map(|at| &screen.rows.clients[at]);
    let Some((row, timeline)) = selected.zip(screen.timeline.as_ref()).filter(|(row, line)| row.id == line.id) else {
        return frame.render_widget(panel("log".into()), area);
    };
    let quotas: Vec<String> = row.quotas.iter().map(|quota| format!("{} of {}", quota.used, quota.limit)).collect();
    let highest = timeline.counts.iter().max().unwrap_or(&0);
    let block = panel(format!("rate:{}:{}  {}", row.id.policy, row.id.printable(), quotas.join(", ")))
        .title_bottom(format!(" {} ago ", timeline.window).dim())
        .title_bottom(Line::from(format!(" tallest bar: {} ", Count(*highest))).dim().centered())
        .title_bottom(Line::from(" now ").dim().right_aligned());
    frame.render_widget(Sparkline::default().data(&timeline.counts).cyan().block(block), area);
}

fn footer_line(screen: &Screen, width: u16) -> Line<'static> {
    // The keys come first: a long name must not push them off the screen.
    match (&screen.unconfirmed, &screen.error, &screen.notice) {
        (Some(action), ..) => Line::from(format!(" [y/n] {}", question(action))).black().on_yellow(),
        (_, Some(error), _) => Line::from(format!(" {}; trying again", error.escape_debug())).white().on_red(),
        (.., Some(notice)) => Line::from(format!(" {}", notice.replace(char::is_control, " "))).cyan(),
        _ => {
            let keys: &[_] = match (screen.page, screen.selected_client()) {
                (Page::Clients, Some(_)) => {
                    &[("r", "reset"), ("b", "ban"), ("n", "networks"), ("l", "bans"), ("tab", "policy")]
                }
                (Page::Clients, None) => &[("b", "block"), ("n", "networks"), ("l", "bans"), ("tab", "policy")],
                (Page::Networks, _) => {
                    &[("b", "block"), ("u", "unblock"), ("n", "back"), ("l", "bans"), ("tab", "policy")]
                }
                (Page::Bans, _) => &[("u", "lift"), ("l", "back"), ("n", "networks")],
            };
            let keys = [("q", "quit")].into_iter().chain(keys.iter().copied()).chain([("↑↓", "row")]);
            let gap = if width < NARROW { "" } else { " " };
            keys.flat_map(|(key, does)| [format!(" {key} ").bold(), format!("{does}{gap}").dim()]).collect()
        }
    }
}

fn question(action: &Action) -> String {
    match action {
        Action::Reset(id) => format!("reset {} in {}?", id.printable(), id.policy),
        Action::Ban(Subject::Client(id), length) => {
            format!("ban {} from {} for {length}?  (b: another length)", id.printable(), id.policy)
        }
        Action::Ban(Subject::Network(network), length) => format!("block {network} for {length}?  (b: another length)"),
        Action::Unban(Subject::Client(id)) => format!("unban {} in {}?", id.printable(), printable(&id.policy)),
        Action::Unban(Subject::Network(network)) => format!("unblock {network}?"),
    }
}
