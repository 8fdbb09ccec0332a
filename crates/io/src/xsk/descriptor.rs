//! A ring descriptor for any address and length.
//!
//! xsk-rs cannot move the start of a frame, which headers that grow into the headroom need. So we
//! write its private fields, whose order the compiler chose and [`has_known_layout`] confirms.
#![allow(unsafe_code)]

use xsk_rs::FrameDesc;

#[inline(always)]
pub fn descriptor(address: usize, len: usize) -> FrameDesc {
    // SAFETY: the sizes match, and a `FrameDesc` holds only integers, so any bits are valid.
    unsafe { std::mem::transmute::<[usize; 4], FrameDesc>([0, len, address, 0]) }
}

/// The same for a piece of a packet that goes on in the next descriptor.
pub(crate) fn continued(address: usize, len: usize) -> FrameDesc {
    let mut piece = descriptor(address, len);
    piece.set_options(libc::XDP_PKT_CONTD);
    piece
}

#[inline(always)]
pub(crate) fn is_continued(piece: &FrameDesc) -> bool {
    piece.options() & libc::XDP_PKT_CONTD != 0
}

pub(crate) fn has_known_layout() -> bool {
    let probe = descriptor(0x1234, 0x56);
    let lengths = probe.lengths();
    (
        probe.addr(),
        lengths.data(),
        lengths.headroom(),
        probe.options(),
    ) == (0x1234, 0x56, 0, 0)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_layout_is_the_one_that_we_write() {
        assert!(super::has_known_layout());
    }
}
