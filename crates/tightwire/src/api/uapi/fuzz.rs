//! Fuzz target: a sequence of UAPI requests.

use tightwire_device::PrefixChange::{Add, Remove};
use tightwire_fuzz::fuzz;

use super::request::{Request, read};

const SAMPLE: &str = "set=1\nprivate_key=KEY\nlisten_port=7\nfwmark=0\nreplace_peers=true\n\
    public_key=KEY\nupdate_only=true\npreshared_key=KEY\nendpoint=[fe80::1%lo]:9\n\
    replace_allowed_ips=true\nallowed_ip=10.0.0.7/24\nallowed_ip=-::/0\nprotocol_version=1\n\
    persistent_keepalive_interval=25\npublic_key=KEY\nendpoint=192.0.2.1:7\nremove=true\n\n\
    get=1\n\n";

#[test]
fn uapi_requests() {
    let sample = SAMPLE.replace("KEY", &"5f".repeat(32));
    fuzz(10_000, &[sample], |mut input| {
        // Use only the device `lo`: when root asks for an unknown one, Linux tries to load a
        // module.
        let mut zones = input.split(|&byte| byte == b'%').skip(1);
        if !zones.all(|zone| zone.starts_with(b"lo]:9\n")) {
            return false;
        }
        let mut has_changed = false;
        while let (before, Some(request)) = (input, read(&mut input).unwrap()) {
            // Even a bad request is read to its empty line and no further.
            let mut lines = before[..before.len() - input.len()].split_inclusive(|&it| it == b'\n');
            assert!(lines.any(|line| line == b"\n") && lines.next().is_none());
            if let Ok(Request::Set(change)) = request {
                for Add(net) | Remove(net) in change.peers.iter().flat_map(|it| &it.prefixes) {
                    assert_eq!(*net, net.trunc());
                }
                has_changed = true;
            }
        }
        has_changed
    });
}
