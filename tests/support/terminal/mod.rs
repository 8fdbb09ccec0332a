//! `top` on a pseudo-terminal.

#![allow(unsafe_code)]

mod screen;

use crate::{Finished, Process, binary, wait_for};
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::process::Command;

use crate::network::Namespace;
use crate::rig::run;

pub use screen::{Pen, Screen};

pub struct Terminal {
    pub top: Process,
    master: File,
    device: Device,
    first_modes: String,
    output: Vec<u8>,
    size: (usize, usize),
}

/// The slave side of the pseudo-terminal.
struct Device {
    path: String,
    namespace: Namespace,
    /// Keeps the modes after the program has ended.
    _open: File,
}

impl Terminal {
    pub fn run_top(namespace: &Namespace, arguments: &[&str], size: (usize, usize)) -> Self {
        let line = [&[binary().to_str().unwrap(), "top"], arguments].concat();
        Self::run(namespace, &line, size)
    }

    pub fn run(namespace: &Namespace, line: &[&str], size: (usize, usize)) -> Self {
        let master = open("/dev/ptmx");
        let (fd, mut number) = (master.as_raw_fd(), 0u32);
        // SAFETY: the descriptor is open, and TIOCGPTN writes one unsigned int.
        let results = unsafe {
            [
                libc::unlockpt(fd),
                libc::ioctl(fd, libc::TIOCGPTN, &mut number),
            ]
        };
        assert_eq!(results, [0, 0]);
        let path = format!("/dev/pts/{number}");
        let device = Device {
            _open: open(&path),
            namespace: namespace.clone(),
            path,
        };
        device.resize(size);
        let mut shell = Command::new("sh");
        shell.args(["-c", r#"exec setsid --ctty "$@" <"$0" >"$0""#, &device.path]);
        shell.args(line);
        shell.env("TERM", "xterm").env_remove("NO_COLOR");
        Self {
            first_modes: device.stty("-g"),
            top: namespace.spawn(shell).unwrap(),
            output: Vec::new(),
            master,
            device,
            size,
        }
    }

    pub fn press(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    pub fn resize(&mut self, size: (usize, usize)) {
        self.device.resize(size);
        self.size = size;
    }

    pub fn output(&mut self) -> String {
        // The read ends with an error as soon as it would block.
        let _ = self.master.read_to_end(&mut self.output);
        String::from_utf8_lossy(&self.output).into_owned()
    }

    pub fn screen(&mut self) -> Screen {
        Screen::after(&self.output(), self.size.0, self.size.1)
    }

    #[track_caller]
    pub fn wait_until(&mut self, what: &str, is_shown: impl Fn(&str) -> bool) -> Screen {
        let shown = || Ok(Some(self.screen()).filter(|screen| is_shown(&screen.text())));
        match wait_for(what, shown) {
            Ok(screen) => screen,
            Err(error) => panic!("{error}\n{}{}", self.screen().text(), self.top.log()),
        }
    }

    #[track_caller]
    pub fn wait_for(&mut self, text: &str) -> Screen {
        self.wait_until(text, |screen| screen.contains(text))
    }

    pub fn is_restored(&mut self) -> bool {
        let screen = self.screen();
        !screen.is_alternate && !screen.hides_cursor && self.device.stty("-g") == self.first_modes
    }

    /// Closes the terminal, as when a window is closed or SSH loses its connection.
    pub fn hang_up(mut self) -> Finished {
        drop(self.master);
        self.top.finish().unwrap()
    }
}

impl Device {
    fn stty(&self, words: &str) -> String {
        run(&self.namespace, &format!("stty -F {} {words}", self.path))
    }

    fn resize(&self, (columns, rows): (usize, usize)) {
        self.stty(&format!("columns {columns} rows {rows}"));
    }
}

fn open(path: &str) -> File {
    let mut options = File::options();
    options.custom_flags(libc::O_NOCTTY | libc::O_NONBLOCK);
    options.read(true).write(true).open(path).unwrap()
}
