//! `weirgate top`: a live view of a running weirgate, through its admin port.

mod port;
mod screen;
#[cfg(test)]
mod tests;
mod view;

use std::io;
use std::time::{Duration, Instant};

use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event};

pub use port::Port;

use screen::{Screen, Step};

const REFRESH: Duration = Duration::from_secs(1);
const NOTICE_STAYS: Duration = Duration::from_secs(3);
/// Finding the busiest clients scans every log. Where that is slow, it is repeated only after this many times as long.
const REST_AFTER_LOOKING: u32 = 10;

/// Takes over the terminal until the user quits. It fails at once if the port cannot be asked, and later only retries.
pub fn run(mut port: Port) -> io::Result<()> {
    let mut screen = Screen { address: port.address().to_string(), ..Screen::default() };
    screen.take_totals(port.totals().map_err(io::Error::other)?, 1.0);
    let result = ratatui::try_init().and_then(|mut terminal| watch(&mut terminal, &mut port, &mut screen));
    ratatui::restore();
    result
}

fn watch(terminal: &mut DefaultTerminal, port: &mut Port, screen: &mut Screen) -> io::Result<()> {
    let (mut counted, mut tried, mut stale) = (Instant::now(), Instant::now(), true);
    let (mut rested, mut ordered) = (Instant::now(), Instant::now());
    loop {
        if tried.elapsed() >= REFRESH {
            tried = Instant::now();
            screen.trouble = match port.totals() {
                Ok(totals) => {
                    screen.take_totals(totals, (tried - std::mem::replace(&mut counted, tried)).as_secs_f64());
                    None
                }
                Err(trouble) => Some(trouble),
            };
            stale |= tried >= rested;
            screen.notice.take_if(|_| ordered.elapsed() >= NOTICE_STAYS);
        }
        // Keys that are waiting go first, so that holding one down does not queue up round trips.
        if stale && screen.trouble.is_none() && !event::poll(Duration::ZERO)? {
            let (size, started) = (terminal.size()?, Instant::now());
            screen.trouble = look(port, screen, size.height.into(), size.width.saturating_sub(2).into()).err();
            (stale, rested) = (false, started + started.elapsed().min(REFRESH * 3) * REST_AFTER_LOOKING);
        }
        terminal.draw(|frame| view::draw(frame, screen))?;
        if !event::poll(REFRESH.saturating_sub(tried.elapsed()))? {
            continue;
        }
        match event::read()? {
            Event::Key(key) if key.is_press() => match screen.press(key) {
                Step::Stay => continue,
                Step::Look => {}
                Step::Give(order) => {
                    screen.notice = Some(port.give(&order).unwrap_or_else(|refusal| refusal));
                    ordered = Instant::now();
                }
                Step::Quit => return Ok(()),
            },
            Event::Resize(..) => {}
            _ => continue,
        }
        stale = true;
    }
}

fn look(port: &mut Port, screen: &mut Screen, rows: usize, columns: usize) -> Result<(), String> {
    screen.clients = port.clients(screen.only.as_deref(), screen.chosen.as_ref(), rows)?;
    screen.timeline = screen.selected().map(|at| port.timeline(&screen.clients[at], columns)).transpose()?;
    Ok(())
}
