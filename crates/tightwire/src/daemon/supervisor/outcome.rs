//! The result of a reload or a restart, which one program may begin and the next one finish.

use sd_notify::NotifyState;
use serde::{Deserialize, Serialize};

use crate::Failure;
use crate::api::control_socket::Client;
use crate::daemon::systemd;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Operation {
    Reload,
    Restart,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Outcome {
    pub operation: Operation,
    pub warnings: Vec<String>,
    /// The first failure. A step that fails does not keep the other tunnels from theirs.
    failure: Option<Failure>,
}

impl Outcome {
    pub fn begin(operation: Operation) -> Self {
        systemd::notify(NotifyState::Reloading);
        Self {
            operation,
            warnings: Vec::new(),
            failure: None,
        }
    }

    /// Logs a failure at once, since the client gets only the first.
    pub fn note<T>(&mut self, step: Result<T, Failure>) -> Option<T> {
        let verb = match self.operation {
            Operation::Reload => "reload",
            Operation::Restart => "restart",
        };
        let note = |failure| {
            tracing::error!("cannot {verb}: {failure}");
            self.failure.get_or_insert(failure);
        };
        step.map_err(note).ok()
    }

    pub fn finish(self, client: Option<Client>) {
        self.warnings.iter().for_each(|it| tracing::warn!("{it}"));
        systemd::notify(NotifyState::Ready);
        client.inspect(|it| it.answer(self.failure.map_or(Ok(self.warnings), Err)));
    }
}
