//! What must hold for every rule set that a fuzz target has decoded.

use tightwire_packet::{Transport, Tuple};

use crate::{Conntrack, Device, Flow, MergedUdp, Objection, RuleSet};

/// A TCP connection to port 443, from a client's port.
pub(crate) fn flow(is_ipv4: bool, port: u16) -> Flow<'static> {
    let [client, server] = match is_ipv4 {
        true => ["10.0.0.2", "192.0.2.7"],
        false => ["[fd00::2]", "[2001:db8::7]"],
    };
    let tuple = Tuple {
        transport: Transport::Tcp,
        source: format!("{client}:{port}").parse().unwrap(),
        destination: format!("{server}:443").parse().unwrap(),
    };
    let device = |index, name| {
        Some(Device {
            index,
            name,
            is_bridged: false,
        })
    };
    Flow {
        input: device(1, "wg0"),
        output: device(2, "wan0"),
        before: tuple,
        after: tuple,
        conntrack: Some(Conntrack {
            is_reply: true,
            status: 0,
            mark: 0,
        }),
        mark: 0,
    }
}

pub(crate) fn check(rules: &RuleSet) {
    // Knowing the port never brings an objection that an unknown port does not.
    if rules.judge_merged(MergedUdp::Decrypted).is_ok() {
        assert!(rules.judge_merged(MergedUdp::ArrivingAt(443)).is_ok());
    }
    for is_ipv4 in [true, false] {
        let flows = [0, 40000].map(|port| flow(is_ipv4, port));
        let [of_any_port, of_one] = flows.map(|it| rules.judge(&it));
        // Knowing more about a flow never takes a certain drop back.
        if matches!(of_any_port, Err(Objection::Dropped { .. })) {
            assert!(of_one.is_err());
        }
        let [first_of_any, first_of_one] = flows.map(|it| rules.refuses_first(&it));
        assert!(first_of_any.is_none() || first_of_one.is_some());
        if let Err(objection) = of_one.and(rules.judge_assumed(&flows[1])) {
            assert!(!objection.to_string().contains(char::is_control));
        }
    }
}
