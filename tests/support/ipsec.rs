//! The kernel's IPsec: an ESP tunnel with AES-GCM and fixed keys, set with `ip xfrm`.

use std::net::IpAddr;

use anyhow::Result;
use ipnet::IpNet;

use crate::network::Namespace;

/// One end of the tunnel.
#[derive(Clone, Copy)]
pub struct IpsecEnd {
    /// The outer address.
    pub address: IpAddr,
    /// The network behind this end.
    pub prefix: IpNet,
    /// The key for sending: 16 bytes for AES, and 4 of salt.
    pub key: [u8; 20],
}

/// The namespace's security associations and policies are flushed on drop.
pub struct Ipsec {
    namespace: Namespace,
}

impl Ipsec {
    /// The namespace also needs a route to the remote prefix.
    pub fn start(namespace: &Namespace, local: IpsecEnd, remote: IpsecEnd) -> Result<Self> {
        let ipsec = Self {
            namespace: namespace.clone(),
        };
        for (from, to, directions) in [
            (local, remote, &["out"][..]),
            (remote, local, &["in", "fwd"]),
        ] {
            let outer = format!("src {} dst {} proto esp", from.address, to.address);
            let key: String = from.key.map(|byte| format!("{byte:02x}")).concat();
            namespace.ip(&format!(
                "xfrm state add {outer} spi 0x100 reqid 1 mode tunnel replay-window 4096 \
                 flag esn aead rfc4106(gcm(aes)) 0x{key} 128"
            ))?;
            for direction in directions {
                namespace.ip(&format!(
                    "xfrm policy add src {} dst {} dir {direction} \
                     tmpl {outer} reqid 1 mode tunnel",
                    from.prefix, to.prefix
                ))?;
            }
        }
        Ok(ipsec)
    }
}

impl Drop for Ipsec {
    fn drop(&mut self) {
        // If a flush fails, the state still goes with the namespace.
        let _ = self.namespace.ip("xfrm policy flush");
        let _ = self.namespace.ip("xfrm state flush");
    }
}
