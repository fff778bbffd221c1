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
            stale = true;
        }
        // Keys that are waiting go first, so that holding one down does not queue up round trips.
        if stale && screen.trouble.is_none() && !event::poll(Duration::ZERO)? {
            let size = terminal.size()?;
            screen.trouble = look(port, screen, size.height.into(), size.width.saturating_sub(2).into()).err();
            stale = false;
        }
        terminal.draw(|frame| view::draw(frame, screen))?;
        if !event::poll(REFRESH.saturating_sub(tried.elapsed()))? {
            continue;
        }
        match event::read()? {
            Event::Key(key) if key.is_press() => match screen.press(key) {
                Step::Stay => continue,
                Step::Look => {}
                Step::Give(order) => screen.notice = Some(port.give(&order).unwrap_or_else(|refusal| refusal)),
                Step::Quit => return Ok(()),
            },
            Event::Resize(..) => {}
            _ => continue,
        }
        stale = true;
    }
}

fn look(port: &mut Port, screen: &mut Screen, rows: usize, columns: usize) -> Result<(), String> {
    let names = screen.policies.iter().map(|row| row.totals.name.as_str());
    let names: Vec<&str> = names.filter(|name| screen.only.as_ref().is_none_or(|only| only == name)).collect();
    screen.clients = port.clients(&names, screen.chosen.as_ref(), rows)?;
    screen.timeline = screen.selected().map(|at| port.timeline(&screen.clients[at], columns)).transpose()?;
    Ok(())
}
