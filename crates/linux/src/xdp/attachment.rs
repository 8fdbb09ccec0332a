//! The program's hold on a port.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use aya::programs::ProgramFd;
use aya::util::KernelVersion;
use libbpf_rs::XdpFlags;

use super::{XdpError, sys};
use crate::retry_while;

/// `enum netdev_xdp_act` of `linux/netdev.h`.
const XDP_ACT_BASIC: u64 = 1 << 0;
const XDP_ACT_REDIRECT: u64 = 1 << 1;
const XDP_ACT_XSK_ZEROCOPY: u64 = 1 << 3;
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

/// What a driver announces. `None` where the kernel cannot say.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Features {
    /// It runs XDP programs itself, and can redirect.
    pub native: Option<bool>,
    pub zero_copy: Option<bool>,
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
        let flags = libbpf_rs::Xdp::new(self.0.as_fd())
            .query(ifindex.cast_signed(), XdpFlags::NONE)
            .map_err(|error| XdpError::system("ask the driver for its XDP features", &error))?
            .feature_flags;
        // libbpf also reports no features when the kernel is too old for the question.
        let known = flags != 0 || KernelVersion::current().is_ok_and(|now| now >= FEATURES_SINCE);
        let has = |wanted| known.then_some(flags & wanted == wanted);
        Ok(Features {
            native: has(XDP_ACT_BASIC | XDP_ACT_REDIRECT),
            zero_copy: has(XDP_ACT_XSK_ZEROCOPY),
        })
    }
}
