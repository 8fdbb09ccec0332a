//! Turns the kernel's error numbers into a cause and a cure.

use std::error::Error;
use std::{io, iter};

use aya::programs::ProgramError;
use rustix::thread::{CapabilitySet, capabilities};
use tightwire_sys::cure_for_shortage;

/// Why XDP is not available. Each message is one line and includes the system's own error.
#[derive(Debug, thiserror::Error)]
pub enum XdpError {
    #[error("XDP needs {missing}; grant that or run as root: {os}")]
    Capability { missing: String, os: io::Error },
    #[error("BPF is forbidden here; check seccomp, security modules and user namespaces: {0}")]
    Forbidden(io::Error),
    #[error("the kernel refused the XDP program; it needs Linux 6.1 with AF_XDP: {0}")]
    Refused(String),
    #[error("the driver has no native XDP at this MTU; lower it or use another NIC: {0}")]
    Unsupported(io::Error),
    #[error("the MTU is too large for XDP; lower it to 3000 or less: {0}")]
    MtuTooLarge(io::Error),
    #[error("another XDP program is attached (see `ip link`); detach it: {0}")]
    Occupied(io::Error),
    #[error("too few queues for XDP; adjust them with `ethtool -L`: {0}")]
    TooFewQueues(io::Error),
    #[error("the driver refused XDP; try a lower MTU, fewer channels or LRO off: {0}")]
    Driver(io::Error),
    #[error("XDP serves at most {limit} {what}")]
    Limit { what: &'static str, limit: u32 },
    #[error("cannot {action}: {}", with_cure(.os))]
    System { action: &'static str, os: io::Error },
}

impl XdpError {
    /// Explains a failure to create the maps or to pass the verifier.
    pub(super) fn loading(error: &(dyn Error + 'static)) -> Self {
        let os = os_error(error);
        match os.raw_os_error() {
            Some(libc::EPERM) => Self::denied(os),
            Some(libc::ENOMEM | libc::EMFILE | libc::ENFILE) => Self::System {
                action: "load the XDP program",
                os,
            },
            // Without CAP_PERFMON, Linux 6.1's verifier rejects narrow stack stores as a leak.
            Some(libc::EACCES) if !holds(CapabilitySet::PERFMON | CapabilitySet::SYS_ADMIN) => {
                let missing = "CAP_PERFMON on this kernel".into();
                Self::Capability { missing, os }
            }
            _ => Self::Refused(match verifier_complaint(error) {
                Some(complaint) => format!("{complaint}: {os}"),
                None => os.to_string(),
            }),
        }
    }

    /// Explains a failure to attach. Drivers agree on few error numbers: for a large MTU, veth
    /// gives ERANGE and others give EOPNOTSUPP or EINVAL.
    pub(super) fn attaching(os: io::Error) -> Self {
        match os.raw_os_error() {
            Some(libc::EPERM) => Self::denied(os),
            Some(libc::EOPNOTSUPP) => Self::Unsupported(os),
            Some(libc::ERANGE) => Self::MtuTooLarge(os),
            Some(libc::EBUSY | libc::EEXIST) => Self::Occupied(os),
            Some(libc::ENOSPC | libc::ENOMEM) => Self::TooFewQueues(os),
            Some(libc::EINVAL) => Self::Driver(os),
            _ => Self::System {
                action: "attach the XDP program",
                os,
            },
        }
    }

    /// Returns the system's error if it was the driver that refused the program.
    pub(crate) fn driver_refusal(&self) -> Option<&io::Error> {
        match self {
            Self::Unsupported(os)
            | Self::MtuTooLarge(os)
            | Self::TooFewQueues(os)
            | Self::Driver(os) => Some(os),
            _ => None,
        }
    }

    pub(super) fn system(action: &'static str, error: &(dyn Error + 'static)) -> Self {
        let os = os_error(error);
        Self::System { action, os }
    }

    fn denied(os: io::Error) -> Self {
        let needed = [
            ("CAP_BPF", CapabilitySet::BPF),
            ("CAP_NET_ADMIN", CapabilitySet::NET_ADMIN),
        ];
        let missing: Vec<_> = needed
            .into_iter()
            .filter(|&(_, capability)| !holds(capability | CapabilitySet::SYS_ADMIN))
            .map(|(name, _)| name)
            .collect();
        if missing.is_empty() {
            return Self::Forbidden(os);
        }
        let missing = missing.join(" and ");
        Self::Capability { missing, os }
    }
}

fn with_cure(os: &io::Error) -> String {
    cure_for_shortage(os).map_or_else(|| os.to_string(), |cure| format!("{os}; {cure}"))
}

/// Whether this thread has any of these capabilities. For BPF, CAP_SYS_ADMIN replaces all others.
fn holds(any: CapabilitySet) -> bool {
    capabilities(None).is_ok_and(|sets| sets.effective.intersects(any))
}

/// Returns the system error behind a library's error, or else the first line of its message.
pub(crate) fn os_error(error: &(dyn Error + 'static)) -> io::Error {
    iter::successors(Some(error), |&error| error.source())
        .find_map(|error| error.downcast_ref::<io::Error>()?.raw_os_error())
        .map(io::Error::from_raw_os_error)
        .unwrap_or_else(|| io::Error::other(error.to_string().lines().next().unwrap_or_default()))
}

/// The verifier's log ends with its complaint, followed by statistics.
fn verifier_complaint(error: &(dyn Error + 'static)) -> Option<String> {
    const STATISTICS: [&str; 4] = [
        "processed ",
        "subprog ",
        "verification time ",
        "stack depth ",
    ];
    let ProgramError::LoadError { verifier_log, .. } = error.downcast_ref()? else {
        return None;
    };
    let log = verifier_log.to_string();
    log.lines()
        .rfind(|line| !line.is_empty() && !STATISTICS.iter().any(|start| line.starts_with(start)))
        .map(str::to_owned)
}

/// The message includes the cure.
impl From<XdpError> for tightwire_sys::Error {
    fn from(error: XdpError) -> Self {
        Self::without_cure(error)
    }
}
