use anyhow::Result;
use clap::ValueEnum;
#[derive(Clone, Copy, ValueEnum)]
pub enum Suite {
    Quick,
    Full,
}
impl Suite {
    pub fn run(self, _m: u32) -> Result<()> {
        Ok(())
    }
}
