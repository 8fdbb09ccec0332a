//! One peer's allowed IPs, in the order in which they were added, as `wg show` lists them.

use ipnet::IpNet;

/// A removed prefix leaves a gap, so that removing from a long list takes constant time on average.
#[derive(Default)]
pub struct PrefixList {
    entries: Vec<Option<IpNet>>,
    gaps: usize,
}

impl PrefixList {
    pub fn iter(&self) -> impl Iterator<Item = IpNet> {
        self.entries.iter().flatten().copied()
    }

    /// Most lists are filled once, and then need no room to grow.
    pub fn expect(&mut self, count: usize) {
        if self.entries.is_empty() {
            self.entries = Vec::with_capacity(count);
        }
    }

    /// Returns the prefix's position.
    pub fn push(&mut self, prefix: IpNet) -> u32 {
        self.entries.push(Some(prefix));
        self.entries.len() as u32 - 1
    }

    /// Closes the gaps once they are most of the list. `note_move` then gets each new position.
    pub fn remove(&mut self, position: u32, mut note_move: impl FnMut(IpNet, u32)) {
        self.entries[position as usize] = None;
        self.gaps += 1;
        if 2 * self.gaps > self.entries.len() {
            self.entries.retain(Option::is_some);
            self.gaps = 0;
            (self.iter().zip(0..)).for_each(|(prefix, position)| note_move(prefix, position));
        }
    }
}
