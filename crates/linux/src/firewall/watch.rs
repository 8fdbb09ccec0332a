//! The thread that repeats the survey.

use std::convert::Infallible;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::Waker;
use std::thread;
use std::time::Duration;

use super::Obstacle;
use super::survey::Survey;
use crate::{Context, Error};

/// iptables-legacy and tcx announce no changes, so there is no way round polling. This leaves half
/// of the promised second to the survey, and merges a burst of changes into one.
const PAUSE: Duration = Duration::from_millis(500);

/// Follows the obstacles in the network namespace of the thread that started it.
pub struct Watch {
    news: Arc<Mutex<Option<Vec<Obstacle>>>>,
    /// Dropping it ends the thread.
    _lifeline: mpsc::Sender<Infallible>,
}

impl Watch {
    /// Surveys once before it returns. Then a thread of its own calls `waker` after each survey
    /// whose result differs.
    pub fn start(waker: Waker) -> Result<Self, Error> {
        let mut survey = Survey::new()?;
        let mut known = survey.run();
        let (lifeline, ended) = mpsc::channel();
        let news = Arc::new(Mutex::new(Some(known.clone())));
        let outbox = Arc::clone(&news);
        let follow = move || {
            while ended.recv_timeout(PAUSE) == Err(RecvTimeoutError::Timeout) {
                let found = survey.run();
                if found != known {
                    known.clone_from(&found);
                    *outbox.lock().unwrap_or_else(PoisonError::into_inner) = Some(found);
                    waker.wake_by_ref();
                }
            }
        };
        let thread = thread::Builder::new().name("firewall".into());
        thread.spawn(follow).to("start the firewall's thread")?;
        Ok(Self {
            news,
            _lifeline: lifeline,
        })
    }

    /// The newest result not yet taken, sorted by place. The first call always gives one.
    pub fn take_news(&self) -> Option<Vec<Obstacle>> {
        self.news
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .take()
    }
}
