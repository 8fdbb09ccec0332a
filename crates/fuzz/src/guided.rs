//! Hands a target to libFuzzer, which keeps the inputs that reach new code.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{CString, c_char, c_int};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, process, ptr, slice, thread};

/// The corpus directory, relative to the working directory.
const CORPUS: &str = "corpus";
/// An input that takes longer than this counts as a hang.
const HANG_TIMEOUT: Duration = Duration::from_secs(20);

type Check<'a> = &'a mut dyn FnMut(&[u8]) -> bool;

thread_local! {
    /// Points to a [`Check`], for which libFuzzer's callback has no argument.
    static CHECK: Cell<*mut ()> = const { Cell::new(ptr::null_mut()) };
}
static HAS_PROGRESSED: AtomicBool = AtomicBool::new(false);

unsafe extern "C" {
    fn LLVMFuzzerRunDriver(
        count: *mut c_int,
        arguments: *mut *const *const c_char,
        callback: unsafe extern "C" fn(*const u8, usize) -> c_int,
    ) -> c_int;
}

/// `arguments` holds libFuzzer's arguments, one on each line.
#[inline]
pub fn run(arguments: &str, samples: &[&[u8]], mut check: Check) -> ! {
    fs::create_dir_all(CORPUS).unwrap();
    for (index, sample) in samples.iter().enumerate() {
        fs::write(format!("{CORPUS}/sample-{index}"), sample).unwrap();
    }
    let words = ["fuzz"].into_iter().chain(arguments.lines());
    let words = Vec::from_iter(words.map(|word| CString::new(word).unwrap()));
    let pointers = Vec::from_iter(words.iter().map(|it| it.as_ptr()).chain([ptr::null()]));
    thread::spawn(watch);
    CHECK.set((&raw mut check).cast());
    let (mut count, mut pointers) = (words.len() as c_int, pointers.as_ptr());
    // SAFETY: the arguments are those of a `main`, and outlive the call.
    process::exit(unsafe { LLVMFuzzerRunDriver(&mut count, &mut pointers, call) })
}

/// A panic aborts here, upon which libFuzzer saves the input.
unsafe extern "C" fn call(bytes: *const u8, len: usize) -> c_int {
    // SAFETY: libFuzzer lends that many bytes, on the thread of `run`, whose `check` is still there.
    unsafe { (*CHECK.get().cast::<Check>())(slice::from_raw_parts(bytes, len)) };
    HAS_PROGRESSED.store(true, Relaxed);
    0
}

/// libFuzzer's own alarm works only on the main thread, where no test runs.
fn watch() {
    loop {
        thread::sleep(HANG_TIMEOUT);
        if !HAS_PROGRESSED.swap(false, Relaxed) {
            eprintln!("One input has taken more than {HANG_TIMEOUT:?}");
            process::abort();
        }
    }
}
