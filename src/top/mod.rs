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
const NOTICE_DURATION: Duration = Duration::from_secs(3);
/// Finding the busiest clients scans every log. The next fetch waits this many times as long as the last one took.
const FETCH_BACKOFF: u32 = 10;

/// Takes over the terminal until the user quits. It fails at once if the port cannot be asked, and later only retries.
pub fn run(mut port: Port) -> io::Result<()> {
    let mut screen = Screen { address: port.address().to_string(), ..Screen::default() };
    screen.update_totals(port.totals().map_err(io::Error::other)?, 1.0);
    let result = ratatui::try_init().and_then(|mut terminal| watch(&mut terminal, &mut port, &mut screen));
    ratatui::restore();
    result
}

fn watch(terminal: &mut DefaultTerminal, port: &mut Port, screen: &mut Screen) -> io::Result<()> {
    let mut last_totals = Instant::now();
    let mut last_attempt = Instant::now();
    let mut stale = true;
    let mut next_fetch = Instant::now();
    let mut last_action = Instant::now();
    loop {
        if last_attempt.elapsed() >= REFRESH {
            last_attempt = Instant::now();
            screen.error = match port.totals() {
                Ok(totals) => {
                    screen.update_totals(
                        totals,
                        (last_attempt - std::mem::replace(&mut last_totals, last_attempt)).as_secs_f64(),
                    );
                    None
                }
                Err(error) => Some(error),
            };
            stale |= last_attempt >= next_fetch;
            screen.notice.take_if(|_| last_action.elapsed() >= NOTICE_DURATION);
        }
        // Keys that are waiting go first, so that holding one down does not queue up round trips.
        if stale && screen.error.is_none() && !event::poll(Duration::ZERO)? {
            let size = terminal.size()?;
            let started = Instant::now();
            screen.error = fetch_rows(port, screen, size.height.into(), size.width.saturating_sub(2).into()).err();
            stale = false;
            next_fetch = started + started.elapsed().min(REFRESH * 3) * FETCH_BACKOFF;
        }
        terminal.draw(|frame| view::draw(frame, screen))?;
        if !event::poll(REFRESH.saturating_sub(last_attempt.elapsed()))? {
            continue;
        }
        match event::read()? {
            Event::Key(key) if key.is_press() => match screen.press(key) {
                Step::Stay => continue,
                Step::Refresh => {}
                Step::Run(action) => {
                    screen.notice = Some(port.run(&action).unwrap_or_else(|refusal| refusal));
                    last_action = Instant::now();
                }
                Step::Quit => return Ok(()),
            },
            Event::Resize(..) => {}
            _ => continue,
        }
        stale = true;
    }
}

fn fetch_rows(port: &mut Port, screen: &mut Screen, rows: usize, columns: usize) -> Result<(), String> {
    screen.rows = port.rows(screen.page, screen.only.as_deref(), screen.chosen.as_ref(), rows)?;
    screen.timeline =
        screen.selected_client().map(|at| port.timeline(&screen.rows.clients[at], columns)).transpose()?;
    Ok(())
}
