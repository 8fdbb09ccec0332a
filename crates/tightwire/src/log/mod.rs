//! The daemon's log: a line on standard error for each event, by level and at a bounded rate.

pub mod output;

use std::collections::HashMap;
use std::fmt::{self, Write as _};
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};
use std::{env, thread};

use tightwire_sandbox::threads::{self, Role};
use tightwire_sys::Error;
use tracing::callsite::Identifier;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

use crate::cli::terminal::escape;

const VARIABLE: &str = "TIGHTWIRE_LOG";
/// Lines that one call site may write at once: room for several about each of 64 tunnels.
const BURST: u32 = 500;
/// After its burst, a call site earns a line this often.
const REFILL: Duration = Duration::from_secs(1);
/// The time from the first line that is left out until the log says how many were.
const SUMMARY_DELAY: Duration = Duration::from_secs(5);

/// Known beforehand, since a lane cannot ask.
static TO_JOURNAL: OnceLock<bool> = OnceLock::new();

pub fn start() {
    let wanted = env::var_os(VARIABLE).unwrap_or_default();
    let level = parse_level(&wanted.to_string_lossy());
    let to_journal = *TO_JOURNAL.get_or_init(is_journal);
    let log = Log::new(move |level, text| {
        output::own_up(|loss| line(to_journal, Level::WARN, loss));
        // One write, so that the lines of threads and hooks do not mix.
        output::write(&line(to_journal, level, text));
    });
    let filter = LevelFilter::from(level.unwrap_or(Level::INFO));
    tracing_subscriber::registry().with(log).with(filter).init();
    if level.is_none() {
        let wanted = wanted.display();
        tracing::warn!("{VARIABLE} is \"{wanted}\", not error, warn, info or debug; using info");
    }
}

pub fn has_started() -> bool {
    TO_JOURNAL.get().is_some()
}

/// An error that takes no lock, since a thread that has failed may hold it.
pub fn last_words(text: &str) {
    output::write(&line(TO_JOURNAL.get() == Some(&true), Level::ERROR, text));
}

fn parse_level(text: &str) -> Option<Level> {
    match text.trim().to_ascii_lowercase().as_str() {
        "error" => Some(Level::ERROR),
        "warn" => Some(Level::WARN),
        "info" | "" => Some(Level::INFO),
        "debug" => Some(Level::DEBUG),
        _ => None,
    }
}

/// The variable is inherited, so it counts only if it names our standard error.
pub fn is_journal() -> bool {
    let ours = rustix::fs::fstat(io::stderr()).map(|it| format!("{}:{}", it.st_dev, it.st_ino));
    ours.is_ok_and(|ours| env::var("JOURNAL_STREAM") == Ok(ours))
}

fn line(to_journal: bool, level: Level, text: &str) -> String {
    let text = escape(text);
    if to_journal {
        // The journal adds its own time, and takes the prefix for a syslog priority.
        let priority = match level {
            Level::ERROR => 3,
            Level::WARN => 4,
            Level::INFO => 6,
            _ => 7,
        };
        return format!("<{priority}>{text}\n");
    }
    let mut time = String::new();
    let _ = SystemTime.format_time(&mut Writer::new(&mut time));
    format!("{time} {level:>5} {text}\n")
}

type Output = dyn Fn(Level, &str) + Send + Sync;

#[derive(Clone)]
struct Log {
    sites: Arc<Mutex<HashMap<Identifier, Site>>>,
    output: Arc<Output>,
}

impl Log {
    fn new(output: impl Fn(Level, &str) + Send + Sync + 'static) -> Self {
        Self {
            sites: Arc::default(),
            output: Arc::new(output),
        }
    }

    fn sites(&self) -> MutexGuard<'_, HashMap<Identifier, Site>> {
        self.sites.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// On a thread, so that the count is told even if the call site falls silent.
    fn summarize_later(
        &self,
        site: Identifier,
        level: Level,
        example: String,
    ) -> Result<(), Error> {
        let log = self.clone();
        let summarize = move || {
            thread::sleep(SUMMARY_DELAY);
            let count = log.sites().get_mut(&site).map_or(0, Site::take_left_out);
            let lines = if count == 1 { "line" } else { "lines" };
            (log.output)(level, &format!("left out {count} {lines} like: {example}"));
        };
        threads::spawn("log", Role::PLAIN, summarize).map(drop)
    }
}

impl<S: Subscriber> Layer<S> for Log {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let (id, level) = (event.metadata().callsite(), *event.metadata().level());
        let now = Instant::now();
        let mut sites = self.sites();
        let site = sites.entry(id.clone()).or_insert_with(|| Site::new(now));
        if site.admit(now) {
            drop(sites);
            (self.output)(level, &text(event));
        } else if !site.awaits_summary {
            site.awaits_summary = self.summarize_later(id, level, text(event)).is_ok();
        }
    }
}

fn text(event: &Event<'_>) -> String {
    let mut text = String::new();
    event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
        let _ = match field.name() {
            "message" => write!(text, "{value:?}"),
            name => write!(text, " {name}={value:?}"),
        };
    });
    text
}

/// One call site's token bucket.
struct Site {
    full_at: Instant,
    left_out: u64,
    awaits_summary: bool,
}

impl Site {
    fn new(now: Instant) -> Self {
        Self {
            full_at: now,
            left_out: 0,
            awaits_summary: false,
        }
    }

    fn admit(&mut self, now: Instant) -> bool {
        let full_at = self.full_at.max(now) + REFILL;
        let has_token = full_at <= now + REFILL * BURST;
        if has_token {
            self.full_at = full_at;
        } else {
            self.left_out += 1;
        }
        has_token
    }

    fn take_left_out(&mut self) -> u64 {
        self.awaits_summary = false;
        std::mem::take(&mut self.left_out)
    }
}

#[cfg(test)]
mod tests {
    use tightwire_config::limits;

    use super::*;

    #[test]
    fn a_site_gets_its_burst_and_then_a_line_a_second() {
        let start = Instant::now();
        let mut site = Site::new(start);
        let mut admitted = |seconds| {
            let now = start + Duration::from_secs(seconds);
            (0..1000).filter(|_| site.admit(now)).count()
        };
        let counts = [0, 0, 3, 86_400].map(&mut admitted);
        assert_eq!(counts, [500, 0, 3, 500]);
        assert!(counts[0] > limits::WARNINGS.max(4 * limits::TUNNELS));
        assert_eq!(site.take_left_out(), 4000 - 1003);
        assert_eq!(site.take_left_out(), 0);
    }

    #[test]
    fn a_flood_is_counted_after_it_ends_and_silences_no_other_site() {
        let (sender, lines) = std::sync::mpsc::channel();
        let log = Log::new(move |_, text| sender.send(text.to_owned()).unwrap());
        tracing::subscriber::with_default(tracing_subscriber::registry().with(log), || {
            (0..2000).for_each(|number| tracing::warn!("flood {number}"));
            tracing::warn!(port = 1, "another");
        });
        // The channel closes once the summary's thread has ended.
        let lines = Vec::from_iter(lines);
        let [flood @ .., another, summary] = &lines[..] else {
            panic!("{lines:?}");
        };
        assert_eq!(another, "another port=1");
        let left_out = 2000 - flood.len();
        assert!(summary.starts_with(&format!("left out {left_out} lines like: flood ")));
    }

    #[test]
    fn text_stays_on_its_line_and_cannot_choose_its_priority() {
        let text = "a\n<0>b\x1b[2J";
        assert_eq!(line(true, Level::WARN, text), "<4>a\\n<0>b\\u{1b}[2J\n");
        assert!(line(false, Level::INFO, text).ends_with("Z  INFO a\\n<0>b\\u{1b}[2J\n"));
    }
}
