use super::*;

#[test]
fn a_frame_is_in_one_place_at_a_time() {
    let mut pools = Pools::default();
    let umem = pools.add_on_heap(2048, 2);
    let mut first = pools[umem].take(256, 5).unwrap();
    first.copy_from_slice(b"hello");
    let filled = pools[umem].lend_free().unwrap();
    assert!(pools[umem].take(0, 0).is_none());
    assert_eq!(pools.count().held(), 1);

    let (address, len) = pools[umem].lend(first);
    assert_eq!(
        (address, len, filled, pools.count().held()),
        (256, 5, 2048, 0)
    );
    // SAFETY: both frames were lent above, and each comes back once.
    let back = unsafe {
        pools[umem].completed(filled + 300);
        pools[umem].received(address, len)
    };
    assert_eq!(&back[..], b"hello");
    assert_eq!(pools[umem].lend_free(), Some(2048));
}

#[test]
fn a_lane_that_only_receives_gets_the_frames_of_one_that_only_sends() {
    let mut pools = Pools::for_lanes(2);
    let umem = pools.add_on_heap(2048, 1000);
    let Ok([mut receiver, mut sender]) = <[_; 2]>::try_from(pools.split(2)) else {
        panic!("not two");
    };
    for _ in 0..10 {
        let frames: Vec<_> = std::iter::from_fn(|| receiver[umem].take(0, 0)).collect();
        let mut addresses: Vec<_> = frames.iter().map(Frame::chunk_address).collect();
        addresses.sort();
        addresses.dedup();
        assert!(addresses.len() == frames.len() && frames.len() >= 1000 - CACHE_LIMIT);
        assert_eq!(receiver.count().merge(sender.count()).held(), frames.len());
        frames.into_iter().for_each(|frame| sender.put(frame));
        sender.release_surplus();
    }
}

#[test]
fn a_packet_never_leaves_its_frame() {
    let mut pools = Pools::default();
    let umem = pools.add_on_heap(2048, 1);
    assert!(pools[umem].take(256, 1793).is_none());
    let mut frame = pools[umem].take(256, 100).unwrap();
    frame.truncate(5000);
    assert_eq!(
        (frame.headroom(), frame.len(), frame.tailroom()),
        (256, 100, 1692)
    );
    frame.skip(5000);
    assert_eq!(
        (frame.headroom(), frame.len(), frame.tailroom()),
        (356, 0, 1692)
    );
}

#[test]
#[cfg(debug_assertions)]
#[should_panic(expected = "in two places")]
fn a_frame_that_comes_back_twice_is_noticed() {
    let pool = &mut Pools::default()[UmemId::KERNEL];
    let [address, _] = [(); 2].map(|()| pool.lend_free().unwrap());
    pool.note_lent(address, false);
    pool.note_lent(address + 256, false);
}

#[test]
#[should_panic(expected = "another pool")]
fn a_foreign_frame_is_refused() {
    let frame = Pools::default()[UmemId::KERNEL].take(0, 0).unwrap();
    Pools::default().put(frame);
}
