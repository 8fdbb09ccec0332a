//! The saved state, together with the place of its file.

use serde::{Deserialize, Serialize};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct State(pub tightwire_device::state::State);

impl State {
    pub fn record(tunnel: &str) -> super::Record {
        super::state_record(tunnel)
    }
}

impl std::ops::Deref for State {
    type Target = tightwire_device::state::State;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}
