//! The entry point.

use crate::{Backend, Job, MAX_BATCH, library};

/// Seals and opens batches. Each thread has its own; only the constructors allocate.
pub struct Cipher {
    backend: Backend,
}

impl Cipher {
    /// A cipher on the fastest back end for this CPU.
    pub fn new() -> Cipher {
        Cipher {
            backend: Backend::best(),
        }
    }

    /// A cipher on `backend`, if this CPU can run it.
    pub fn with_backend(backend: Backend) -> Option<Cipher> {
        backend.is_available().then_some(Cipher { backend })
    }

    pub fn backend(&self) -> Backend {
        self.backend
    }

    /// Encrypts each job's text and writes its tag.
    pub fn seal<'a>(&mut self, jobs: impl IntoIterator<Item = Job<'a>>) {
        jobs.into_iter().for_each(library::seal);
    }

    /// Checks and decrypts each job. Bit `i` of the result is set if job `i` is authentic.
    #[must_use]
    pub fn open<'a>(&mut self, jobs: impl IntoIterator<Item = Job<'a>>) -> u64 {
        (0..MAX_BATCH).zip(jobs).fold(0, |authentic, (i, job)| {
            authentic | u64::from(library::open(job)) << i
        })
    }
}

impl Default for Cipher {
    fn default() -> Cipher {
        Cipher::new()
    }
}
