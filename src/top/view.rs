//! Drawing a [`Screen`]. On a small terminal, the timeline and the lesser columns give way.

use indicatif::HumanCount as Count;
use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, BorderType, Cell, Paragraph, Row, Sparkline, Table, TableState};

use super::screen::{Action, ClientRow, PolicyRow, Quota, Screen};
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
    let timeline = if height < 20 { 0 } else { (height / 4).min(12) };
    let [top, middle, bottom, footer] =
        Layout::vertical([Length(policies), Fill(1), Length(timeline), Length(1)]).areas(frame.area());
    draw_policies(frame, screen, top);
    draw_clients(frame, screen, middle);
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

fn draw_clients(frame: &mut Frame<'_>, screen: &Screen, area: Rect) {
    let block =
        panel(screen.only.as_ref().map_or("busiest clients".into(), |only| format!("busiest clients of {only}")));
    if screen.clients.is_empty() {
        return frame.render_widget(Paragraph::new(" none yet").dim().block(block), area);
    }
    let used = |row: &ClientRow| {
        row.tightest().map_or("unlimited".into(), |quota| format!("{} of {}", quota.used, quota.limit))
    };
    let column = |text: &dyn Fn(&ClientRow) -> String, least, most| {
        widest(screen.clients.iter().map(|row| text(row).len()), least, most)
    };
    let optional_width = if area.width < NARROW { 0 } else { area.width / 5 };
    let clients = column(&|row| row.id.printable(), 6, area.width * 2 / 5);
    let policies = column(&|row| row.id.policy.clone(), 6, optional_width);
    let uses = column(&used, 4, area.width / 3);
    let states = column(&|row| state(row).content.into(), 0, optional_width);
    let bar = area.width.saturating_sub(2 + 2 + clients + policies + uses + 7 + states + 5);
    let rows = screen.clients.iter().map(|row| {
        Row::new([
            Cell::from(row.id.printable()).fg(if row.banned_for.is_some() { Color::Red } else { Color::Reset }),
            row.id.policy.clone().into(),
            row.tightest().map(|quota| quota_bar(quota, bar)).unwrap_or_default().into(),
            right(used(row)),
            if row.refused == 0 { Cell::from("") } else { right(Count(row.refused).to_string().red()) },
            state(row).into(),
        ])
    });
    let header = ["client".into(), "policy".into(), "quota".into(), right("used"), right("refused")];
    let table = Table::new(rows, [clients, policies, bar, uses, 7, states].map(Constraint::Length));
    let table = table.header(Row::new(header).dim()).block(block).highlight_symbol("> ");
    let mut selection = TableState::default().with_selected(screen.selected());
    frame.render_stateful_widget(table.row_highlight_style(Style::new().bold()), area, &mut selection);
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
fn roughly(millis: Millis) -> policy::Span {
    let unit = [86_400_000, 3_600_000, 60_000].into_iter().find(|unit| millis >= 2 * unit).unwrap_or(1000);
    policy::Span::from_millis(millis.next_multiple_of(unit))
}

fn draw_timeline(frame: &mut Frame<'_>, screen: &Screen, area: Rect) {
    let selected = screen.selected().map(|at| &screen.clients[at]);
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
    let question = |text: String| Line::from(text).black().on_yellow();
    match (&screen.unconfirmed, &screen.error, &screen.notice) {
        (Some(Action::Reset(id)), ..) => question(format!(" [y/n] reset {} in {}?", id.printable(), id.policy)),
        (Some(Action::Ban(id, length)), ..) => {
            question(format!(" [y/n] ban {} from {} for {length}?  (b: another length)", id.printable(), id.policy))
        }
        (_, Some(error), _) => Line::from(format!(" {}; trying again", error.escape_debug())).white().on_red(),
        (.., Some(notice)) => Line::from(format!(" {}", notice.replace(char::is_control, " "))).cyan(),
        _ => {
            let keys = [("q", "quit"), ("r", "reset"), ("b", "ban"), ("tab", "policy"), ("↑↓", "client")];
            let gap = if width < NARROW { "" } else { "  " };
            keys.into_iter().flat_map(|(key, does)| [format!(" {key} ").bold(), format!("{does}{gap}").dim()]).collect()
        }
    }
}
