//! The network that every contender gets.

use std::path::{Path, PathBuf};

use anyhow::Result;
use tightwire_testbed::network::{Family, Site, Veth, WAN};
use tightwire_testbed::traffic::Pipe;
use tightwire_testbed::{Implementation, Stock, Tunnel};

/// What all measurements share.
pub struct Bench {
    pub peers_folder: PathBuf,
    pub sender_cpu: usize,
    pub gateway_cpu: usize,
}

/// Two sites, of which the far one runs wireguard-go.
pub struct Rig {
    _responder: Stock,
    pub near: Site,
    pub far: Site,
    /// For the near gateway.
    pub tunnel: Tunnel,
}

impl Rig {
    pub fn new(bench: &Bench) -> Result<Self> {
        let (near, far) = (Site::new(0, &Veth::DEFAULT)?, Site::new(1, &Veth::DEFAULT)?);
        near.join(&far, &Veth::DEFAULT)?;
        // A super-packet would reach the peer whole, and count as one. Checksum offload stays on.
        near.gateway
            .link(WAN)?
            .set_features(&[("tx-udp-segmentation", false)])?;

        let (tunnel, theirs) = Tunnel::pair(&near, &far, Family::V4);
        // It only answers handshakes, so any version will do.
        let program = Implementation::WireguardGo;
        let is_built = bench.peers_folder.join(program.program()).is_file();
        let command = program.command(if is_built {
            &bench.peers_folder
        } else {
            Path::new("")
        });
        let responder = Stock::start(command, &far.gateway.confined_to(bench.sender_cpu), &theirs)?;
        Ok(Self {
            _responder: responder,
            near,
            far,
            tunnel,
        })
    }

    /// Completes a handshake, and proves that the peer can open a payload of this length.
    pub fn connect(&self, payload: &[u8]) -> Result<Pipe> {
        let (near, far) = (self.near.host(Family::V4), self.far.host(Family::V4));
        let pipe = Pipe::open(&near, &far)?;
        pipe.carry(payload)?;
        Pipe::open(&far, &near)?.carry(payload)?;
        Ok(pipe)
    }
}
