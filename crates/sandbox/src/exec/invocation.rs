//! Starts a program with this process's command line, and with descriptors that only it inherits.
//!
//! `std::process::Command` can pass on a descriptor only if every child may inherit it, or after a
//! `fork`, which would stall the lanes. Nor can a signal handler use it.

use std::ffi::{CString, OsString, c_char, c_int};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::ffi::OsStringExt;
use std::{env, io, ptr};

pub struct Invocation {
    path: CString,
    arguments: Strings,
    environment: Strings,
    descriptors: Vec<RawFd>,
}

/// An array of C strings that ends with a null pointer.
struct Strings {
    pointers: Vec<*mut c_char>,
    _owner: Vec<CString>,
}

impl Invocation {
    /// `program` is open on the program's file, and is among the `descriptors`, since a script's
    /// interpreter opens it again. A variable without a value is removed from the environment.
    pub fn new(
        program: RawFd,
        descriptors: Vec<RawFd>,
        variables: &[(&str, Option<&str>)],
    ) -> Self {
        let kept = env::vars_os().filter(|(name, _)| variables.iter().all(|it| name != it.0));
        let set =
            (variables.iter()).filter_map(|&(name, value)| Some((name.into(), value?.into())));
        let entry = |(name, value): (OsString, OsString)| [name, value].join("=".as_ref());
        Self {
            path: CString::new(format!("/proc/self/fd/{program}")).unwrap_or_default(),
            arguments: Strings::new(env::args_os()),
            environment: Strings::new(kept.chain(set).map(entry)),
            descriptors,
        }
    }

    /// Starts the program as a child, and returns its process ID.
    pub fn spawn(&self, stdin: BorrowedFd<'_>) -> io::Result<i32> {
        let (mut actions, mut id) = (MaybeUninit::uninit(), 0);
        let actions = actions.as_mut_ptr();
        // Duplicating a descriptor onto itself clears its `FD_CLOEXEC`, in the child only.
        let inherited = self.descriptors.iter().map(|&it| (it, it));
        let mut pairs = inherited.chain([(stdin.as_raw_fd(), libc::STDIN_FILENO)]);
        // SAFETY: `actions` is initialised first and destroyed last. The path and both arrays are
        // terminated, and outlive the call.
        unsafe {
            outcome(libc::posix_spawn_file_actions_init(actions))?;
            let added = pairs.try_for_each(|(from, to)| {
                outcome(libc::posix_spawn_file_actions_adddup2(actions, from, to))
            });
            let spawned = added.and_then(|()| {
                outcome(libc::posix_spawn(
                    &mut id,
                    self.path.as_ptr(),
                    actions,
                    ptr::null(),
                    self.arguments.pointers.as_ptr(),
                    self.environment.pointers.as_ptr(),
                ))
            });
            libc::posix_spawn_file_actions_destroy(actions);
            spawned.map(|()| id)
        }
    }

    /// Replaces this process's program, and returns only if that fails. It neither allocates nor
    /// locks. No other thread may start a child from now on, which would inherit the descriptors.
    pub fn exec(&self) -> io::Error {
        // SAFETY: `F_SETFD` only changes a flag. The path and both arrays are terminated.
        unsafe {
            for &descriptor in &self.descriptors {
                libc::fcntl(descriptor, libc::F_SETFD, 0);
            }
            libc::execve(
                self.path.as_ptr(),
                self.arguments.pointers.as_ptr().cast(),
                self.environment.pointers.as_ptr().cast(),
            );
        }
        io::Error::last_os_error()
    }
}

impl Strings {
    fn new(words: impl Iterator<Item = OsString>) -> Self {
        let owner = Vec::from_iter(words.filter_map(|it| CString::new(it.into_vec()).ok()));
        let pointers = owner.iter().map(|it| it.as_ptr().cast_mut());
        Self {
            pointers: pointers.chain([ptr::null_mut()]).collect(),
            _owner: owner,
        }
    }
}

/// The `posix_spawn` functions return their error number.
fn outcome(errno: c_int) -> io::Result<()> {
    match errno {
        0 => Ok(()),
        _ => Err(io::Error::from_raw_os_error(errno)),
    }
}
