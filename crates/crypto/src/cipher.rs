//! [`Cipher`], which splits jobs between the SIMD kernels and aws-lc-rs.

use arrayvec::ArrayVec;

use crate::simd::Simd;
use crate::{Backend, Job, MAX_BATCH, aws_lc};

/// Encrypts (seals) and decrypts (opens) batches. Each thread has its own cipher. Only the
/// constructors allocate.
///
/// Its scratch space holds copies of recent keys, until [`forget_keys`](Self::forget_keys) or drop.
pub struct Cipher {
    backend: Backend,
    /// `None` for the portable back end.
    simd: Option<Simd>,
}

impl Cipher {
    /// A cipher on the fastest back end for this CPU.
    pub fn new() -> Cipher {
        Cipher::on(Backend::best())
    }

    /// A cipher on `backend`, if this CPU can run it.
    pub fn with_backend(backend: Backend) -> Option<Cipher> {
        backend.is_available().then(|| Cipher::on(backend))
    }

    fn on(backend: Backend) -> Cipher {
        Cipher {
            backend,
            simd: Simd::new(backend),
        }
    }

    /// A cipher that never falls back to aws-lc-rs. `None` unless this CPU has `backend`'s kernels.
    #[cfg(test)]
    pub(crate) fn forcing_kernels(backend: Backend) -> Option<Cipher> {
        let simd = Some(Simd::forcing_kernels(backend)?);
        Some(Cipher { backend, simd })
    }

    pub fn backend(&self) -> Backend {
        self.backend
    }

    /// Encrypts each job's text and writes its tag.
    ///
    /// # Panics
    /// If a job's destination is not exactly one tag longer than its text.
    pub fn seal<'a>(&mut self, jobs: impl IntoIterator<Item = Job<'a>>) {
        let mut jobs = jobs.into_iter();
        loop {
            let mut batch = ArrayVec::<_, MAX_BATCH>::new();
            batch.extend(jobs.by_ref().take(MAX_BATCH));
            self.seal_batch(&mut batch);
            if !batch.is_full() {
                return;
            }
        }
    }

    /// As [`Self::seal`], for jobs that the caller has collected.
    #[inline]
    pub fn seal_batch(&mut self, jobs: &mut ArrayVec<Job, MAX_BATCH>) {
        match self.simd_for(jobs.len()) {
            Some(simd) => simd.seal(jobs),
            None => jobs.iter_mut().for_each(aws_lc::seal),
        }
    }

    /// Checks and decrypts each of the first [`MAX_BATCH`] jobs. Bit `i` of the result is set if
    /// job `i` is authentic.
    ///
    /// A job that is forged, or whose buffers do not fit a text and its tag, yields no plaintext:
    /// its destination's text is left as it was, or zeroed.
    #[must_use]
    pub fn open<'a>(&mut self, jobs: impl IntoIterator<Item = Job<'a>>) -> u64 {
        let mut batch = ArrayVec::new();
        batch.extend(jobs.into_iter().take(MAX_BATCH));
        self.open_batch(&mut batch)
    }

    /// As [`Self::open`], for jobs that the caller has collected.
    #[inline]
    #[must_use]
    pub fn open_batch(&mut self, jobs: &mut ArrayVec<Job, MAX_BATCH>) -> u64 {
        match self.simd_for(jobs.len()) {
            Some(simd) => simd.open(jobs),
            None => (jobs.iter_mut().enumerate()).fold(0, |authentic, (i, job)| {
                authentic | u64::from(aws_lc::open(job)) << i
            }),
        }
    }

    pub fn forget_keys(&mut self) {
        if let Some(simd) = &mut self.simd {
            simd.forget_keys();
        }
    }

    /// Returns `None` also for too few jobs, so that a single packet skips the set-up of a batch.
    #[inline]
    fn simd_for(&mut self, jobs: usize) -> Option<&mut Simd> {
        self.simd.as_mut().filter(|simd| simd.takes(jobs))
    }
}

impl Default for Cipher {
    fn default() -> Cipher {
        Cipher::new()
    }
}
