//! Seeded random choices, which record each anomaly for the report.

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

pub struct Random {
    rng: Xoshiro256PlusPlus,
    anomalies: Vec<&'static str>,
}

impl Random {
    pub fn new(seed: u64) -> Self {
        Self {
            rng: Xoshiro256PlusPlus::seed_from_u64(seed),
            anomalies: Vec::new(),
        }
    }

    pub fn percent(&mut self, chance: u32) -> bool {
        self.rng.random_ratio(chance, 100)
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.rng.random_range(..limit)
    }

    pub fn word(&mut self) -> u16 {
        self.rng.random()
    }

    pub fn bytes(&mut self, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        self.rng.fill(&mut bytes[..]);
        bytes
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Picks one of the named `choices` with a `chance` in percent, and records its name.
    pub fn anomaly<T: Copy>(&mut self, chance: u32, choices: &[(&'static str, T)]) -> Option<T> {
        let (name, choice) = self.percent(chance).then(|| self.pick(choices))?;
        self.note(name);
        Some(choice)
    }

    pub fn note(&mut self, anomaly: &'static str) {
        self.anomalies.push(anomaly);
    }

    pub fn take_anomalies(&mut self) -> Vec<&'static str> {
        std::mem::take(&mut self.anomalies)
    }
}
