//! No shape of file makes loading or saving take much more memory than its settings need.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::net::Ipv4Addr;
use std::path::Path;

use tightwire_config::{Config, Error, Overrides, load_within, save_within};

use crate::support::*;

/// Memory grows linearly with a file, so testing at the 64 MiB limit would only be slower.
const SIZE: usize = 1 << 20;

thread_local! {
    /// The bytes that this thread holds, and the most that it has held.
    static HELD: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn count(bytes: isize) {
    let (held, peak) = HELD.get();
    HELD.set((held + bytes, peak.max(held + bytes)));
}

// SAFETY: both methods forward to the system's allocator, and the others default to these.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size().cast_signed());
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-layout.size().cast_signed());
        // SAFETY: the system's allocator gave this pointer.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn with_peak<T>(work: impl FnOnce() -> T) -> (T, usize) {
    HELD.set((0, 0));
    let outcome = work();
    (outcome, HELD.get().1.cast_unsigned())
}

fn load(path: &Path, memory: usize) -> (Result<Config, Error>, usize) {
    with_peak(|| load_within(&[path.into()], &Overrides::default(), memory))
}

/// Repeats what stands between `<` and `>`, until the text has [`SIZE`] bytes.
fn stretch(shape: &str) -> String {
    let (head, rest) = shape.split_once('<').unwrap();
    let (unit, tail) = rest.split_once('>').unwrap();
    [head, &unit.repeat(SIZE / unit.len()), tail].concat()
}

/// Asserts that each shape takes little memory, and loads or fails with the given words.
fn assert_all_take_little(name: &str, start: &str, shapes: &[(&str, Option<&str>)]) {
    let site = Site::new();
    for &(shape, refusal) in shapes {
        let text = shape.replace("START", start).replace("KEY", &key(1));
        let (outcome, peak) = load(&site.write(name, stretch(&text)), usize::MAX);
        assert!(
            peak < 4 * SIZE,
            "{shape:?} takes {} times its size",
            peak / SIZE
        );
        match (outcome.map_err(|it| it.to_string()), refusal) {
            (Ok(_), None) => {}
            (Err(error), Some(words)) if error.contains(words) => {}
            (outcome, _) => panic!("{shape:?}: {:?}", outcome.map(drop)),
        }
    }
}

#[test]
fn toml_that_sets_little_takes_little_memory() {
    let shapes = [
        ("START<\n>", None),
        ("<#\n>START", None),
        ("START< \n>address = [\"10.0.0.1/8\"]", None),
        ("STARTaddress = [<\n>]", None),
        ("STARTdns = [<\"a\",>]", None),
        ("dataplane = {<#\n>}\nSTART", None),
        (
            "START[[peer]]\npublic_key = \"KEY\"\nallowed_ips = [<\"::1\",>]",
            None,
        ),
        (
            "START<\n>[[peer]]\npublic_key = \"KEY\"\nallowed_ips = [\"10.0.0.1/8\"]",
            None,
        ),
        ("STARTaddress = [<\"1::\",>]", Some("listed twice")),
        ("STARTaddress = [<[],>]", Some("found a list")),
        ("STARTaddress = <[>", Some("nested too deeply")),
        ("STARTaddress = <{a=>", Some("nested too deeply")),
        ("STARTaddress = {<a=1,>}", Some("found a table")),
        ("STARTaddress = {<a.>a=1}", Some("found a table")),
        ("STARTmtu = <1.>", Some("not valid TOML")),
        ("START<mtu.>", Some("is a setting")),
        ("START<a=1\n>", Some("unknown key")),
        ("START<mtu=1\n>", Some("duplicate key")),
        ("START<[a]\n>", Some("unknown section")),
        ("START<,>", Some("not valid TOML")),
        ("START<\n>=", Some("not valid TOML")),
        ("START<[[peer]]\n>", Some("no `public_key`")),
        ("peer = [<{},>]\nSTART", Some("no `public_key`")),
        ("START[dataplane]\ncpus = [<1,>]", Some("twice")),
        ("START[dataplane]\nports = [<\"a\",>]", Some("twice")),
        (
            "[interface]\nprivate_key_file = \"<\u{200b}>\"",
            Some("cannot read"),
        ),
    ];
    assert_all_take_little("tw0.toml", INTERFACE, &shapes);
}

#[test]
fn a_conf_that_sets_little_takes_little_memory() {
    let shapes = [
        ("START<\n>", None),
        ("<#\n>START", None),
        ("START<[Interface]\n>", None),
        ("START<MTU=1400\n>", None),
        ("START<\n>DNS = a", None),
        ("STARTDNS = <a >", None),
        ("STARTDNS = <::,>", None),
        ("START[Peer]\nPublicKey = KEY\nAllowedIPs = <::,>", None),
        ("START[Peer]\nPublicKey = KEY\n<AllowedIPs=::\n>", None),
        ("STARTAddress = <1::,>", Some("listed twice")),
        ("START<[Peer]\n>", Some("no PublicKey")),
        ("START<\n>=", Some("neither a setting")),
    ];
    assert_all_take_little("wg0.conf", &conf(""), &shapes);
}

/// Finds about the least budget under which `attempt` succeeds. No attempt may exceed its budget.
fn least_budget(case: &str, mut attempt: impl FnMut(usize) -> (Result<(), Error>, usize)) -> usize {
    let mut budgets = std::iter::successors(Some(SIZE), |it| Some(it + it / 2));
    let suffices = |&budget: &usize| {
        let (outcome, peak) = attempt(budget);
        assert!(peak <= budget, "{case}: took {peak} of {budget} bytes");
        let is_short = |error: &Error| error.to_string().contains("more memory");
        assert!(
            outcome.as_ref().err().is_none_or(is_short),
            "{case}: {outcome:?}"
        );
        outcome.is_ok()
    };
    budgets.find(suffices).unwrap()
}

#[test]
fn a_file_that_sets_much_loads_within_its_budget_or_is_refused() {
    let site = Site::new();
    let addresses = |count| (0..count).map(|it| Ipv4Addr::from_bits(0x0101_0101 + it).to_string());
    let mut files = vec![
        (
            "tw0.toml",
            stretch(&format!("{INTERFACE}pre_up = [<'a',>]")),
        ),
        ("wg0.conf", stretch(&conf("<PreUp=a\n>"))),
        (
            "wg0.conf",
            stretch(&conf(&format!("<{}>", conf_peer(1, "")))),
        ),
    ];
    // Lists double at the first count, hash tables at the second, and lists are full at the third.
    for count in [8193, 14_337, 16_384] {
        let all = Vec::from_iter(addresses(count));
        let each = |write: &dyn Fn(u64, &String) -> String| {
            String::from_iter((1..).zip(&all).map(|(seed, it)| write(seed, it)))
        };
        let peers = each(&|seed, it| peer(seed, &format!("allowed_ips = [{it:?}]")));
        files.extend([
            (
                "tw0.toml",
                INTERFACE.to_owned() + &peer(1, &format!("allowed_ips = {all:?}")),
            ),
            ("tw0.toml", INTERFACE.to_owned() + &peers),
            (
                "wg0.conf",
                conf(&conf_peer(1, &format!("AllowedIPs = {}", all.join(",")))),
            ),
            ("wg0.conf", conf(&each(&|seed, _| conf_peer(seed, "")))),
        ]);
    }
    for (name, text) in files {
        let (path, case) = (site.write(name, &text), &text[..200]);
        let mut needed = 0;
        let budget = least_budget(case, |budget| {
            let (outcome, peak) = load(&path, budget);
            needed = peak;
            (outcome.map(drop), peak)
        });
        println!("{} bytes take {needed} of {budget}", text.len());
        assert!(budget < 16 * needed, "{case}: {budget} to take {needed}");
    }
}

#[test]
fn decoding_invalid_bytes_stays_within_the_budget() {
    let text = [conf("#").as_bytes(), &vec![0xff; SIZE]].concat();
    let site = Site::new();
    let path = site.write("wg0.conf", text);
    least_budget("invalid bytes", |budget| {
        let (outcome, peak) = load(&path, budget);
        (outcome.map(drop), peak)
    });
}

#[test]
fn saving_keeps_long_comments_and_stays_within_its_budget() {
    let site = Site::new();
    for (shape, most) in [
        ("<#\n>listen_port = 1\n", 12),
        ("listen_port = 1\n<\n>", 12),
        ("listen_port = 1\naddress = [<#\n>]\n", 12),
        (
            "listen_port = 1\ndns = [<'a.example.example.example.example.example',>]\n",
            50,
        ),
    ] {
        let text = stretch(&format!("{INTERFACE}{shape}"));
        let path = site.write("tw0.toml", &text);
        let mut tunnel = load_one(&path).unwrap().tunnels.remove(0);
        tunnel.listen_port = Some(2);
        let budget = least_budget(shape, |budget| with_peak(|| save_within(&tunnel, budget)));
        assert!(budget <= most * SIZE, "{shape:?} needs {budget} bytes");
        let saved = std::fs::read_to_string(&path).unwrap();
        assert!(saved == text.replace("port = 1", "port = 2"), "{shape:?}");
    }
}
