//! Feeds damaged input to Tightwire's parsers.
//!
//! A fuzz target is a unit test that calls [`fuzz`], in a module named `fuzz` beside its parser.
//! `cargo test` gives it a fixed series of inputs, and `cargo xtask fuzz` hands it to libFuzzer.

mod guided;
mod mutate;

use std::{env, thread};

use rand::SeedableRng;
use rand::rngs::StdRng;

/// `check` asserts what must hold for any input, and returns whether the parser has accepted it.
/// It must accept all `samples`, from which the inputs are made.
pub fn fuzz(rounds: u32, samples: &[impl AsRef<[u8]>], mut check: impl FnMut(&[u8]) -> bool) {
    let samples = Vec::from_iter(samples.iter().map(AsRef::as_ref));
    for sample in &samples {
        let _shown = ShownOnPanic(sample);
        assert!(check(sample), "a sample is refused");
    }
    if cfg!(feature = "guided")
        && let Ok(arguments) = env::var("TIGHTWIRE_LIBFUZZER")
    {
        guided::run(&arguments, &samples, &mut check);
    }
    let (mut rng, mut accepted) = (StdRng::seed_from_u64(1), 0);
    for _ in 0..rounds {
        let input = mutate::one_of(&samples, &mut rng);
        let _shown = ShownOnPanic(&input);
        accepted += u32::from(check(&input));
    }
    assert!(
        (rounds / 50..rounds).contains(&accepted),
        "{accepted} of {rounds} inputs are accepted, so they test little"
    );
}

/// Takes bytes from the start of an input, to steer the test. Missing bytes read as zero.
pub fn take<const N: usize>(input: &mut &[u8]) -> [u8; N] {
    std::array::from_fn(|_| input.split_off_first().copied().unwrap_or(0))
}

struct ShownOnPanic<'a>(&'a [u8]);

impl Drop for ShownOnPanic<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("The input was b\"{}\"", self.0.escape_ascii());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::fuzz;

    #[test]
    #[should_panic(expected = "out of range")]
    fn a_trusted_length_is_found() {
        fuzz(100, &[b"\x03abc"], |input| {
            (input.split_first()).is_some_and(|(&len, rest)| rest[..len.into()].is_ascii())
        });
    }

    #[test]
    #[should_panic(expected = "PosOverflow")]
    fn a_trusted_number_is_found() {
        fuzz(1000, &["port=80"], |input| {
            let digits = input.strip_prefix(b"port=").unwrap_or_default();
            let is_number = !digits.is_empty() && digits.iter().all(u8::is_ascii_digit);
            is_number && str::from_utf8(digits).unwrap().parse::<u16>().unwrap() > 0
        });
    }

    #[test]
    #[should_panic(expected = "test little")]
    fn a_target_that_refuses_everything_fails() {
        let mut is_first = true;
        fuzz(100, &["sample"], |_| std::mem::take(&mut is_first));
    }
}
