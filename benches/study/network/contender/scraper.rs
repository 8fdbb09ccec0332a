//! Asks a gateway for its metrics, far more often than Prometheus would.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use tightwire_tests::TIMEOUT;
use tightwire_tests::network::Namespace;

pub const SETTINGS: &[&str] = &["[metrics]", "listen = \"127.0.0.1:9586\""];
const ADDRESS: &str = "127.0.0.1:9586";
pub const SCRAPES_A_SECOND: u32 = 10;

/// The scraper runs on the gateway's CPUs, so the gateway pays for both the client and the server.
pub struct Scraper {
    stop: Sender<()>,
    thread: JoinHandle<Result<()>>,
}

impl Scraper {
    pub fn start(namespace: Namespace) -> Self {
        let (stop, stopped) = mpsc::channel();
        let pause = Duration::from_secs(1) / SCRAPES_A_SECOND;
        let scrape_until_stopped = move || loop {
            scrape()?;
            if stopped.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
                return Ok(());
            }
        };
        let thread = thread::spawn(move || namespace.enter(scrape_until_stopped));
        Self { stop, thread }
    }

    /// Stops the scraper, and fails if any scrape has failed.
    pub fn finish(self) -> Result<()> {
        drop(self.stop);
        self.thread
            .join()
            .map_err(|_| anyhow!("the scraper has panicked"))?
    }
}

fn scrape() -> Result<()> {
    let (mut stream, mut page) = (TcpStream::connect(ADDRESS)?, String::new());
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
    stream.read_to_string(&mut page)?;
    ensure!(
        page.contains("wireguard_sent_bytes_total{"),
        "a scrape has failed: {page}"
    );
    Ok(())
}
