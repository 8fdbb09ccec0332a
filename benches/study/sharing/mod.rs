//! What sharing costs: the alternatives to the engine's rules, which exist only here.

mod counter;
mod keys;

use std::time::Duration;

use anyhow::Result;
use tightwire_crypto::{MAX_BATCH, TAG_LEN};

use crate::frame::Study;

const ROUNDS: usize = 21;
const TURN: Duration = Duration::from_millis(20);
/// That of the smallest frame, where sharing weighs most.
const TEXT: usize = 48;

type Messages = [[u8; TEXT + TAG_LEN]; MAX_BATCH];
const BLANK: Messages = [[0; TEXT + TAG_LEN]; MAX_BATCH];

pub fn run(study: &mut Study) -> Result<()> {
    counter::run(study)?;
    keys::run(study)
}
