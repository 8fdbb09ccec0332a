//! The NICs of the test guest, which are joined in pairs.
//!
//! Each NIC is a tap in an otherwise empty namespace on the host. A bridge joins two taps, and
//! stands for a cable. The tests move a cable's ends into their own namespaces, as they would a
//! veth's.

use serde_json::{Value, json};

use super::machine::Nic;

/// The NIC at the gateway's end of a cable. The far end is always a plain virtio-net.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// The model that `--nic` selects.
    Usual,
    /// virtio-net, whatever `--nic` selects. Only this kind has offloads at its far end.
    Virtio,
    /// virtio-net as most hypervisors offer it, which rules out zero-copy.
    CopyOnly,
    /// virtio-net without indirect descriptors.
    NoIndirect,
    /// virtio-net on a link of [`SLOW_RATE`], so that its transmit ring fills.
    Slow,
    /// VMware's NIC.
    Vmxnet3,
}

/// Each kind, with its number of queues and of cables. The rekey test runs six gateways at once.
const CABLES: [(Kind, u32, usize); 8] = [
    (Kind::Usual, 1, 12),
    (Kind::Usual, 2, 2),
    (Kind::Usual, 4, 2),
    (Kind::Virtio, 1, 1),
    (Kind::CopyOnly, 2, 1),
    (Kind::NoIndirect, 1, 1),
    (Kind::Slow, 1, 1),
    (Kind::Vmxnet3, 1, 1),
];
/// Each igb has a bus of its own, and the firmware has I/O address space for ten.
const MAX_IGB_PER_KIND: usize = 6;
/// The host's namespace must send nothing on the cables. Bridge netfilter is off too, because it
/// would filter the frames and release them from the sender's socket buffer.
const QUIET_NAMESPACE: &str = "
echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6
for setting in /proc/sys/net/bridge/bridge-nf-call-*; do
    if [ -e $setting ]; then echo 0 >$setting; fi
done
";
const SLOW_RATE: &str = "4mbit";
const MAX_MTU: u32 = 9000;
/// PCI slots below this are left to the chipset and the shared directories, and so is slot 31.
const FIRST_SLOT: usize = 10;

#[derive(Clone, Copy)]
struct Cable {
    number: usize,
    kind: Kind,
    queues: u32,
}

#[derive(Clone, Copy)]
enum End {
    Port,
    Far,
}

fn cables(nic: Nic) -> impl Iterator<Item = Cable> {
    let each = CABLES
        .into_iter()
        .map(move |(kind, queues, count)| match nic {
            Nic::Igb => (kind, queues, count.min(MAX_IGB_PER_KIND)),
            Nic::Virtio => (kind, queues, count),
        });
    let each = each.flat_map(|(kind, queues, count)| std::iter::repeat_n((kind, queues), count));
    each.enumerate().map(|(number, (kind, queues))| Cable {
        number,
        kind,
        queues,
    })
}

pub fn qemu_options(nic: Nic) -> String {
    let ends = cables(nic).flat_map(|cable| [(cable, End::Port), (cable, End::Far)]);
    ends.map(|(cable, end)| {
        format!(
            " -netdev {} -device {}",
            cable.tap(end),
            cable.device(end, nic)
        )
    })
    .collect()
}

/// Shell commands that create the taps and bridges, for a new network namespace.
pub fn setup_script(nic: Nic) -> String {
    let mut script = QUIET_NAMESPACE.to_owned();
    for cable in cables(nic) {
        let bridge = format!("cable{}", cable.number);
        script += &format!("ip link add {bridge} up type bridge mcast_snooping 0\n");
        for end in [End::Port, End::Far] {
            let name = cable.name(end);
            let queues = if cable.queues(end) > 1 {
                "multi_queue"
            } else {
                ""
            };
            script += &format!("ip tuntap add {name} mode tap vnet_hdr {queues}\n");
            script += &format!("ip link set {name} mtu {MAX_MTU} master {bridge} up\n");
        }
        if cable.kind == Kind::Slow {
            let far = cable.name(End::Far);
            let shaper = format!("tbf rate {SLOW_RATE} burst 10k limit 1m");
            script += &format!("tc qdisc add dev {far} root {shaper}\n");
        }
    }
    script
}

pub fn description(nic: Nic) -> Value {
    let describe = |cable: Cable| {
        let kind = match cable.kind {
            Kind::Usual => "usual",
            Kind::Virtio => "virtio",
            Kind::CopyOnly => "copy-only",
            Kind::NoIndirect => "no-indirect",
            Kind::Slow => "slow",
            Kind::Vmxnet3 => "vmxnet3",
        };
        let (port, far) = (cable.mac(End::Port), cable.mac(End::Far));
        json!({"kind": kind, "queues": cable.queues, "port": port, "far": far})
    };
    cables(nic).map(describe).collect()
}

impl Cable {
    fn name(self, end: End) -> String {
        format!("tap{}-{}", self.number, end as u8)
    }

    fn mac(self, end: End) -> [u8; 6] {
        [0x02, b't', b'w', 0, self.number as u8, end as u8]
    }

    fn queues(self, end: End) -> u32 {
        match end {
            End::Port => self.queues,
            End::Far => 1,
        }
    }

    fn tap(self, end: End) -> String {
        let (name, queues) = (self.name(end), self.queues(end));
        let tap = format!("tap,id={name},ifname={name},queues={queues}");
        // With a small send buffer, the shaper's backpressure reaches QEMU and then the guest's
        // driver.
        let buffer = match (self.kind, end) {
            (Kind::Slow, End::Port) => ",sndbuf=32768",
            _ => "",
        };
        format!("{tap},script=no,downscript=no,vhost=off{buffer}")
    }

    fn device(self, end: End, nic: Nic) -> String {
        let name = self.name(end);
        let slot = format!(
            "addr={:x}.{},multifunction=on",
            FIRST_SLOT + self.number,
            end as u8
        );
        let vectors = 2 * self.queues(end) + 2;
        let virtio = format!(
            "virtio-net-pci,{slot},disable-legacy=on,mq=on,vectors={vectors},rx_queue_size=1024"
        );
        let model = match (end, self.kind) {
            (End::Far, Kind::Virtio) => virtio,
            // Without offloads, the link carries the frames that a real cable would.
            (End::Far, _) => format!(
                "{virtio},csum=off,guest_csum=off,\
                 host_tso4=off,host_tso6=off,guest_tso4=off,guest_tso6=off"
            ),
            // igb's virtual functions need a bus of their own.
            (End::Port, Kind::Usual) if nic == Nic::Igb => format!(
                "pcie-root-port,id=bus-{name},{slot},chassis={},io-reserve=0 \
                 -device igb,bus=bus-{name}",
                self.number
            ),
            (End::Port, Kind::Vmxnet3) => format!("vmxnet3,{slot}"),
            (End::Port, Kind::CopyOnly) => virtio,
            (End::Port, Kind::NoIndirect) => virtio + ",iommu_platform=on,indirect_desc=off",
            (End::Port, _) => virtio + ",iommu_platform=on",
        };
        let mac = self.mac(end).map(|byte| format!("{byte:02x}")).join(":");
        format!("{model},netdev={name},mac={mac},romfile=")
    }
}
