//! The request and the answer for one probe of `ping`.

use serde::{Deserialize, Serialize};

use super::status::RefusedHandshake;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Probe {
    pub public_key: String,
    pub timeout_ms: u16,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Answered {
        rtt_ms: f64,
    },
    /// The peer has answered, but its response does not verify.
    Refused(RefusedHandshake),
    Unanswered,
}
