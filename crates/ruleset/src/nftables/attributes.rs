//! Reads netlink attributes in place. netlink-packet-netfilter panics on some rules and sets.

use netlink_packet_core::{NLA_HEADER_SIZE, NlasIterator};

use crate::xt::text;

/// The size of `struct nfgenmsg`, which begins with the family.
const NFGENMSG: usize = 4;

#[derive(Clone, Copy, Default)]
pub struct Attributes<'a>(&'a [u8]);

impl<'a> Attributes<'a> {
    /// `message` is an nfnetlink message without its netlink header.
    pub fn of_message(message: &'a [u8]) -> Self {
        Self(message.get(NFGENMSG..).unwrap_or_default())
    }

    /// Each attribute's kind and value. A damaged attribute ends the list, as an empty one of the
    /// highest kind.
    pub fn iter(self) -> impl Iterator<Item = (u16, Self)> {
        NlasIterator::new(self.0).map(|attribute| {
            let Ok(attribute) = attribute else {
                return (u16::MAX, Self::default());
            };
            let (kind, len) = (attribute.kind(), usize::from(attribute.length()));
            let value = attribute.into_inner().get(NLA_HEADER_SIZE..len);
            (kind, Self(value.unwrap_or_default()))
        })
    }

    pub fn get(self, kind: u16) -> Option<Self> {
        self.iter().find(|it| it.0 == kind).map(|it| it.1)
    }

    pub fn bytes(self) -> &'a [u8] {
        self.0
    }

    pub fn as_text(self) -> String {
        text(self.0)
    }

    /// Empty if the attribute is missing.
    pub fn text(self, kind: u16) -> String {
        self.get(kind).unwrap_or_default().as_text()
    }

    pub fn u32(self, kind: u16) -> Option<u32> {
        Some(u32::from_be_bytes(self.get(kind)?.0.try_into().ok()?))
    }

    pub(super) fn u64(self, kind: u16) -> Option<u64> {
        Some(u64::from_be_bytes(self.get(kind)?.0.try_into().ok()?))
    }

    /// The bytes of an attribute that wraps them in `NFTA_DATA_VALUE`.
    pub(super) fn data(self, kind: u16) -> Option<&'a [u8]> {
        const NFTA_DATA_VALUE: u16 = 1;
        Some(self.get(kind)?.get(NFTA_DATA_VALUE)?.0)
    }
}
