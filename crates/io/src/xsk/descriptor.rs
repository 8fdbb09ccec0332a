//! Builds ring descriptors for any address and length.
//!
//! xsk-rs cannot move the start of a frame, which we need for headers that grow into the headroom.
//! So we write the private fields of `FrameDesc`, and [`has_known_layout`] confirms their order.
#![allow(unsafe_code)]

use xsk_rs::FrameDesc;

#[inline(always)]
pub fn descriptor(address: usize, len: usize) -> FrameDesc {
    // SAFETY: the sizes match, and a `FrameDesc` holds only integers, so any bits are valid.
    unsafe { std::mem::transmute::<[usize; 4], FrameDesc>([0, len, address, 0]) }
}

/// Builds the descriptor of a fragment whose packet continues in the next descriptor.
pub(crate) fn continued(address: usize, len: usize) -> FrameDesc {
    let mut fragment = descriptor(address, len);
    fragment.set_options(libc::XDP_PKT_CONTD);
    fragment
}

#[inline(always)]
pub(crate) fn is_continued(fragment: &FrameDesc) -> bool {
    fragment.options() & libc::XDP_PKT_CONTD != 0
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
