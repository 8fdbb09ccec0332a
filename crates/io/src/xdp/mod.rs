//! Loads the XDP program, attaches it to ports and keeps its maps.
//!
//! One [`Program`] serves all ports and tunnels. It takes two kinds of frame, marks each with a
//! [`Tag`], and passes all others to Linux unchanged. A taken frame has at most one VLAN tag, and an IP
//! header that is sound and has no options, and it holds the whole IP packet, perhaps with padding
//! behind. The program's source is in `ebpf/`; `cargo xtask ebpf` builds it into `program.o`.

mod attachment;
mod error;
mod program;
mod sys;
mod table;

pub(crate) use attachment::MULTI_BUFFER_SINCE;
pub use attachment::{Attachment, Code};
pub use error::XdpError;
pub(crate) use error::os_error;
pub use program::{DeviceSettings, InterfaceSettings, Program};
pub use tightwire_host::netlink::netdev::Features;
pub use tightwire_xdp_abi::{
    Kind, MAX_BYPASS_PREFIXES, MAX_INTERFACES, MAX_LOCAL_ADDRESSES, MAX_PORTS, MAX_QUEUES,
    MAX_TUNNELS, Plain, RpFilter, Tag,
};
