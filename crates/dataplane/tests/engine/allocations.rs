//! No allocation for a packet, in the lane or in a worker.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::hint::black_box;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tightwire_dataplane::DropReason;
use tightwire_engine_rig::*;

/// Allocations by watched threads. Other tests run meanwhile, so only one may watch.
static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static WATCHED: Cell<bool> = const { Cell::new(false) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn count() {
    if WATCHED.get() {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
    }
}

// SAFETY: every call goes on to the system's allocator, and `realloc` defaults to these.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count();
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    /// The default would touch every page of a UMEM.
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count();
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the system's allocator gave this pointer.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn allocations_in(work: impl FnOnce()) -> usize {
    let before = ALLOCATIONS.load(Ordering::Relaxed);
    WATCHED.set(true);
    work();
    WATCHED.set(false);
    ALLOCATIONS.load(Ordering::Relaxed) - before
}

/// Sends a burst from `side` to the other, and returns how often the engines allocated.
fn allocations_for_burst(rig: &mut Rig, side: usize) -> usize {
    let (sent, now) = (packets(side, 1000), rig.now);
    let (near, far) = (side, 1 - side);
    for (number, packet) in sent.iter().enumerate() {
        rig.sites[near].arrive_on_lan(TUNNEL, &packet.bytes());
        if number % 100 == 0 {
            rig.sites[near].arrive_on_lan(TUNNEL, b"not a packet");
        }
    }
    let sealing = allocations_in(|| _ = rig.sites[near].poll_until_idle(now));

    let mut datagrams = rig.sites[near].work(now);
    let (replayed, mut forged) = (datagrams[0].clone(), datagrams[0].clone());
    forged.payload[20] ^= 1;
    datagrams.extend([replayed, forged]);
    datagrams
        .iter()
        .for_each(|datagram| rig.sites[far].arrive_on_wan(now, datagram));
    // The second poll is late enough to report the activity.
    let opening = allocations_in(|| {
        rig.sites[far].poll_until_idle(now);
        rig.sites[far].poll_until_idle(now + Duration::from_millis(100));
    });

    rig.wait(Duration::from_millis(100));
    rig.assert_arrived(far, &sent, 2);
    sealing + opening
}

#[test]
fn no_packet_allocates() {
    assert_eq!(allocations_in(|| drop(black_box(Box::new(1)))), 1);
    for (split_umems, outer) in [(false, Family::V4), (true, Family::V6)] {
        let setup = Setup {
            outer,
            split_umems,
            on_worker_start: Some(|| WATCHED.set(true)),
            ..Setup::default()
        };
        for setup in setup.all_designs() {
            let mut rig = Rig::connected(setup);
            for side in [A, B, A, B, A, B] {
                assert_eq!(allocations_for_burst(&mut rig, side), 0);
            }
            let drops = [
                (DropReason::BadTag, 3),
                (DropReason::Replay, 3),
                (DropReason::MalformedInner, 30),
            ];
            assert_eq!(rig.drops(B), drops);
        }
    }
}
