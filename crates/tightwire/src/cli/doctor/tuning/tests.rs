//! Tests that apply the printed cures to a fake `/proc` and `/sys`.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use super::*;

const PAGES: &str = "sys/devices/system/node/node1/hugepages/hugepages-2048kB";

struct Machine(TempDir);

impl Machine {
    /// `lan0` has three queues, whose IRQs 10 to 12 are all on CPU 0.
    fn new() -> Self {
        let machine = Self(TempDir::new().unwrap());
        for (queue, irq) in (10..13).enumerate() {
            machine.write(&format!("sys/bus/pci/devices/bus/msi_irqs/{irq}"), "msix");
            machine.write(
                &format!("sys/kernel/irq/{irq}/actions"),
                &format!("lan0-TxRx-{queue}"),
            );
            machine.write(&format!("proc/irq/{irq}/smp_affinity_list"), "0");
        }
        machine
    }

    fn write(&self, file: &str, text: &str) {
        let path = self.0.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    fn read(&self, file: &str) -> String {
        fs::read_to_string(self.0.path().join(file)).unwrap()
    }

    fn output(&self, check: impl FnOnce(&SysRoot, &InterruptSnapshot, &mut Report)) -> String {
        let nic = NicLocation {
            name: "lan0".into(),
            device: u32::MAX >> 1,
            bus_address: Some("bus".into()),
            node: None,
            queues: 3,
        };
        let (root, mut report) = (SysRoot::at(self.0.path()), Report::default());
        check(&root, &InterruptSnapshot::of(&root, &[nic]), &mut report);
        report.to_string()
    }

    /// Runs the commands that write files, with their paths made relative to the fake root.
    fn apply(&self, report: &str) {
        let commands = report
            .lines()
            .filter_map(|it| it.trim().strip_prefix("run: "));
        for command in commands.filter(|it| it.contains("> /")) {
            let mut shell = Command::new("sh");
            shell.args(["-ec", &command.replace("> /", "> ")]);
            assert!(shell.current_dir(&self.0).status().unwrap().success());
        }
    }

    fn affinities(&self) -> String {
        String::from_iter(
            (10..13).map(|irq| self.read(&format!("proc/irq/{irq}/smp_affinity_list"))),
        )
    }
}

#[test]
fn crowded_interrupts_are_spread_by_the_printed_commands() {
    let (machine, lanes) = (Machine::new(), InterruptCpus::OfLanes(vec![4, 5]));
    let output =
        || machine.output(|_, survey, report| check_unmanaged(survey, Some(&lanes), report));
    let before = output();
    assert!(
        before.starts_with("note     all queues of lan0 interrupt CPU 0"),
        "{before}"
    );
    assert!(before.contains("set: interrupts = \"lanes\""), "{before}");
    assert_eq!(machine.affinities(), "000");
    machine.apply(&before);
    assert_eq!(machine.affinities(), "4\n5\n4\n");
    assert_eq!(output(), "ok       3 interrupts left to the kernel\n");
}

#[test]
fn interrupts_that_left_their_cpus_are_a_finding_only_while_the_gateway_runs() {
    let (machine, cpus) = (Machine::new(), InterruptCpus::Reserved(vec![0, 7]));
    let output =
        |runs| machine.output(|_, survey, report| check_managed(survey, &cpus, runs, report));
    assert_eq!(output(false), "ok       `up` will place 3 interrupts\n");
    assert!(output(true).starts_with("note     1 of 3 interrupts not on"));
    machine.apply(&output(true));
    assert!(!output(true).contains("note"));
    machine.write("proc/812/comm", "irqbalance\n");
    assert!(output(true).contains("run: systemctl disable --now irqbalance"));
}

#[test]
fn the_huge_pages_asked_for_come_on_top_of_those_in_use() {
    let machine = Machine::new();
    let frames = [3, 5].map(|mebibytes| Frames {
        node: Some(1),
        bytes: mebibytes << 20,
    });
    let output = || machine.output(|root, _, report| check_huge_pages(&frames, root, report));
    machine.write("proc/meminfo", "Hugepagesize: 1048576 kB");
    assert!(output().contains("help: that takes default_hugepagesz=2M"));
    machine.write("proc/meminfo", "Hugepagesize: 2048 kB");
    machine.write(&format!("{PAGES}/nr_hugepages"), "10");
    machine.write(&format!("{PAGES}/free_hugepages"), "1");
    machine.apply(&output());
    assert_eq!(machine.read(&format!("{PAGES}/nr_hugepages")), "14\n");
    machine.write(&format!("{PAGES}/free_hugepages"), "5");
    assert!(output().starts_with("ok"));
}
