//! The daemon's log: one line on standard error for each event, rate-limited for each call site.
//!
//! A warning that can repeat for as long as a fault lasts uses `target: "recurring"`, which selects
//! a much lower rate. No caller needs a throttle of its own.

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
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

use crate::text::escape;

pub const VARIABLE: &str = "TIGHTWIRE_LOG";
/// The burst has room for several lines about each of 64 tunnels.
const NORMAL: Rate = Rate {
    burst: 500,
    refill: Duration::from_secs(1),
};
const RECURRING: Rate = Rate {
    burst: 10,
    refill: Duration::from_secs(60),
};
/// Suppressed lines are summarised this many refill intervals after the first of them.
const SUMMARY_DELAY: u32 = 5;

/// Cached at start-up, because a lane's seccomp filter forbids `fstat`.
static TO_JOURNAL: OnceLock<bool> = OnceLock::new();

pub fn start() {
    let wanted = env::var_os(VARIABLE).unwrap_or_default();
    let level = parse_level(&wanted.to_string_lossy());
    let to_journal = *TO_JOURNAL.get_or_init(is_journal);
    let log = Log::new(move |level, text| {
        output::report_loss(|loss| line(to_journal, Level::WARN, loss));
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

/// Logs an error without taking the limiter's lock, which a failed thread may hold.
pub fn log_fatal(text: &str) {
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

/// Whether standard error is the journal. JOURNAL_STREAM is inherited, so it must name our stream.
pub fn is_journal() -> bool {
    let ours = rustix::fs::fstat(io::stderr()).map(|it| format!("{}:{}", it.st_dev, it.st_ino));
    ours.is_ok_and(|ours| env::var("JOURNAL_STREAM") == Ok(ours))
}

fn line(to_journal: bool, level: Level, text: &str) -> String {
    let text = escape(text);
    if to_journal {
        // The journal adds its own timestamp, and reads the prefix as a syslog priority.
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

    /// Reports the suppressed lines from a thread, since the call site may never log again.
    fn summarize_later(&self, site: &'static Metadata, example: String) -> Result<(), Error> {
        let log = self.clone();
        let summarize = move || {
            thread::sleep(Rate::of(site).refill * SUMMARY_DELAY);
            let count = (log.sites().get_mut(&site.callsite())).map_or(0, Site::take_suppressed);
            let lines = if count == 1 { "line" } else { "lines" };
            (log.output)(
                *site.level(),
                &format!("left out {count} {lines} like: {example}"),
            );
        };
        threads::spawn("log", Role::PLAIN, summarize).map(drop)
    }
}

impl<S: Subscriber> Layer<S> for Log {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let (metadata, now) = (event.metadata(), Instant::now());
        let mut sites = self.sites();
        let site = sites.entry(metadata.callsite()).or_insert(Site::new(now));
        if site.admit(Rate::of(metadata), now) {
            drop(sites);
            (self.output)(*metadata.level(), &text(event));
        } else if !site.awaits_summary {
            site.awaits_summary = self.summarize_later(metadata, text(event)).is_ok();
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

/// A call site may write `burst` lines at once, and then one line in each `refill` interval.
struct Rate {
    burst: u32,
    refill: Duration,
}

impl Rate {
    fn of(site: &Metadata) -> Self {
        match site.target() {
            "recurring" => RECURRING,
            _ => NORMAL,
        }
    }
}

/// One call site's token bucket.
struct Site {
    full_at: Instant,
    suppressed: u64,
    awaits_summary: bool,
}

impl Site {
    fn new(now: Instant) -> Self {
        Self {
            full_at: now,
            suppressed: 0,
            awaits_summary: false,
        }
    }

    fn admit(&mut self, Rate { burst, refill }: Rate, now: Instant) -> bool {
        let full_at = self.full_at.max(now) + refill;
        let has_token = full_at <= now + refill * burst;
        if has_token {
            self.full_at = full_at;
        } else {
            self.suppressed += 1;
        }
        has_token
    }

    fn take_suppressed(&mut self) -> u64 {
        self.awaits_summary = false;
        std::mem::take(&mut self.suppressed)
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
            (0..1000).filter(|_| site.admit(NORMAL, now)).count()
        };
        let counts = [0, 0, 3, 86_400].map(&mut admitted);
        assert_eq!(counts, [500, 0, 3, 500]);
        assert!(counts[0] > limits::WARNINGS.max(4 * limits::TUNNELS));
        assert_eq!(site.take_suppressed(), 4000 - 1003);
        assert_eq!(site.take_suppressed(), 0);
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
        let suppressed = 2000 - flood.len();
        assert!(summary.starts_with(&format!("left out {suppressed} lines like: flood ")));
    }

    #[test]
    fn a_recurring_warning_has_a_short_burst() {
        let (sender, lines) = std::sync::mpsc::channel();
        let log = Log::new(move |_, _| sender.send(()).unwrap());
        tracing::subscriber::with_default(tracing_subscriber::registry().with(log), || {
            (0..100).for_each(|_| tracing::warn!(target: "recurring", "again"));
        });
        assert_eq!(lines.try_iter().count(), 10);
    }

    #[test]
    fn text_stays_on_its_line_and_cannot_choose_its_priority() {
        let text = "a\n<0>b\x1b[2J";
        assert_eq!(line(true, Level::WARN, text), "<4>a\\n<0>b\\u{1b}[2J\n");
        assert!(line(false, Level::INFO, text).ends_with("Z  INFO a\\n<0>b\\u{1b}[2J\n"));
    }
}
