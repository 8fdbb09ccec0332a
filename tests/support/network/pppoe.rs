//! A PPPoE session between two namespaces. Both ends agree on it beforehand, so it needs no pppd.

#![allow(unsafe_code)]

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Result, ensure};
use socket2::{Domain, Protocol, Socket, Type};

use crate::network::{Cabling, Link, Namespace, Veth};
use crate::rig::ip;

// From `linux/ppp-ioctl.h`.
const PPPIOCGCHAN: u32 = 0x8004_7437;
const PPPIOCATTCHAN: u32 = 0x4004_7438;
const PPPIOCCONNECT: u32 = 0x4004_743a;
const PPPIOCNEWUNIT: u32 = 0xc004_743e;

/// The session lasts as long as these descriptors.
#[derive(Default)]
pub struct Pppoe(RefCell<Vec<OwnedFd>>);

impl Pppoe {
    /// The device beneath each end.
    pub const NIC: &str = "dsl";
}

impl Cabling for Pppoe {
    fn connect(&self, ends: [(&Namespace, &str); 2]) -> Result<[Link; 2]> {
        let nics = Veth::WIRE.connect(ends.map(|(namespace, _)| (namespace, Self::NIC)))?;
        for ((namespace, name), other) in ends.into_iter().zip(nics.iter().rev()) {
            let mac = other.mac()?;
            self.0
                .borrow_mut()
                .extend(namespace.enter(|| open_session(mac))?);
            ip(namespace, &format!("link set ppp0 name {name} mtu 1492"));
            ip(namespace, &format!("link set {name} up"));
        }
        let [far, port] = ends.map(|(namespace, name)| namespace.link(name));
        Ok([far?, port?])
    }
}

/// Makes the device `ppp0`.
fn open_session(other_end: [u8; 6]) -> Result<[OwnedFd; 3]> {
    let socket = Socket::new(
        Domain::from(libc::AF_PPPOX),
        Type::STREAM,
        Some(Protocol::from(0)),
    )?;
    // `struct sockaddr_pppox`: family, protocol 0, session 1, the other end, and our device.
    let family = (libc::AF_PPPOX as u16).to_ne_bytes();
    let mut address = [
        &family[..],
        &[0; 4],
        &[0, 1],
        &other_end,
        Pppoe::NIC.as_bytes(),
    ]
    .concat();
    address.resize(30, 0);
    // SAFETY: the kernel reads the 30 bytes of `address`.
    check(unsafe { libc::connect(socket.as_raw_fd(), address.as_ptr().cast(), 30) })?;

    let open = || File::options().read(true).write(true).open("/dev/ppp");
    let (channel, unit) = (open()?, open()?);
    control(&channel, PPPIOCATTCHAN, control(&socket, PPPIOCGCHAN, 0)?)?;
    control(&channel, PPPIOCCONNECT, control(&unit, PPPIOCNEWUNIT, -1)?)?;
    Ok([socket.into(), channel.into(), unit.into()])
}

fn control(file: &impl AsRawFd, request: u32, mut value: i32) -> Result<i32> {
    // SAFETY: each of our requests reads or writes one integer.
    check(unsafe { libc::ioctl(file.as_raw_fd(), request as _, &mut value) })?;
    Ok(value)
}

fn check(result: i32) -> Result<()> {
    ensure!(result >= 0, io::Error::last_os_error());
    Ok(())
}
