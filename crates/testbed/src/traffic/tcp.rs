//! Bulk TCP.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::{panic, thread};

use anyhow::{Context, Result, ensure};
use socket2::{Domain, SockRef, Socket, Type};

use super::pattern::{MAX_LENGTH, pattern};
use crate::TIMEOUT;
use crate::network::Host;

/// Sends over one connection until `more`, given the bytes sent, returns false. Returns the byte
/// count once all bytes have arrived and been compared.
pub fn transfer(from: &Host, to: &Host, more: impl FnMut(u64) -> bool) -> Result<u64> {
    let (sender, receiver) = connect(from, to)
        .with_context(|| format!("cannot connect from {} to {}", from.address, to.address))?;
    let (sent, received) = thread::scope(|scope| {
        let receiving = scope.spawn(|| receive(receiver));
        (send(sender, more), receiving.join())
    });
    // A receiver that fails resets the connection, so its error is the cause of the sender's.
    let received = received.unwrap_or_else(|cause| panic::resume_unwind(cause))?;
    let sent = sent?;
    ensure!(received == sent, "TCP delivered {received} of {sent} bytes");
    Ok(sent)
}

/// The two ends of a new connection.
pub fn connect(from: &Host, to: &Host) -> Result<(TcpStream, TcpStream)> {
    let listener = to
        .namespace
        .enter(|| Ok(TcpListener::bind((to.address, 0))?))?;
    let destination = listener.local_addr()?;
    let domain = Domain::for_address(destination);
    let sender = from
        .namespace
        .enter(|| Ok(Socket::new(domain, Type::STREAM, None)?))?;
    sender.bind(&SocketAddr::new(from.address, 0).into())?;
    sender.connect_timeout(&destination.into(), TIMEOUT)?;
    sender.set_write_timeout(Some(TIMEOUT))?;
    // This bounds `accept`.
    SockRef::from(&listener).set_read_timeout(Some(TIMEOUT))?;
    let (receiver, _) = listener.accept()?;
    receiver.set_read_timeout(Some(TIMEOUT))?;
    Ok((sender.into(), receiver))
}

fn send(mut stream: TcpStream, mut more: impl FnMut(u64) -> bool) -> Result<u64> {
    let mut sent = 0;
    while more(sent) {
        stream
            .write_all(pattern(sent, MAX_LENGTH))
            .with_context(|| format!("TCP could send no more than {sent} bytes"))?;
        sent += MAX_LENGTH as u64;
    }
    Ok(sent)
}

fn receive(mut stream: TcpStream) -> Result<u64> {
    let mut buffer = vec![0; MAX_LENGTH];
    let mut received = 0;
    loop {
        let length = match stream.read(&mut buffer) {
            Ok(0) => return Ok(received),
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            result => result.with_context(|| format!("TCP stalled after {received} bytes"))?,
        };
        ensure!(
            buffer[..length] == *pattern(received, length),
            "TCP delivered wrong bytes after the first {received}"
        );
        received += length as u64;
    }
}
