//! `peer add`: gives a new peer addresses and keys, and prints its own configuration.

use ipnet::IpNet;
use tightwire_config::{self as config, parse_prefix};
use tightwire_protocol::{PresharedKey, PrivateKey, PublicKey};

use super::edit::Edit;
use super::{Tunnel, addresses, client_file, qr};
use crate::Failure;
use crate::api::status::Peer;
use crate::cli::{genkey, terminal};
use crate::text::{escape, list};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    tunnel: Tunnel,
    /// A name for the new peer
    #[arg(value_parser = peer_name)]
    peer: String,
    /// The peer's public key, if it keeps its private key to itself [default: make a key pair]
    #[arg(long, value_name = "KEY")]
    public_key: Option<String>,
    /// Make a preshared key too
    #[arg(long)]
    preshared_key: bool,
    /// The peer's addresses in the tunnel [default: the first free one of each family]
    #[arg(long, value_delimiter = ',')]
    address: Vec<std::net::IpAddr>,
    /// The networks behind the peer
    #[arg(long, value_delimiter = ',', value_name = "PREFIX", value_parser = parse_prefix)]
    allowed_ips: Vec<IpNet>,
    #[command(flatten)]
    client: client_file::Options,
    /// Print the peer's file as a QR code, for the WireGuard app of a phone
    #[arg(long, conflicts_with = "public_key")]
    qr: bool,
}

pub fn run(options: Options) -> Result<(), Failure> {
    let mut edit = Edit::begin(&options.tunnel)?;
    let (private_key, public_key) = keys(options.public_key.as_deref())?;
    if edit.public_key() == Some(public_key.to_base64()) {
        return Err(Failure::new(
            "--public-key is this tunnel's own key",
            "give what `wg pubkey` prints on the peer",
        ));
    }
    let others = edit.take_peers();
    refuse_taken(&options, &public_key, &others)?;
    let tunnel = edit.file.tunnel();
    let assignment = addresses::assign(
        &tunnel.addresses,
        &others,
        &edit.file.commented_allowed_ips(),
        &options.address,
        &options.allowed_ips,
    )?;
    let peer = config::Peer {
        name: Some(options.peer.clone()),
        public_key,
        preshared_key: (options.preshared_key).then(|| PresharedKey::generate(&mut rand::rng())),
        endpoint: None,
        allowed_ips: assignment.allowed_ips,
        persistent_keepalive: None,
    };
    let client = client_file::Client {
        private_key,
        addresses: &assignment.addresses,
        preshared_key: peer.preshared_key.as_ref(),
    };
    let mut output = client.file(&options.client, &edit)?;
    if options.qr {
        output = qr::render(&output)?;
    }

    edit.file.add_peer(&peer)?;
    edit.apply(&public_key, Some(&peer))?;
    genkey::warn_if_output_is_public();
    // The private key exists nowhere else, so a peer whose file is lost could never connect.
    terminal::print_only_copy(&*output).inspect_err(|_| edit.undo(&public_key))?;
    terminal::remark(format_args!(
        "added peer {} to {}, with the allowed IPs {}",
        escape(&options.peer),
        options.tunnel.name,
        list(&peer.allowed_ips)
    ));
    Ok(())
}

/// The key is parsed here, because clap's error would repeat a private key that was given by mistake.
fn keys(given: Option<&str>) -> Result<(Option<PrivateKey>, PublicKey), Failure> {
    let Some(text) = given else {
        let private_key = PrivateKey::generate(&mut rand::rng());
        let public_key = private_key.public_key();
        return Ok((Some(private_key), public_key));
    };
    let public_key = text.trim().parse().map_err(|error| {
        Failure::new(
            format_args!("--public-key: {error}"),
            "give what `wg pubkey` prints on the peer",
        )
    })?;
    Ok((None, public_key))
}

fn refuse_taken(options: &Options, key: &PublicKey, others: &[Peer]) -> Result<(), Failure> {
    let (tunnel, name, key) = (&options.tunnel.name, &options.peer, key.to_base64());
    if others.iter().any(|it| it.name.as_ref() == Some(name)) {
        let cause = format_args!("{tunnel} already has a peer named {}", escape(name));
        return Err(Failure::new(
            cause,
            "choose another name, or remove that peer first",
        ));
    }
    match others.iter().find(|it| it.public_key == key) {
        None => Ok(()),
        Some(other) => Err(Failure::new(
            format_args!("peer {} already has this public key", escape(other.title())),
            "give each host its own key, or remove that peer first",
        )),
    }
}

/// Commands take a peer by its name, key or address, so a name must not read as one of the others.
fn peer_name(text: &str) -> Result<String, String> {
    match text.trim().is_empty() || parse_prefix(text).is_ok() {
        true => Err("give a name that is neither empty nor an address".into()),
        false => Ok(text.to_owned()),
    }
}
