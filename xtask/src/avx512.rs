//! Runs the cipher's tests on an emulated CPU with AVX-512 and IFMA.
//!
//! QEMU and Valgrind lack these instructions. Bochs has them, but emulates only whole machines, so
//! the test binary boots from a CD image with Debian's kernel. The guest has no disk or network.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::command::{Run, cargo, command};
use crate::{cache, packages};

const PACKAGES: &[&str] = &[
    "bochs",
    "bochs-term",
    "bochsbios",
    "busybox-static",
    "cpio",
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

/// The kernel is kept to the plainest way of saving registers, since it turns AVX off if the sizes
/// that the CPU reports for the others do not add up.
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

/// Whether this is an x86-64 CPU that cannot run the `avx512` back end. IFMA came last.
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
    let tests = build_tests(profile)?;
    let directory = cache::root()?.join("avx512");
    let run = directory.join("run");
    if run.exists() {
        fs::remove_dir_all(&run)?;
    }
    fill_root(&run.join("root"), &tests, filter)?;
    make_boot_image(&run, &kernel(&directory)?)?;

    eprintln!("Emulating, for about a minute. Logs: {}", run.display());
    let output = emulate(&run)?;
    print!("{output}");
    check(&output)
}

fn build_tests(profile: &str) -> Result<PathBuf> {
    let messages = cargo("test --locked -p tightwire-crypto --lib --no-run --profile")
        .args([profile, "--message-format=json-render-diagnostics"])
        .stderr(Stdio::inherit())
        .read()?;
    messages
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok())
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .context("cargo built no test binary")
}

/// Debian's kernel, unpacked and not installed.
fn kernel(directory: &Path) -> Result<PathBuf> {
    let kernel = directory.join("linux");
    if kernel.exists() {
        return Ok(kernel);
    }
    let dependencies = command("apt-cache", "depends linux-image-cloud-amd64").read()?;
    let version = dependencies
        .split_whitespace()
        .skip(1)
        .find_map(|word| word.strip_prefix("linux-image-"))
        .context("apt knows no linux-image-cloud-amd64; run `apt-get update` on Debian")?;
    let download = directory.join("download");
    fs::create_dir_all(&download)?;
    command("apt-get", &format!("download linux-image-{version}"))
        .current_dir(&download)
        .run()?;
    let package = fs::read_dir(&download)?.next();
    let package = package.context("apt-get downloaded nothing")??.path();
    command("dpkg", "--extract")
        .args([&package, &download])
        .run()?;
    copy(download.join(format!("boot/vmlinuz-{version}")), &kernel)?;
    fs::remove_dir_all(&download)?;
    Ok(kernel)
}

/// The guest's files: the tests, the libraries that they load, and a shell.
fn fill_root(root: &Path, tests: &Path, filter: &[String]) -> Result<()> {
    for mount_point in ["dev", "proc"] {
        fs::create_dir_all(root.join(mount_point))?;
    }
    copy(tests, &root.join("tests"))?;
    copy("/bin/busybox", &root.join("busybox"))?;
    for word in command("ldd", "").arg(tests).read()?.split_whitespace() {
        if let Some(library) = word.strip_prefix('/') {
            copy(word, &root.join(library))?;
        }
    }
    fs::write(root.join("arguments"), filter.join("\n"))?;
    fs::write(root.join("init"), INIT)?;
    fs::set_permissions(root.join("init"), PermissionsExt::from_mode(0o755))?;
    Ok(())
}

fn make_boot_image(run: &Path, kernel: &Path) -> Result<()> {
    let (root, disc, listing) = (run.join("root"), run.join("disc"), run.join("listing"));
    copy(kernel, &disc.join("linux"))?;
    copy("/usr/lib/ISOLINUX/isolinux.bin", &disc.join("isolinux.bin"))?;
    let loader = "/usr/lib/syslinux/modules/bios/ldlinux.c32";
    copy(loader, &disc.join("ldlinux.c32"))?;
    fs::write(disc.join("isolinux.cfg"), format!("{BOOT}\n"))?;
    fs::write(&listing, command("find", ".").current_dir(&root).read()?)?;
    command("cpio", "--create --quiet --format=newc -O ../disc/initrd")
        .stdin(File::open(listing)?)
        .current_dir(root)
        .run()?;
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
    // Its exit status says nothing: the guest's reboot counts as a failure.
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

fn copy(from: impl AsRef<Path>, to: &Path) -> Result<()> {
    let from = from.as_ref();
    to.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::copy(from, to).with_context(|| format!("cannot copy {}", from.display()))?;
    Ok(())
}
