//! The Tightwire daemon and its command line. The library has no stable API.

mod api;
mod cli;
mod daemon;
mod failure;
mod log;
mod text;

use std::process::ExitCode;

pub use tightwire_sandbox::secrets::WipingAllocator;

pub use cli::doctor::cure::Cure;
use failure::Failure;

/// Defines the executable, so that the one users run and the one under test cannot differ.
#[macro_export]
macro_rules! executable {
    () => {
        #[global_allocator]
        static ALLOCATOR: $crate::WipingAllocator = $crate::ALLOCATOR;

        fn main() -> std::process::ExitCode {
            $crate::main()
        }
    };
}

pub const ALLOCATOR: WipingAllocator = WipingAllocator {
    on_exhaustion: daemon::exit_out_of_memory,
};

pub fn main() -> ExitCode {
    match cli::run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            cli::terminal::fail(&failure);
            ExitCode::FAILURE
        }
    }
}
