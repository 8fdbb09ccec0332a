//! Process-wide safeguards: keys stay out of swap and core dumps, and a failed thread ends the
//! process.

use std::sync::OnceLock;
use std::time::Duration;
use std::{env, io, panic, process};

use tightwire_sandbox::exec::Rescue;
use tightwire_sandbox::secrets;
use tightwire_sandbox::threads::{self, Role, watchdog};
use tightwire_sys::cure_for_shortage;

use crate::Failure;
use crate::log::{self, output};

const VARIABLE: &str = "TIGHTWIRE_HANG_SECONDS";
/// The same as `WatchdogSec` in the systemd units.
const HANG_SECONDS: u32 = 30;
const AFTERMATH: &str = "the leak guard stays, and the next start takes over";

static MEMORY_WARNINGS: OnceLock<Vec<String>> = OnceLock::new();

/// Disables core dumps and swapping. Call this before any key is read.
pub fn protect_memory() {
    MEMORY_WARNINGS.get_or_init(|| {
        let outcomes = [secrets::forbid_dumps(), secrets::forbid_swapping()];
        let errors = outcomes.into_iter().filter_map(Result::err);
        errors.map(|error| error.to_line()).collect()
    });
}

/// The safeguards that Linux has refused, each with its cure.
pub fn missing() -> impl Iterator<Item = String> {
    let warnings = MEMORY_WARNINGS.get().into_iter().flatten().cloned();
    warnings.chain(Role::first_refusal().map(str::to_owned))
}

/// Makes the process abort if any thread panics or hangs, in every build and without systemd too.
pub fn abort_on_thread_failure() -> Result<(), Failure> {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        // C libraries bypass our allocator, and their bindings panic when memory runs out.
        let last = Some(io::Error::last_os_error());
        let shortage = last.filter(|os| os.kind() == io::ErrorKind::OutOfMemory);
        if output::is_open() {
            report(info);
        }
        let cure = shortage.as_ref().and_then(cure_for_shortage);
        let cure = cure.unwrap_or("this is a bug in Tightwire, so please report it");
        let name = threads::current_name();
        abort(&format!("the thread {name} has panicked; {cure}"));
    }));
    let on_hang = |name: &str, limit: Duration| {
        abort(&format!(
            "the thread {name} has hung for {} s; look for a stuck driver in `dmesg`, or raise \
             {VARIABLE} if it was only slow",
            limit.as_secs()
        ));
    };
    Ok(watchdog::start(hang_limit()?, on_hang)?)
}

fn hang_limit() -> Result<Duration, Failure> {
    let seconds = env::var_os(VARIABLE).map_or(Some(HANG_SECONDS), |text| {
        let seconds = text.to_str()?.parse().ok();
        seconds.filter(|seconds| (1..=3600).contains(seconds))
    });
    let seconds = seconds.ok_or_else(|| {
        let cause = format_args!("{VARIABLE} is no number from 1 to 3600");
        Failure::new(cause, "correct it, or leave it unset")
    })?;
    Ok(Duration::from_secs(seconds.into()))
}

/// No hook runs and nothing is removed, as after SIGKILL.
fn abort(why: &str) -> ! {
    match Rescue::is_armed() {
        true => log::log_fatal(why),
        false => log::log_fatal(&format!("{why}; the gateway ends: {AFTERMATH}")),
    }
    process::abort()
}

/// The allocator calls this when memory runs out, in every command.
pub fn exit_out_of_memory() -> ! {
    if Rescue::is_armed() {
        output::write("error: cannot allocate memory\n");
        process::abort();
    }
    output::write(
        "error: cannot allocate memory\n\
         help: free some, or raise the limit on memory (`ulimit -v`, `ulimit -d`); a tunnel that \
         was up keeps its leak guard, and the next start takes over\n",
    );
    // Unlike `process::exit`, this runs nothing that might allocate.
    signal_hook::low_level::exit(1)
}
