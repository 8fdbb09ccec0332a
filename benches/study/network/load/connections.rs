//! Short connections and long flows from the far host to the near one, with ordinary sockets.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::time::{Duration, Instant};
use std::{panic, thread};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use socket2::SockRef;
use tightwire_tests::TIMEOUT;
use tightwire_tests::network::Host;
use tightwire_tests::traffic::{Stream, pattern, transfer};

/// This many clients keep two cores busy.
const CLIENTS: usize = 8;
const REQUEST_LEN: usize = 100;
const RESPONSE_LEN: usize = 1000;
/// Every queue holds a window, so only a fault loses a datagram.
const STREAM: Stream = Stream {
    flows: 8,
    window: 64,
    lengths: 22..=1392,
};
const TRANSFERS: usize = 4;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Protocol {
    Udp,
    Tcp,
}

/// What became of the datagrams of long flows. TCP repairs its losses, and counts nothing here.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Losses {
    pub sent: u64,
    pub lost: u64,
    pub reordered: u64,
}

/// Returns the connections a second. Each carries a request and a response, as for a small web page.
pub fn short([near, far]: &[Host; 2], duration: Duration) -> Result<f64> {
    let start = Instant::now();
    let client_and_server = |_| {
        let listener = (near.namespace).enter(|| Ok(TcpListener::bind((near.address, 0))?))?;
        let address = listener.local_addr()?;
        thread::scope(|scope| {
            let server = scope.spawn(|| serve(&listener));
            let count = far.namespace.enter(|| {
                let mut count = 0;
                while start.elapsed() < duration {
                    ask(TcpStream::connect_timeout(&address, TIMEOUT)?)?;
                    count += 1;
                }
                Ok(count)
            });
            // This ends the server's `accept`.
            SockRef::from(&listener).shutdown(Shutdown::Read)?;
            (server.join()).unwrap_or_else(|cause| panic::resume_unwind(cause))?;
            count
        })
    };
    let counts: Vec<u32> = in_parallel(CLIENTS, client_and_server)?;
    Ok(f64::from(counts.iter().sum::<u32>()) / start.elapsed().as_secs_f64())
}

fn ask(mut stream: TcpStream) -> Result<()> {
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.write_all(pattern(0, REQUEST_LEN))?;
    let mut response = Vec::with_capacity(RESPONSE_LEN + 1);
    (stream.read_to_end(&mut response)).context("a response did not arrive")?;
    ensure!(response == pattern(1, RESPONSE_LEN), "a response is wrong");
    Ok(())
}

fn serve(listener: &TcpListener) -> Result<()> {
    loop {
        let (mut stream, _) = match listener.accept() {
            Err(error) if error.kind() == ErrorKind::InvalidInput => return Ok(()),
            accepted => accepted?,
        };
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.read_exact(&mut [0; REQUEST_LEN])?;
        stream.write_all(pattern(1, RESPONSE_LEN))?;
    }
}

/// UDP flows go both ways, each in one direction. Every byte is checked.
pub fn long([near, far]: &[Host; 2], protocol: Protocol, duration: Duration) -> Result<Losses> {
    let start = Instant::now();
    let more = |_| start.elapsed() < duration;
    let mut losses = Losses::default();
    if protocol == Protocol::Tcp {
        in_parallel(TRANSFERS, |_| transfer(far, near, more))?;
        return Ok(losses);
    }
    let ends = [(far, near), (near, far)];
    for tally in in_parallel(2, |way| STREAM.run(ends[way].0, ends[way].1, more))? {
        losses.sent += tally.delivered + tally.lost;
        losses.lost += tally.lost;
        losses.reordered += tally.reordered;
    }
    Ok(losses)
}

fn in_parallel<T: Send>(count: usize, work: impl Fn(usize) -> Result<T> + Sync) -> Result<Vec<T>> {
    let work = &work;
    thread::scope(|scope| {
        let threads = Vec::from_iter((0..count).map(|number| scope.spawn(move || work(number))));
        let results = threads.into_iter().map(|thread| thread.join());
        (results.map(|it| it.unwrap_or_else(|cause| panic::resume_unwind(cause)))).collect()
    })
}
