//! The only source of randomness. It uses no floating point, so a seed is the same everywhere.

use std::time::Duration;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

pub struct Random(Xoshiro256PlusPlus);

impl Random {
    pub fn new(seed: u64) -> Random {
        Random(Xoshiro256PlusPlus::seed_from_u64(seed))
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.0.random_range(0..limit as u32) as usize
    }

    pub fn one_in(&mut self, cases: usize) -> bool {
        self.below(cases) == 0
    }

    pub fn pick<T: Copy>(&mut self, all: &[T]) -> T {
        all[self.below(all.len())]
    }

    pub fn secret(&mut self) -> [u8; 32] {
        self.0.random()
    }

    /// Each order of magnitude is about as likely as any other.
    pub fn scaled(&mut self, least: u64, most: u64) -> u64 {
        let floor = least << self.0.random_range(0..=(most / least).ilog2());
        self.0.random_range(floor..=most.min(2 * floor))
    }

    pub fn time(&mut self, least: Duration, most: Duration) -> Duration {
        Duration::from_nanos(self.scaled(least.as_nanos() as u64, most.as_nanos() as u64))
    }
}

pub const fn micros(count: u64) -> Duration {
    Duration::from_micros(count)
}

pub const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}
