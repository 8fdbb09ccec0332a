//! Counts the instructions of NEON and of aws-lc-rs. `cargo xtask neon instructions` runs these
//! tests on a release build.

use super::*;

/// The instructions for sealing and for opening one batch, in place.
fn count(cipher: &mut Cipher, keys: usize, lengths: &[usize]) -> [u64; 2] {
    let keys = Vec::from_iter((0..keys).map(|_| Key::new(&[7; 32])));
    let mut messages = Vec::from_iter(lengths.iter().map(|len| vec![0; len + TAG_LEN]));
    let messages = messages.iter_mut().zip(keys.iter().cycle());
    let mut jobs = (messages.map(|(message, key)| Job::in_place(key, 1, message))).collect();
    let mut authentic = 0;
    let sealing = qemu::count(&mut || cipher.seal_batch(&mut jobs));
    let opening = qemu::count(&mut || authentic = cipher.open_batch(&mut jobs));
    assert_eq!(authentic.count_ones() as usize, lengths.len());
    [sealing, opening]
}

/// The library, NEON as users get it, and its kernels on every packet.
fn contenders() -> [Cipher; 3] {
    let mut ciphers = [
        Cipher::with_backend(Backend::Portable),
        Cipher::with_backend(Backend::Neon),
        Cipher::forcing_kernels(Backend::Neon),
    ]
    .map(Option::unwrap);
    // The first calls run any lazy initialisation.
    for cipher in &mut ciphers {
        count(cipher, 1, &[48; MAX_BATCH]);
    }
    ciphers
}

fn shares(ours: [u64; 2], library: [u64; 2]) -> [f64; 2] {
    [0, 1].map(|it| ours[it] as f64 / library[it] as f64)
}

#[test]
#[ignore = "needs QEMU's plugin"]
fn neon_is_used_where_it_takes_at_most_two_thirds() {
    let [mut library, mut neon, mut kernels] = contenders();
    let mut check = |len: usize, packets: usize, keys: usize| {
        let lengths = vec![len; packets];
        let library = count(&mut library, keys, &lengths);
        let [neon, kernels] =
            [&mut neon, &mut kernels].map(|it| shares(count(it, keys, &lengths), library));
        let is_right = match len {
            ..=64 if packets >= 24 && packets.is_multiple_of(4) => neon.map(|it| it <= 2.0 / 3.0),
            // Up to three packets are left over for the library.
            ..=64 if packets >= 24 => neon.map(|it| it <= 0.75),
            ..=64 => neon.map(|it| (0.99..1.02).contains(&it)),
            _ => [0, 1].map(|it| (0.99..1.04).contains(&neon[it]) && kernels[it] > 2.0 / 3.0),
        };
        let case = format!("{packets} x {len} bytes, {keys} keys: {neon:?}, kernels {kernels:?}");
        assert_eq!(is_right, [true; 2], "{case}");
    };
    for keys in [1, MAX_BATCH] {
        for len in (0..=64).chain((80..=1440).step_by(16)) {
            check(len, 24, keys);
            check(len, MAX_BATCH, keys);
        }
        for packets in 1..=MAX_BATCH {
            check(48, packets, keys);
            check(64, packets, keys);
        }
    }
}

/// Prints the table in docs/internals/cipher.md.
#[test]
#[ignore = "needs QEMU's plugin"]
fn no_batch_takes_much_more_than_in_the_library() {
    let mut rng = StdRng::seed_from_u64(1);
    let mut ciphers = contenders();
    println!("\n| Bytes | Packets | Keys | aws-lc-rs | NEON's kernels | `neon` |");
    println!("|---|---|---|---|---|---|");
    let mut row = |name: &str, mix: &[usize], packets: usize, keys: usize| {
        let mut lengths = Vec::from_iter(mix.iter().copied().cycle().take(packets));
        lengths.shuffle(&mut rng);
        let [library, neon, kernels] = ciphers.each_mut().map(|it| count(it, keys, &lengths));
        let [sealing, opening] = library.map(|it| it / packets as u64);
        let [neon, kernels] = [neon, kernels].map(|it| shares(it, library));
        let show = |[sealing, opening]: [f64; 2]| format!("{sealing:.3} / {opening:.3}");
        let shares = [kernels, neon].map(show).join(" | ");
        println!("| {name} | {packets} | {keys} | {sealing} / {opening} | {shares} |");
        assert!(neon.iter().all(|&it| it < 1.04));
    };
    for len in [0, 48, 64, 80, 128, 272, 576, 1424] {
        row(&len.to_string(), &[len], MAX_BATCH, 1);
    }
    for (packets, keys) in [(64, 64), (27, 27), (24, 24), (20, 20), (4, 4)] {
        row("64", &[64], packets, keys);
    }
    row("48 and 64", &[48, 64], MAX_BATCH, 1);
    let imix = [&[48; 7][..], &[576; 4], &[1424]].concat();
    row("IMIX", &imix, 60, 1);
}
