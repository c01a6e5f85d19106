//! `pinflow doctor`: what this machine can do, and what holds it back.
//!
//! Only a named device that is missing makes it fail. Whatever else goes wrong is a finding.

mod findings;
mod machine;
mod rates;
mod text_report;
mod wire;
mod zero_copy;

use std::path::Path;

use pinflow::{Bytes, DeviceInfo};
use serde_json::{Value, json};

use self::machine::{Machine, Slot};
use self::rates::{HostCopy, Rates};
use self::text_report::TextReport;
use crate::common::{DeviceArgs, Outcome, Result, counted};
use crate::devices;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn execute(args: &Args) -> Result<Outcome> {
    // Read before --pinned replaces the default budget, which tells the memory limit.
    let machine = Machine::read(Path::new("/"));
    let gpu = args.device.open()?;
    let info = gpu.info();
    let (found, missing) = devices::survey();
    let copy = HostCopy::measure(&machine)?;
    let rates = Rates::measure(&gpu);
    // An idle card slows its link down, so the slot is read straight after the transfers.
    let slot = info.pci_address.as_ref().map(|address| Slot::read(Path::new("/"), address));
    let slot = slot.unwrap_or_default();
    let forms = zero_copy::try_all(&gpu);

    let mut findings = findings::about_device(info, &found, machine.has_nvidia_card);
    findings.extend(findings::about_machine(&machine, &slot));
    findings.extend(match &rates {
        Ok(rates) => findings::about_rates(rates, &slot, &machine),
        Err(error) => vec![format!("The transfers could not be measured: {error}")],
    });
    let gains = rates.as_ref().map_or(Ok(Vec::new()), |rates| wire::measure(&gpu, rates.bytes));
    let unmeasured =
        |error| findings.push(format!("The wire forms could not be measured: {error}"));
    let gains = gains.map_err(unmeasured).unwrap_or_default();
    findings.extend(gpu.notices());

    let mut report = TextReport::default();
    report.heading("Drivers");
    for device in &found {
        report.row(
            &device.id(),
            format!("{}, {}, {}", device.name, Bytes(device.memory), device.driver),
        );
    }
    missing
        .iter()
        .for_each(|(api, reason)| report.row(&api.to_string(), format!("none: {reason}")));
    describe_machine(&mut report, &machine, copy);
    describe_device(&mut report, info, &slot, rates.as_ref().ok());
    if !gains.is_empty() {
        report.heading("Wire forms, in bytes delivered");
    }
    for wire::Gain { data, wire, rate, plain_rate } in &gains {
        let gain = rate / plain_rate;
        report.row(
            &wire.to_string(),
            format!("{rate:.1} GB/s for {data}, {gain:.2} times the plain form"),
        );
    }
    report.heading("Sharing memory with the device");
    forms.iter().for_each(|form| report.item(format!("{}: {}", form.placement, form.verdict())));
    report.heading("What holds it back");
    findings.iter().for_each(|finding| report.item(finding));
    if findings.is_empty() {
        report.item("Nothing that these checks can see.");
    }

    let mut json = devices::to_json(&found, &missing, Some(info.id()));
    json["machine"] = machine.json();
    json["pcie"] = slot.json();
    json["host_copy"] = json!({ "one_thread": copy.one_thread, "all_threads": copy.all_threads });
    json["rates"] = rates.as_ref().map_or(Value::Null, Rates::json);
    json["wire_forms"] = gains.iter().map(wire::Gain::json).collect();
    json["placements"] = forms.iter().map(zero_copy::Form::json).collect();
    json["findings"] = findings.into();
    Ok(Outcome { json, text: report.finish() })
}

fn describe_machine(report: &mut TextReport, machine: &Machine, copy: HostCopy) {
    report.heading("Host");
    let of = machine.cpus_online.filter(|&all| all > machine.cpus);
    let of = of.map_or(String::new(), |all| format!(" of {all}"));
    let nodes = machine.numa_nodes.map(|nodes| format!(", {}", counted(nodes, "NUMA node")));
    report.row("cores", format!("{}{of} usable{}", machine.cpus, nodes.unwrap_or_default()));
    let memory = match (machine.memory, machine.cgroup_memory) {
        (Some(all), Some(limit)) => {
            format!("{}, of which a cgroup allows {}; ", Bytes(all), Bytes(limit))
        }
        (Some(all), None) => format!("{}, no cgroup limit below that; ", Bytes(all)),
        (None, _) => String::new(),
    };
    let pinned = Bytes(pinflow::pinned_usage().limit);
    report.row("memory", format!("{memory}pinflow pins at most {pinned}"));
    let pages = match machine.huge_pages.as_deref() {
        Some("always") => "on",
        Some("madvise") => "on request, which is enough",
        Some(_) => "off",
        None => "the system does not say",
    };
    report.row("huge pages", pages);
    let HostCopy { one_thread, all_threads } = copy;
    report
        .row("copying", format!("{one_thread:.1} GB/s on one core, {all_threads:.1} GB/s on all"));
}

fn describe_device(report: &mut TextReport, info: &DeviceInfo, slot: &Slot, rates: Option<&Rates>) {
    report.heading(&format!("Transfers to {info}"));
    let both = |[up, down]: [f64; 2]| format!("{up:.1} GB/s up, {down:.1} GB/s down");
    match slot.link {
        _ if info.shares_memory => report.row("link", "none: it works in the host's own memory"),
        Some(link) => {
            report.row("slot", format!("{link}, which carries at most {:.1} GB/s", link.rate()));
        }
        None => report.row("slot", "the system does not say; a virtual machine often hides it"),
    }
    if let Some(node) = slot.numa_node {
        report.row("NUMA node", node);
    }
    let Some(rates) = rates else { return };
    if let Some(link) = rates.link {
        report.row("link", format!("{}, from pinned memory", both(link)));
    }
    report.row("pinflow", format!("{}, from ordinary memory", both(rates.pageable)));
    if let Some(driver) = rates.driver {
        report.row("driver alone", format!("{}, from ordinary memory", both(driver)));
    }
    let Some(rate) = rates.registering else {
        return report.row(
            "registering",
            match info.shares_memory {
                true => "not needed",
                false => "not available here, so ordinary memory is always staged",
            },
        );
    };
    let verdict = match rates.break_even() {
        Some(uses) => {
            format!("it beats staging for memory that crosses {} or more", counted(uses, "time"))
        }
        None => "staging keeps up with the link, so it only saves CPU time".into(),
    };
    report.row("registering", format!("{rate:.1} GB/s, unregistering included; {verdict}"));
}
