//! The loop of the live view: reports and keys in, frames out.

use std::io;
use std::time::{Duration, Instant};

use crossbeam::channel::select;
use ratatui::crossterm::event::{Event, KeyCode, KeyEvent, KeyModifiers};
use signal_hook::consts::SIGTSTP;
use tightwire_sys::Error;

use super::screen::{Input, Screen};
use super::view::View;
use super::watch::{INTERVAL, Reports, Watch};
use crate::Failure;
use crate::api::control_socket;

/// From this age on, the screen says how old its figures are.
const STALE: Duration = Duration::from_secs(3);

/// The tunnel on the screen.
struct Subject {
    name: String,
    reports: Reports,
    heard_at: Instant,
    view: View,
}

pub fn run(first: Watch, may_switch: bool) -> Result<(), Failure> {
    let mut subject = Subject::new(first)?;
    let mut screen = Screen::open().map_err(unusable)?;
    loop {
        // Tunnels come and go.
        let names = may_switch.then(control_socket::names);
        let names = names.and_then(Result::ok).unwrap_or_default();
        // A key that repeats must not get ahead of the screen.
        if screen.inputs.is_empty() {
            subject.update_notice(&names);
            (screen.draw(|frame| subject.view.draw(frame))).map_err(unusable)?;
        }
        let input = select! {
            recv(screen.inputs) -> input => input.ok(),
            recv(subject.reports) -> report => {
                subject.view.report = report.expect("its thread outlives the receiver");
                subject.heard_at = Instant::now();
                None
            }
            default(INTERVAL) => None,
        };
        let key = match input {
            Some(Input::Terminal(Ok(Event::Key(key)))) => key,
            Some(Input::Terminal(Err(error))) => return Err(unusable(error)),
            Some(Input::Signal(signal)) => {
                screen.yield_to(signal).map_err(unusable)?;
                continue;
            }
            // Drawing adapts to a new size.
            _ => continue,
        };
        match (key.code, has_control(key)) {
            (KeyCode::Char('q') | KeyCode::Esc, _) | (KeyCode::Char('c'), true) => return Ok(()),
            (KeyCode::Char('z'), true) => screen.yield_to(SIGTSTP).map_err(unusable)?,
            (KeyCode::Left | KeyCode::Right, _) => {
                if let Some(name) = neighbour(&names, &subject.name, key.code == KeyCode::Right) {
                    subject = Subject::new(Watch::new(name.clone()))?;
                }
            }
            (code, _) => subject.view.press(code),
        }
    }
}

impl Subject {
    fn new(watch: Watch) -> Result<Self, Failure> {
        let waiting = Failure::with_optional_cure(format_args!("asking {}", watch.name), None);
        Ok(Self {
            name: watch.name.clone(),
            reports: watch.follow()?,
            heard_at: Instant::now(),
            view: View::new(Err(waiting)),
        })
    }

    fn update_notice(&mut self, names: &[String]) {
        let (age, view) = (self.heard_at.elapsed(), &mut self.view);
        view.has_other_tunnels = names.iter().any(|name| *name != self.name);
        view.notice = match names.binary_search(&self.name) {
            _ if age >= STALE => format!("no news for {} s", age.as_secs()),
            Ok(place) if names.len() > 1 => format!("tunnel {} of {}", place + 1, names.len()),
            _ => String::new(),
        };
    }
}

fn has_control(key: KeyEvent) -> bool {
    key.modifiers.contains(KeyModifiers::CONTROL)
}

/// The next or previous of the sorted names, in a ring. `current` may have left them.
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
