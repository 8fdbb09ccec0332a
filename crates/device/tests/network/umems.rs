//! Memory for frames, reused from one start to the next. Zeroing fresh memory would cost a start
//! more than all its packets.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Mutex;

use tightwire_dataplane::geometry::FRAME_SIZE;
use tightwire_dataplane::{Pool, Pools, UmemId};

static SPARE: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

struct Loan(Vec<u8>);

impl Drop for Loan {
    fn drop(&mut self) {
        SPARE.lock().unwrap().push(std::mem::take(&mut self.0));
    }
}

/// Its frames hold what earlier gateways have left, as those of a running gateway do.
pub fn add(pools: &mut Pools, frames: usize) -> UmemId {
    let mut memory = SPARE.lock().unwrap().pop().unwrap_or_default();
    memory.resize(memory.len().max(FRAME_SIZE * (frames + 1)), 0);
    let start = memory.as_mut_ptr();
    let base = start.wrapping_add(start.addr().wrapping_neg() % FRAME_SIZE);
    let (base, owner) = (NonNull::new(base).unwrap(), Box::new(Loan(memory)));
    // SAFETY: aligning skips less than the one spare frame, and the pool now owns the vector.
    pools.add(unsafe { Pool::new(base, FRAME_SIZE, frames, 0, owner) })
}
