//! Puts the terminal in raw mode, reads its keys, and restores it on exit or on a signal.

use std::io::{self, BufWriter, Stdout};
use std::mem::ManuallyDrop;
use std::panic;
use std::thread::Builder;

use crossbeam::channel::{self, Receiver};
use ratatui::backend::CrosstermBackend;
use ratatui::crossterm::cursor::Show;
use ratatui::crossterm::event::{self, Event};
use ratatui::crossterm::execute;
use ratatui::crossterm::terminal::{
    Clear, ClearType, EnterAlternateScreen, LeaveAlternateScreen, disable_raw_mode, enable_raw_mode,
};
use ratatui::{Frame, Terminal};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

const SIGNALS: [i32; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2];
/// Further input stays in the terminal's own buffer.
const PENDING_INPUTS: usize = 64;

pub enum Input {
    Terminal(io::Result<Event>),
    Signal(i32),
}

/// Dropping it restores the terminal.
pub struct Screen {
    // Ratatui's `Terminal` panics in `drop` if the terminal has hung up.
    terminal: ManuallyDrop<Terminal<CrosstermBackend<BufWriter<Stdout>>>>,
    pub inputs: Receiver<Input>,
}

impl Screen {
    pub fn open() -> io::Result<Self> {
        let (sender, inputs) = channel::bounded(PENDING_INPUTS);
        let (mut signals, forward) = (Signals::new(SIGNALS)?, sender.clone());
        Builder::new().spawn(move || {
            (signals.forever()).try_for_each(|signal| forward.send(Input::Signal(signal)))
        })?;
        // A release build aborts on panic without running `drop`, so the hook restores the
        // terminal.
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            leave();
            report(info);
        }));
        let backend = CrosstermBackend::new(BufWriter::new(io::stdout()));
        let terminal = ManuallyDrop::new(Terminal::new(backend)?);
        let screen = Self { terminal, inputs };
        enter()?;
        // After a hang-up `read` never returns, so it cannot share a thread with the signals.
        let read = move || while sender.send(Input::Terminal(event::read())).is_ok() {};
        Builder::new().spawn(read)?;
        Ok(screen)
    }

    pub fn draw(&mut self, draw: impl FnOnce(&mut Frame)) -> io::Result<()> {
        self.terminal.draw(draw).map(drop)
    }

    /// Restores the terminal, and takes the signal's default action. Returns only after SIGTSTP.
    pub fn raise(&mut self, signal: i32) -> io::Result<()> {
        leave();
        emulate_default_handler(signal)?;
        enter()?;
        // The screen is empty, so the next frame must be compared with an empty one.
        self.terminal.swap_buffers();
        Ok(())
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        leave();
    }
}

fn enter() -> io::Result<()> {
    enable_raw_mode()?;
    execute!(io::stdout(), EnterAlternateScreen, Clear(ClearType::All))
}

/// Errors are ignored: they only mean that the terminal is gone.
fn leave() {
    let _ = disable_raw_mode();
    let _ = execute!(io::stdout(), LeaveAlternateScreen, Show);
}
