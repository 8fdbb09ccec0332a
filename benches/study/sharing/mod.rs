//! Measures what shared state would cost. These alternatives to the data plane's design exist only
//! here.

mod counter;
mod keys;

use std::time::Duration;

use anyhow::Result;
use tightwire_crypto::{MAX_BATCH, TAG_LEN};

use crate::report::Study;

const ROUNDS: usize = 21;
const TRIAL_TIME: Duration = Duration::from_millis(20);
/// The plaintext length of the smallest frame, where the cost of sharing matters most.
const PLAINTEXT_LEN: usize = 48;

type Messages = [[u8; PLAINTEXT_LEN + TAG_LEN]; MAX_BATCH];
const ZEROED_MESSAGES: Messages = [[0; PLAINTEXT_LEN + TAG_LEN]; MAX_BATCH];

pub fn run(study: &mut Study) -> Result<()> {
    counter::run(study)?;
    keys::run(study)
}
