//! The program's hold on a port.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use aya::programs::ProgramFd;
use aya::util::KernelVersion;
use libbpf_rs::XdpFlags;
use tightwire_sys::retry_while;

use super::{Features, XdpError, sys};

/// The first kernel in which `XDP_USE_SG` holds for all sockets of a UMEM.
pub(crate) const MULTI_BUFFER_SINCE: KernelVersion = KernelVersion::new(6, 6, 11);
/// The first kernel whose drivers announce their XDP features.
const FEATURES_SINCE: KernelVersion = KernelVersion::new(6, 3, 0);

/// The loaded program without its maps, for any thread to attach.
#[derive(Clone)]
pub struct Code(pub(super) Arc<ProgramFd>);

/// Keeps the program on a port until it is dropped or the process ends, however it ends.
#[derive(Debug)]
#[must_use = "dropping an attachment detaches the program"]
pub struct Attachment {
    _link: OwnedFd,
}

/// Whether this kernel's AF_XDP sockets take a packet in pieces.
pub(super) fn has_multi_buffer() -> bool {
    KernelVersion::current().is_ok_and(|now| now >= MULTI_BUFFER_SINCE)
}

impl Code {
    /// Attaches in native mode. Never displaces another program, but waits briefly for it to go.
    pub fn attach(&self, ifindex: u32) -> Result<Attachment, XdpError> {
        retry_while(io::ErrorKind::ResourceBusy, || {
            sys::create_native_link(self.0.as_fd(), ifindex)
        })
        .map(|link| Attachment { _link: link })
        .map_err(XdpError::attaching)
    }

    /// Asks the driver what it supports. Only attaching and binding give proof.
    pub fn features(&self, ifindex: u32) -> Result<Features, XdpError> {
        let answer = libbpf_rs::Xdp::new(self.0.as_fd())
            .query(ifindex.cast_signed(), XdpFlags::NONE)
            .map_err(|error| XdpError::system("ask the driver for its XDP features", &error))?;
        let flags = answer.feature_flags;
        // libbpf also reports no features when the kernel is too old for the question.
        let known = flags != 0 || KernelVersion::current().is_ok_and(|now| now >= FEATURES_SINCE);
        Ok(Features::new(
            known.then_some(flags),
            answer.xdp_zc_max_segs,
        ))
    }
}
