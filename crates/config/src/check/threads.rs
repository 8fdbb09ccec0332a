//! Checks that the lanes, their CPUs and the interrupts' CPUs fit together.

use std::collections::HashSet;

use crate::draft::{DataplaneDraft, Placed};
use crate::error::Warnings;
use crate::{Cpus, Error, Interrupts, Threading, limits};

pub(super) fn check(draft: &DataplaneDraft<'_>, warnings: &mut Warnings) -> Result<(), Error> {
    if let Some(Placed { value: 2.., place }) = draft.lanes
        && draft.threading == Threading::Single
    {
        return Err(Error::new(
            r#"threading "single" has one lane"#,
            r#"remove `lanes`, or use the threading mode "inline""#,
        )
        .at(place));
    }
    let lanes = draft.lanes.map(|lanes| lanes.value);
    let mut listed = &[][..];
    if let Some(Placed {
        value: Cpus::Listed(cpus),
        place,
    }) = &draft.cpus
    {
        check_numbers(cpus, "remove the setting to leave the threads unpinned")
            .and_then(|()| check_enough(cpus.len(), draft.threading, lanes.unwrap_or(1)))
            .map_err(|error| error.at(place))?;
        if let Some(spare) = spare_cpus(cpus.len(), draft.threading, lanes) {
            warnings.add(|| spare.at(place));
        }
        listed = cpus;
    }
    match &draft.interrupts {
        Some(Placed { value, place }) => {
            check_interrupts(value, listed, draft).map_err(|error| error.at(place))
        }
        None => Ok(()),
    }
}

fn check_numbers(cpus: &[usize], instead: &str) -> Result<(), Error> {
    if cpus.is_empty() {
        let cure = format!("name at least one, or {instead}");
        return Err(Error::new("the list of CPUs is empty", cure));
    }
    let mut seen = HashSet::new();
    for &cpu in cpus {
        if cpu > limits::HIGHEST_CPU {
            return Err(Error::new(
                format!("CPU {cpu} is out of range"),
                format!("use numbers from 0 to {}", limits::HIGHEST_CPU),
            ));
        }
        if !seen.insert(cpu) {
            let cause = format!("CPU {cpu} is listed twice");
            return Err(Error::new(cause, "list each CPU once"));
        }
    }
    Ok(())
}

fn check_enough(listed: usize, threading: Threading, lanes: usize) -> Result<(), Error> {
    let (needed, who) = match threading {
        Threading::Pipeline => (lanes + 1, "lanes and a worker"),
        _ => (lanes, "lanes"),
    };
    match lanes {
        _ if listed >= needed => Ok(()),
        1 => Err(Error::new(
            "a pipeline needs a CPU for its lane and at least one for its workers",
            r#"add a CPU, or use the threading mode "single""#,
        )),
        _ => Err(Error::new(
            format!("{lanes} {who} need at least {needed} CPUs, and the list has {listed}"),
            "add CPUs, or lower `lanes`",
        )),
    }
}

fn spare_cpus(listed: usize, threading: Threading, lanes: Option<usize>) -> Option<Error> {
    let threads = match threading {
        Threading::Single => 1,
        Threading::Pipeline => lanes.unwrap_or(1) + limits::WORKERS,
        Threading::Auto | Threading::Inline | Threading::Rss => lanes.unwrap_or(limits::LANES),
    };
    (listed > threads).then(|| {
        Error::new(
            format!(r#"threading "{threading}" uses at most {threads} of the {listed} CPUs"#),
            "those at the end of the list stay unused",
        )
    })
}

fn check_interrupts(
    interrupts: &Interrupts,
    listed: &[usize],
    draft: &DataplaneDraft<'_>,
) -> Result<(), Error> {
    if let Interrupts::Reserved(reserved) = interrupts {
        check_numbers(reserved, r#"write interrupts = "leave""#)?;
        if let Some(cpu) = reserved.iter().find(|cpu| listed.contains(cpu)) {
            return Err(Error::new(
                format!("CPU {cpu} is reserved for interrupts, and also in `cpus`"),
                r#"take it out of one list, or share the lanes' CPUs with interrupts = "lanes""#,
            ));
        }
    }
    if *interrupts != Interrupts::Leave && draft.ports.is_empty() {
        return Err(Error::new(
            "`interrupts` has no ports to apply to",
            r#"add the NICs to accelerate, as in ports = ["lan0", "wan0"], or remove `interrupts`"#,
        ));
    }
    Ok(())
}
