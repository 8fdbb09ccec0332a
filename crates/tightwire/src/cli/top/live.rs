//! The event loop of the live view: it takes reports and key presses, and redraws the screen.

use std::io;
use std::time::{Duration, Instant};

use crossbeam::channel::select;
use ratatui::crossterm::event::{Event, KeyCode, KeyEvent, KeyModifiers};
use signal_hook::consts::SIGTSTP;
use tightwire_sys::Error;

use super::poller::{INTERVAL, Poller, Reports};
use super::screen::{Input, Screen};
use super::view::View;
use crate::Failure;
use crate::api::control_socket;

/// From this age on, the screen says how old its figures are.
const STALE: Duration = Duration::from_secs(3);

/// The tunnel on the screen.
struct Selected {
    name: String,
    reports: Reports,
    updated_at: Instant,
    view: View,
}

pub fn run(first: Poller, may_switch: bool) -> Result<(), Failure> {
    let mut selected = Selected::new(first)?;
    let mut screen = Screen::open().map_err(unusable)?;
    loop {
        // List the tunnels each time, since they start and stop.
        let names = may_switch.then(control_socket::names);
        let names = names.and_then(Result::ok).unwrap_or_default();
        // Handle pending input first, so that a repeating key does not queue up behind redraws.
        if screen.inputs.is_empty() {
            selected.update_notice(&names);
            (screen.draw(|frame| selected.view.draw(frame))).map_err(unusable)?;
        }
        let input = select! {
            recv(screen.inputs) -> input => input.ok(),
            recv(selected.reports) -> report => {
                selected.view.report = report.expect("its thread outlives the receiver");
                selected.updated_at = Instant::now();
                None
            }
            default(INTERVAL) => None,
        };
        let key = match input {
            Some(Input::Terminal(Ok(Event::Key(key)))) => key,
            Some(Input::Terminal(Err(error))) => return Err(unusable(error)),
            Some(Input::Signal(signal)) => {
                screen.raise(signal).map_err(unusable)?;
                continue;
            }
            // A resize needs only the redraw at the top of the loop.
            _ => continue,
        };
        match (key.code, has_control(key)) {
            (KeyCode::Char('q') | KeyCode::Esc, _) | (KeyCode::Char('c'), true) => return Ok(()),
            (KeyCode::Char('z'), true) => screen.raise(SIGTSTP).map_err(unusable)?,
            (KeyCode::Left | KeyCode::Right, _) => {
                if let Some(name) = neighbour(&names, &selected.name, key.code == KeyCode::Right) {
                    selected = Selected::new(Poller::new(name.clone()))?;
                }
            }
            (code, _) => selected.view.press(code),
        }
    }
}

impl Selected {
    fn new(poller: Poller) -> Result<Self, Failure> {
        let waiting = Failure::with_optional_cure(format_args!("asking {}", poller.name), None);
        Ok(Self {
            name: poller.name.clone(),
            reports: poller.spawn()?,
            updated_at: Instant::now(),
            view: View::new(Err(waiting)),
        })
    }

    fn update_notice(&mut self, names: &[String]) {
        let (age, view) = (self.updated_at.elapsed(), &mut self.view);
        view.has_other_tunnels = names.iter().any(|name| *name != self.name);
        view.notice = match names.binary_search(&self.name) {
            _ if age >= STALE => format!("no news for {} s", age.as_secs()),
            Ok(index) if names.len() > 1 => format!("tunnel {} of {}", index + 1, names.len()),
            _ => String::new(),
        };
    }
}

fn has_control(key: KeyEvent) -> bool {
    key.modifiers.contains(KeyModifiers::CONTROL)
}

/// The next or previous of the sorted names, wrapping around. `current` need not be among them.
pub fn neighbour<'a>(names: &'a [String], current: &str, is_next: bool) -> Option<&'a String> {
    let (earlier, later) = names.split_at(names.partition_point(|name| name.as_str() < current));
    let mut others = (later.iter().chain(earlier)).filter(|&name| name != current);
    if is_next {
        others.next()
    } else {
        others.next_back()
    }
}

fn unusable(os: io::Error) -> Failure {
    let error = Error::system("use the terminal", &os);
    error.with_cure("add --once for a plain report").into()
}
