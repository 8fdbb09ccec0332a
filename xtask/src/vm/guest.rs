//! Boots a guest, has it run a job, and checks the outcome.
//!
//! The guest starts from busybox, and gets its programs from the host's `/usr`. It can write only
//! to `/results`.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::Path;
use std::process::{ExitStatus, Stdio};

use anyhow::{Context, Result, anyhow, ensure};

use super::cables;
use super::machine::Machine;
use super::qemu::{self, option};
use super::shares::{self, Share};
use crate::command::{as_root, target_directory, workspace};
use crate::initramfs::Initramfs;
use crate::kernel::Kernel;
use crate::{cache, packages};

/// A panic or an oops reboots the guest, which ends QEMU. Without the clock's settings, a busy host
/// makes the guest distrust its TSC.
const BOOT_PARAMETERS: &str = "console=ttyS0 loglevel=5 panic=-1 oops=panic mitigations=off \
    net.ifnames=0 cryptomgr.notests tsc=reliable no_timer_check";
/// These parameters halve the tests' time. With random addresses QEMU translates each program anew
/// at every start, and namespaces and devices wait for many RCU grace periods. The other parameters
/// turn off hardening.
const SPEED_PARAMETERS: &str = "norandmaps rcupdate.rcu_expedited=1 init_on_alloc=0 \
    hardened_usercopy=off randomize_kstack_offset=off audit=0 lsm=bpf";
/// Executes its arguments from `$2` on, and leaves a child that kills them if process `$0` ends
/// first, or if the file `$1` has not appeared in three minutes. That process is xtask, which may
/// not signal root's processes itself.
const LAUNCH: &str = r#"
setpriv --pdeathsig KILL sh -c '
    while [ -d /proc/$1 ] && { [ -e "$2" ] || [ $((waited += 1)) -lt 180 ]; }; do sleep 1; done
    kill $0' $$ "$0" "$1" >/dev/null 2>&1 &
shift
exec "$@"
"#;
/// The file in `/results` that init.sh makes just before it starts the job.
const BOOTED: &str = "booted";
const MODPROBE: &str = "#!/busybox sh\nexec /sbin/modprobe --dirname /kernel \"$@\"\n";
/// tcpdump changes to a user of its own, even to read a file.
const USERS: &str = "root::0:0::/root:/bin/bash\ntcpdump:*:100:100::/nonexistent:/bin/false\n";
const GROUPS: &str = "root:*:0:\ntcpdump:*:100:\n";
/// The bit in `kernel.tainted` for a warning.
const TAINT_WARN: u32 = 1 << 9;
/// What `timeout` exits with when it has ended its command.
const TIMED_OUT: [i32; 2] = [124, 137];

pub enum Job {
    /// A script, and the minutes that it may take.
    Batch(String, u32),
    Shell,
    /// The command of benches/instructions, and the minutes that it may take. That program starts
    /// QEMU with NICs and a terminal of its own, and writes the guest's script to `/results/job`.
    CountInstructions(Vec<OsString>, u32),
}

/// Now and then QEMU hangs or crashes during the boot. None of the job has run then, so it is
/// safe to boot again.
pub fn run(machine: &Machine, job: &Job) -> Result<()> {
    match boot_and_run(machine, job) {
        Err(error) if error.is::<NotBooted>() => {
            eprintln!("warning: {error}; trying once more");
            boot_and_run(machine, job)
        }
        outcome => outcome,
    }
}

fn boot_and_run(machine: &Machine, job: &Job) -> Result<()> {
    let kernel = Kernel::install(&machine.kernel)?;
    let qemu = qemu::install()?;
    let directory = target_directory()?.join(format!("vm/{}", std::process::id()));
    let directory = cache::fresh_directory(directory)?;
    let results = cache::fresh_directory(directory.join("results"))?;
    let (console, initrd) = (directory.join("console.log"), directory.join("initrd"));
    File::create(&console)?;

    let shares = shares::all(&kernel, &results)?;
    let files = Initramfs::new(directory.join("root"))?;
    files.write("job", &script(machine, &kernel, job))?;
    add_system(&files, &kernel, &shares)?;
    files.pack(&initrd)?;

    // For `timeout`, zero means no limit.
    let (minutes, input, signals) = match job {
        Job::Batch(_, minutes) | Job::CountInstructions(_, minutes) => {
            (*minutes, Stdio::null(), "on")
        }
        Job::Shell => (0, Stdio::inherit(), "off"),
    };
    let mut command = as_root("timeout --foreground --kill-after=10")?;
    command.arg(format!("{minutes}m"));
    command.args(["unshare", "--net", "sh", "-ec"]);
    let xtask = std::process::id().to_string();
    let (hardware, tsc_khz) = if let Job::CountInstructions(benchmark, _) = job {
        // The user's paths are relative to the shell's directory.
        command.current_dir(std::env::current_dir()?);
        // The benchmark decides when to boot, so the boot has no time limit: `results` exists.
        command.args([LAUNCH, &xtask]).arg(&results).args(benchmark);
        command.arg("--shared").arg(&results).arg("--");
        // QEMU counts each round of a `rep` instruction, and with ERMS a round copies one byte.
        // The TSC advances by one for each instruction, which stands for a nanosecond.
        (
            machine.qemu_options(",-erms") + " -icount shift=0",
            1_000_000,
        )
    } else {
        command.args([cables::setup_script(machine.nic) + LAUNCH, xtask]);
        command.arg(results.join(BOOTED));
        let nics = cables::qemu_options(machine.nic);
        let terminal = format!("-chardev stdio,id=tty,signal={signals} -serial chardev:tty");
        let hardware = format!("{}{nics} {terminal}", machine.qemu_options(""));
        (hardware, tsc_khz()?)
    };
    eprintln!("Booting Linux {}", kernel.release);
    let status = command
        .args(qemu)
        .args(["-nodefaults", "-display", "none", "-no-reboot", "-chardev"])
        .arg(option("file,id=console,path=", &console))
        .args(["-serial", "chardev:console"])
        .args(hardware.split(' '))
        .args(shares.iter().flat_map(Share::qemu_arguments))
        .args([Path::new("-kernel"), &kernel.image()])
        .args([Path::new("-initrd"), &initrd])
        .args([
            "-append",
            &format!("{BOOT_PARAMETERS} {SPEED_PARAMETERS} tsc_early_khz={tsc_khz}"),
        ])
        .stdin(input)
        .status()?;

    let outcome = check_outcome(job, status, &results, &console);
    fs::remove_dir_all(&directory)?;
    outcome
}

/// Shows the console if the guest has failed, and not merely its job.
fn check_outcome(job: &Job, status: ExitStatus, results: &Path, console: &Path) -> Result<()> {
    let number = |name| -> Option<u32> {
        let text = fs::read_to_string(results.join(name)).ok()?;
        text.trim().parse().ok()
    };
    let is_benchmark = matches!(job, Job::CountInstructions(..));
    let failure = match (number("status"), number("tainted")) {
        _ if status.code().is_some_and(|code| TIMED_OUT.contains(&code)) => {
            anyhow!("the guest has exceeded its time limit, which `cargo xtask vm --minutes` sets")
        }
        (_, Some(flags)) if flags & TAINT_WARN != 0 => anyhow!("the guest's kernel has warned"),
        (Some(code), _) => {
            ensure!(code == 0, Failed(code as u8));
            return Ok(());
        }
        _ if !is_benchmark && !results.join(BOOTED).exists() => anyhow!(NotBooted(status)),
        _ if status.success() => anyhow!("the guest has crashed"),
        _ if is_benchmark => anyhow!("the benchmark has failed"),
        _ => anyhow!("QEMU failed ({status})"),
    };
    let console = String::from_utf8_lossy(&fs::read(console)?).replace('\r', "");
    if !console.is_empty() {
        eprintln!("\n--- the guest's console\n{console}");
    }
    Err(failure)
}

/// Holds QEMU's exit status.
#[derive(Debug)]
struct NotBooted(ExitStatus);

impl std::fmt::Display for NotBooted {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the guest has not booted (QEMU's {})", self.0)
    }
}

/// The job's exit status, with which xtask exits too.
#[derive(Debug)]
pub struct Failed(pub u8);

impl std::fmt::Display for Failed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the guest's job failed (exit status: {})", self.0)
    }
}

fn add_system(files: &Initramfs, kernel: &Kernel, shares: &[Share]) -> Result<()> {
    files.write("init", include_str!("init.sh"))?;
    files.write("modprobe", MODPROBE)?;
    files.write("etc/hosts", "127.0.0.1 localhost\n::1 localhost\n")?;
    files.write("etc/passwd", USERS)?;
    files.write("etc/group", GROUPS)?;
    // Programs such as nft and iptables look up the names of protocols and ports there.
    packages::install(&[&["netbase"]])?;
    for name in ["etc/protocols", "etc/services"] {
        files.copy(Path::new("/").join(name), name)?;
    }
    let mounts: String = shares.iter().map(Share::mount).collect();
    files.write("mounts", &mounts)?;
    for name in ["bin", "sbin", "lib", "lib64"] {
        files.link(name, &format!("usr/{name}"))?;
    }
    let modules = kernel.modules("virtio_pci 9pnet_virtio 9p")?;
    for (module, order) in modules.iter().zip(10..) {
        let name = module.file_name().context("a module without a name")?;
        files.copy(module, &format!("modules/{order}-{}", name.display()))?;
    }
    Ok(())
}

fn script(machine: &Machine, kernel: &Kernel, job: &Job) -> String {
    let description = quote(machine.description(kernel).to_string());
    let commands = match job {
        // The output may go to a file, so the terminal must not add carriage returns.
        Job::Batch(commands, _) => format!("stty -opost\n{commands}"),
        Job::CountInstructions(..) => ". /results/job".into(),
        Job::Shell => format!("cd {} && exec bash", quote(workspace().to_string_lossy())),
    };
    format!("export TIGHTWIRE_GUEST={description}\n{commands}\n")
}

/// Quotes any text as one word for the shell.
pub fn quote(text: impl AsRef<str>) -> String {
    format!("'{}'", text.as_ref().replace('\'', r"'\''"))
}

/// The rate of the host's time-stamp counter. The guest reads that counter, but would calibrate it
/// badly.
#[allow(unsafe_code)]
fn tsc_khz() -> Result<u128> {
    cfg_select! {
        target_arch = "x86_64" => {
            use std::time::{Duration, Instant};
            // SAFETY: every x86-64 CPU has the instruction.
            let read = || (Instant::now(), unsafe { std::arch::x86_64::_rdtsc() });
            let (start, first) = read();
            std::thread::sleep(Duration::from_millis(250));
            let (end, last) = read();
            Ok(u128::from(last - first) * 1_000_000 / (end - start).as_nanos())
        }
        _ => anyhow::bail!("this command needs an x86-64 host"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::command::{Run, command};

    #[test]
    fn quoted_text_reaches_a_program_as_it_is() {
        let text = "it's $HOME; `a` \"b\" \\ *\nc";
        let script = format!("printf %s {}", quote(text));
        assert_eq!(command("sh", "-c").arg(script).read().unwrap(), text);
    }
}
