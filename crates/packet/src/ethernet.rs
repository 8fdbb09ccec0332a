//! Untagged Ethernet II headers.

pub const HEADER_LEN: usize = 14;

pub type Mac = [u8; 6];

/// The header of a frame that carries IPv4, or else IPv6.
pub fn header(source: Mac, destination: Mac, ipv4: bool) -> [u8; HEADER_LEN] {
    let ether_type: u16 = if ipv4 { 0x0800 } else { 0x86dd };
    let mut header = [0; HEADER_LEN];
    header[..6].copy_from_slice(&destination);
    header[6..12].copy_from_slice(&source);
    header[12..].copy_from_slice(&ether_type.to_be_bytes());
    header
}
