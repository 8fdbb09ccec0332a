//! Every kind of `run:` and `set:` line that doctor prints.
//!
//! Users paste such a line without thinking, so it must neither break traffic nor admit traffic
//! that was refused. Advice that needs the operator's judgement is a `help:` line instead.
//!
//! `tests/support/doctor/cures` matches on this enum, and does not compile until each kind has a
//! scenario in which it is printed and followed.

/// `ValueEnum` gives the test the list of all kinds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Cure {
    BusyPolling,
    Capability,
    DeleteDevice,
    HashByPorts,
    HugePages,
    Install,
    Interrupts,
    Ipv4Forwarding,
    Ipv6Forwarding,
    Ipv6OnNewDevices,
    Keepalive,
    LinkUp,
    ListenPort,
    LoadTun,
    MoveInterrupts,
    NicMtu,
    Offload,
    OpenTun,
    Ports,
    Queues,
    ReceiveRing,
    Reload,
    RespectFirewall,
    Show,
    StopIrqbalance,
    StopWgQuickUnit,
    Sudo,
    SwitchUnits,
    Top,
    TunnelMtu,
    Up,
    WgQuickDown,
    XdpAuto,
}

impl Cure {
    /// Whether `line` is of this kind. No line matches two kinds.
    pub fn matches(self, line: &str) -> bool {
        let starts = |start| line.starts_with(start);
        let ends = |end| line.ends_with(end);
        match self {
            Self::BusyPolling => starts("echo ") && line.contains("/sys/class/net/"),
            Self::Capability => starts("AmbientCapabilities="),
            Self::DeleteDevice => starts("ip link delete "),
            Self::HashByPorts => starts("sysctl ") && ends(".fib_multipath_hash_policy=1"),
            Self::HugePages => starts("echo ") && ends("/nr_hugepages"),
            Self::Install => ends(" bash") || ends(" nftables"),
            Self::Interrupts => starts("interrupts = "),
            Self::Ipv4Forwarding => line == "sysctl -w net.ipv4.ip_forward=1",
            Self::Ipv6Forwarding => starts("sysctl ") && ends(" net.ipv6.conf.all.forwarding=1"),
            Self::Ipv6OnNewDevices => line == "sysctl -w net.ipv6.conf.default.disable_ipv6=0",
            Self::Keepalive => {
                starts("persistent_keepalive = ") || starts("PersistentKeepalive = ")
            }
            Self::LinkUp => starts("ip link set ") && ends(" up"),
            Self::ListenPort => starts("listen_port = ") || starts("ListenPort = "),
            Self::LoadTun => line == "modprobe tun",
            Self::MoveInterrupts => starts("for irq in "),
            Self::NicMtu => starts("ip link set ") && line.contains(" mtu "),
            Self::Offload => starts("ethtool -K "),
            Self::OpenTun => line == "chmod 666 /dev/net/tun",
            Self::Ports => starts("ports = "),
            Self::Queues => starts("ethtool -L "),
            Self::ReceiveRing => starts("ethtool -G "),
            Self::Reload => starts("tightwire reload "),
            Self::RespectFirewall => starts("firewall = \"respect\""),
            Self::Show => starts("tightwire show "),
            Self::StopIrqbalance => line == "systemctl disable --now irqbalance",
            Self::StopWgQuickUnit => starts("systemctl disable --now wg-quick@"),
            Self::Sudo => starts("sudo tightwire doctor"),
            Self::SwitchUnits => starts("systemctl disable wg-quick@"),
            Self::Top => starts("tightwire top "),
            Self::TunnelMtu => starts("mtu = ") || starts("MTU = "),
            Self::Up => starts("tightwire up "),
            Self::WgQuickDown => starts("wg-quick down "),
            Self::XdpAuto => starts("xdp = \"auto\""),
        }
    }
}
