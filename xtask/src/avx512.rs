//! Runs the cipher's tests on an emulated CPU with AVX-512 and IFMA.
//!
//! QEMU and Valgrind lack these instructions. Bochs has them, but emulates only whole machines, so
//! the test binary boots from a CD image with Debian's kernel. The guest has no disk or network.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::command::{Run, command};
use crate::initramfs::{Initramfs, copy};
use crate::kernel::Kernel;
use crate::test_binary::TestBinary;
use crate::{cache, packages};

const PACKAGES: &[&str] = &[
    "bochs",
    "bochs-term",
    "bochsbios",
    "isolinux",
    "syslinux-common",
    "vgabios",
    "xorriso",
];

/// The kernel writes to the first serial port, and the tests to the second. A guest that reboots,
/// as it does after a panic, ends the emulator.
const MACHINE: &str = "\
cpu: model=tigerlake, ips=200000000, reset_on_triple_fault=0
megs: 512
romimage: file=/usr/share/bochs/BIOS-bochs-latest, options=fastboot
vgaromimage: file=/usr/share/vgabios/vgabios.bin
ata0-master: type=cdrom, path=boot.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=kernel.log
com2: enabled=1, mode=file, dev=tests.log
display_library: term
speaker: enabled=0
sound: driver=dummy
log: bochs.log
error: action=ignore
panic: action=fatal
";

/// The kernel must use plain XSAVE. It turns AVX off if the sizes that the CPU reports for XSAVES
/// and XSAVEC do not add up.
const BOOT: &str = "default linux initrd=initrd console=ttyS0,115200 quiet panic=-1 reboot=triple \
                    mitigations=off cryptomgr.notests noxsaves clearcpuid=fsrm,xsavec,pku";

/// `stty` waits until the port has sent everything.
const INIT: &str = r#"#!/busybox sh
/busybox mount -t devtmpfs dev /dev
/busybox mount -t proc proc /proc
exec >/dev/ttyS1 2>&1
/busybox stty -F /dev/ttyS1 115200
/busybox xargs /tests --color never </arguments
echo "exit status $?"
/busybox stty -F /dev/ttyS1 115200
/busybox reboot -f
"#;

/// Whether this is an x86-64 CPU that cannot run the `avx512` back end. IFMA implies the rest.
pub fn needs_emulation() -> bool {
    cfg_select! {
        target_arch = "x86_64" => !is_x86_feature_detected!("avx512ifma"),
        _ => false,
    }
}

pub fn run(profile: &str, filter: &[String]) -> Result<()> {
    ensure!(
        cfg!(target_arch = "x86_64"),
        "this command needs an x86-64 host"
    );
    packages::install(&[PACKAGES])?;
    let tests = TestBinary::of_cipher(profile)?;
    let run = cache::fresh_directory(cache::root()?.join("avx512"))?;
    make_boot_image(&run, initramfs(&run, &tests.path, filter)?)?;

    eprintln!("Emulating, for about two minutes. Logs: {}", run.display());
    let output = emulate(&run)?;
    print!("{output}");
    check(&output)
}

/// The guest's files: the tests, the libraries that they load, and a shell.
fn initramfs(run: &Path, tests: &Path, filter: &[String]) -> Result<Initramfs> {
    let files = Initramfs::new(run.join("root"))?;
    files.copy(tests, "tests")?;
    for word in command("ldd", "").arg(tests).read()?.split_whitespace() {
        if let Some(library) = word.strip_prefix('/') {
            files.copy(word, library)?;
        }
    }
    files.write("arguments", &filter.join("\n"))?;
    files.write("init", INIT)?;
    Ok(files)
}

fn make_boot_image(run: &Path, files: Initramfs) -> Result<()> {
    let disc = run.join("disc");
    copy(Kernel::install("6.1")?.image(), &disc.join("linux"))?;
    copy("/usr/lib/ISOLINUX/isolinux.bin", &disc.join("isolinux.bin"))?;
    let loader = "/usr/lib/syslinux/modules/bios/ldlinux.c32";
    copy(loader, &disc.join("ldlinux.c32"))?;
    fs::write(disc.join("isolinux.cfg"), format!("{BOOT}\n"))?;
    files.pack(&disc.join("initrd"))?;
    let options = "-as mkisofs -b isolinux.bin -no-emul-boot -boot-load-size 4 -boot-info-table";
    command("xorriso", &format!("{options} -o boot.iso disc"))
        .current_dir(run)
        .read()?;
    Ok(())
}

/// Returns what the tests printed.
fn emulate(run: &Path) -> Result<String> {
    fs::write(run.join("bochsrc"), MACHINE)?;
    // Debian's build starts in its debugger.
    fs::write(run.join("debugger"), "continue\nquit\n")?;
    // Bochs's exit status is useless, because the guest's reboot counts as a failure.
    let bochs = command("nice", "timeout --foreground --signal=KILL 20m")
        .args("bochs -q -f bochsrc -rc debugger".split(' '))
        .env("TERM", "dumb")
        .current_dir(run)
        .output()?;
    fs::read_to_string(run.join("tests.log")).with_context(|| {
        let messages = String::from_utf8_lossy(&bochs.stderr);
        format!("the guest did not reach the tests. Bochs said:\n{messages}")
    })
}

fn check(output: &str) -> Result<()> {
    let has_passed = output.lines().any(|line| line == "exit status 0");
    ensure!(has_passed, "the tests failed on the emulated CPU");
    ensure!(!output.contains("ok. 0 passed"), "no test matches");
    // The tests name each back end that they leave out.
    ensure!(
        !output.contains("SKIPPED"),
        "the guest could not run every back end"
    );
    Ok(())
}
