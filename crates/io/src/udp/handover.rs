//! Takes over the sockets of an earlier process, with the datagrams that wait in them.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use socket2::Socket;

use super::{Listener, MissteeredQueue, Sockets, join, steering};

impl Listener {
    /// The descriptors are in the order of [`Sockets::iter`].
    pub fn inherit(control: Vec<OwnedFd>, lane: Vec<OwnedFd>) -> io::Result<Self> {
        let (for_control, for_lane) = (MissteeredQueue::new()?, MissteeredQueue::new()?);
        let control = Sockets::inherit(control, [for_control.clone(), for_lane.clone()])?;
        let address = control.ipv4[0].local_addr()?.as_socket();
        Ok(Self {
            port: address.map_or(0, |it| it.port()),
            control,
            lane: Sockets::inherit(lane, [for_lane, for_control])?,
        })
    }
}

impl Sockets {
    fn inherit(
        descriptors: Vec<OwnedFd>,
        missteered: [Arc<MissteeredQueue>; 2],
    ) -> io::Result<Self> {
        let is_ipv4 = |socket: &Socket| socket.local_addr().is_ok_and(|it| it.is_ipv4());
        let (ipv4, ipv6): (Vec<_>, _) =
            descriptors.into_iter().map(Socket::from).partition(is_ipv4);
        if ipv4.is_empty() {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        Ok(Self::new(ipv4, ipv6, missteered))
    }

    /// Gives the lanes' sockets one more reader.
    pub fn add_reader(&mut self, mark: Option<u32>) -> io::Result<()> {
        let another = |first: &Socket| {
            let address = first.local_addr()?.as_socket();
            let socket = join(address.ok_or(io::ErrorKind::InvalidInput)?, mark)?;
            socket.set_ip_transparent_v4(first.ip_transparent_v4()?)?;
            Ok::<_, io::Error>(socket)
        };
        let (ipv4, ipv6) = (another(&self.ipv4[0])?, self.ipv6.first().map(another));
        self.ipv6.extend(ipv6.transpose()?);
        self.ipv4.push(ipv4);
        (self.backlogs).resize_with(self.ipv4.len() + self.ipv6.len(), Default::default);
        steering::attach(&self.ipv4[0], true, self.readers())?;
        (self.ipv6.first()).map_or(Ok(()), |it| steering::attach(it, false, self.readers()))
    }
}
