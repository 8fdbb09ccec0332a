//! Attaches the XDP program to a NIC.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use aya::programs::ProgramFd;
use aya::util::KernelVersion;
use libbpf_rs::XdpFlags;
use tightwire_host::driver::LoweredMtu;
use tightwire_sys::retry_while;

use super::{Features, XdpError, sys};

/// The first kernel in which `XDP_USE_SG` holds for all sockets of a UMEM.
pub(crate) const MULTI_BUFFER_SINCE: KernelVersion = KernelVersion::new(6, 6, 11);
/// The first kernel whose drivers announce their XDP features.
const FEATURES_SINCE: KernelVersion = KernelVersion::new(6, 3, 0);

/// The loaded program without its maps, which any thread can attach.
#[derive(Clone)]
pub struct Code(pub(super) Arc<ProgramFd>);

/// Keeps the program on a NIC until this value is dropped or the process ends in any way.
#[derive(Debug)]
#[must_use = "dropping an attachment detaches the program"]
pub struct Attachment {
    link: OwnedFd,
    ifindex: u32,
}

impl Drop for Attachment {
    fn drop(&mut self) {
        // The program must be detached while the MTU is low, and the link closes only later.
        if let Some(_lowered) = LoweredMtu::for_detaching(self.ifindex)
            && let Err(error) = sys::detach_link(self.link.as_fd())
        {
            tracing::warn!("cannot detach the XDP program: {error}");
        }
    }
}

impl AsFd for Attachment {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.link.as_fd()
    }
}

/// Whether this kernel's AF_XDP sockets accept a packet of several fragments.
pub(super) fn has_multi_buffer() -> bool {
    KernelVersion::current().is_ok_and(|now| now >= MULTI_BUFFER_SINCE)
}

impl Code {
    /// Attaches in native mode. Another program is never replaced, but gets a moment to detach.
    pub fn attach(&self, ifindex: u32) -> Result<Attachment, XdpError> {
        retry_while(io::ErrorKind::ResourceBusy, || {
            sys::create_native_link(self.0.as_fd(), ifindex)
        })
        .map(|link| Attachment { link, ifindex })
        .map_err(XdpError::attaching)
    }

    /// Takes the place of an earlier process's program, whose maps go with it.
    pub fn replace(&self, link: OwnedFd, ifindex: u32) -> Result<Attachment, XdpError> {
        sys::update_link(link.as_fd(), self.0.as_fd()).map_err(XdpError::attaching)?;
        Ok(Attachment { link, ifindex })
    }

    /// Asks the driver what it supports. Only attaching and binding prove a feature.
    pub fn features(&self, ifindex: u32) -> Result<Features, XdpError> {
        let reply = libbpf_rs::Xdp::new(self.0.as_fd())
            .query(ifindex.cast_signed(), XdpFlags::NONE)
            .map_err(|error| XdpError::system("ask the driver for its XDP features", &error))?;
        let flags = reply.feature_flags;
        // libbpf also reports no features if the kernel is too old for the query.
        let known = flags != 0 || KernelVersion::current().is_ok_and(|now| now >= FEATURES_SINCE);
        Ok(Features::new(known.then_some(flags), reply.xdp_zc_max_segs))
    }
}
