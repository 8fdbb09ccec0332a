//! Waits that fail the test when they time out.

use crate::{Gateway, wait_for};

#[track_caller]
pub fn wait_until(what: &str, mut is_done: impl FnMut() -> bool) {
    wait_for(what, || Ok(is_done().then_some(()))).unwrap();
}

/// Returns the gateway's log once it contains `words`.
#[track_caller]
pub fn wait_for_log(gateway: &Gateway, words: &str) -> String {
    let has_words = || Ok(Some(gateway.log()).filter(|log| log.contains(words)));
    wait_for(&format!("the log to say {words}"), has_words).unwrap()
}
