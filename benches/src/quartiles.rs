//! A median with its quartiles.

#[derive(Clone, Copy, Debug)]
pub struct Quartiles {
    pub lower: f64,
    pub median: f64,
    pub upper: f64,
}

impl Quartiles {
    /// # Panics
    /// If there are no values.
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values: Vec<_> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        let [lower, median, upper] = [0.25, 0.5, 0.75].map(|share| Self::quantile(&values, share));
        Self {
            lower,
            median,
            upper,
        }
    }

    /// The quartiles of the ratios between values that were measured in the same round.
    pub fn of_ratios(numerators: &[f64], denominators: &[f64]) -> Self {
        Self::of(numerators.iter().zip(denominators).map(|(a, b)| a / b))
    }

    /// The value below which `share` of the sorted values lie.
    pub fn quantile(sorted: &[f64], share: f64) -> f64 {
        let position = share * (sorted.len() - 1) as f64;
        let (below, above) = (sorted[position as usize], sorted[position.ceil() as usize]);
        below + (above - below) * position.fract()
    }

    /// Converts to another unit. `factor` must be positive.
    pub fn times(self, factor: f64) -> Self {
        Self {
            lower: self.lower * factor,
            median: self.median * factor,
            upper: self.upper * factor,
        }
    }
}

/// A single value, such as a prediction.
impl From<f64> for Quartiles {
    fn from(value: f64) -> Self {
        Self::of([value])
    }
}
