//! Arrays that each fill one huge page. With 100,000 flows in small pages, most lookups would also
//! miss the TLB.
#![allow(unsafe_code)]

use std::ops::{Deref, Range};

pub(super) const HUGE_PAGE: usize = 2 << 20;

/// Asks Linux for huge pages at these addresses, which have not been touched yet.
pub type HugePageAdvice = fn(Range<usize>);

#[repr(C, align(2097152))]
pub(super) struct HugePage<T, const N: usize>([T; N]);

impl<T, const N: usize> HugePage<T, N> {
    pub fn new(advise: HugePageAdvice, item: impl Fn() -> T) -> Box<Self> {
        const { assert!(size_of::<[T; N]>() == HUGE_PAGE && align_of::<Self>() == HUGE_PAGE) };
        let mut page = Box::<Self>::new_uninit();
        let first = page.as_mut_ptr().cast::<T>();
        advise(first.addr()..first.addr() + HUGE_PAGE);
        // SAFETY: the allocation is an array of `N` items, and the loop initialises them all.
        unsafe {
            (0..N).for_each(|index| first.add(index).write(item()));
            page.assume_init()
        }
    }
}

impl<T, const N: usize> Deref for HugePage<T, N> {
    type Target = [T; N];

    #[inline(always)]
    fn deref(&self) -> &[T; N] {
        &self.0
    }
}
