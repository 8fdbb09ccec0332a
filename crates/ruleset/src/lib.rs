//! Decodes and judges netfilter's rules. Internal to Tightwire: no stable API.

mod flow;
mod objection;

pub use flow::{Conntrack, Device, Flow};
pub use objection::{ChainRef, Family, Objection, RuleRef, Tool, printable};

/// A snapshot of a host's rules. The default has none.
#[derive(Default)]
pub struct RuleSet {
    _private: (),
}

impl RuleSet {
    /// Tells whether the rules treat all further packets of this direction of a flow alike.
    pub fn judge(&self, _flow: &Flow) -> Result<(), Objection> {
        Ok(())
    }
}
