//! What holds a machine back, and what to do about it. Pure functions of what was found.

use pinflow::{Api, Bytes, DeviceInfo};

use super::machine::{Machine, Slot};
use super::rates::Rates;
use crate::common::counted;

/// Packet headers leave a healthy link about four fifths of its raw rate.
const HEALTHY_LINK: f64 = 0.6;
/// Staging below this share of the link is held back by the CPU.
const HEALTHY_STAGING: f64 = 0.75;
/// What both staging rings take at their full size.
const STAGING: usize = 64 << 20;

pub fn about_device(info: &DeviceInfo, all: &[DeviceInfo], has_nvidia_card: bool) -> Vec<String> {
    let mut findings = Vec::new();
    if has_nvidia_card && all.iter().all(|device| device.api != Api::Cuda) {
        findings.push(
            "There is an NVIDIA card, but CUDA does not see it. Install NVIDIA's driver; in a \
             container, pass the GPU in; and check CUDA_VISIBLE_DEVICES."
                .into(),
        );
    }
    if !info.is_gpu {
        findings.push(match all.iter().find(|device| device.is_gpu) {
            Some(gpu) => {
                format!("{} is the CPU. For the GPU, use --device {}.", info.id(), gpu.id())
            }
            None => "No GPU was found, so jobs run on the CPU, at its speed. The list of drivers \
                     says why."
                .into(),
        });
    }
    findings
}

pub fn about_machine(machine: &Machine, slot: &Slot) -> Vec<String> {
    let mut findings = Vec::new();
    if let Some(node) = slot.numa_node.filter(|_| !slot.local_cpus.is_empty())
        && !machine.cpus_allowed.is_subset(&slot.local_cpus)
    {
        findings.push(format!(
            "The card is attached to NUMA node {node}, but this process may run on others, from which \
             data has further to go. Try numactl --cpunodebind={node} --preferred={node}."
        ));
    }
    if machine.huge_pages.as_deref() == Some("never") {
        findings.push(
            "Huge pages are off, which slows pinning and downloads into new memory. Write madvise \
             to /sys/kernel/mm/transparent_hugepage/enabled."
                .into(),
        );
    }
    if let budget @ ..STAGING = pinflow::pinned_usage().limit {
        findings.push(format!(
            "The pinned budget of {} shrinks the staging memory. Raise it to {} or more.",
            Bytes(budget),
            Bytes(STAGING)
        ));
    }
    findings
}

pub fn about_rates(rates: &Rates, slot: &Slot, machine: &Machine) -> Vec<String> {
    let mut findings = Vec::new();
    let Some([up, down]) = rates.link else { return findings };
    let fastest = up.max(down);
    // A measured rate above the slot's means that the slot is virtual, or was read while idle.
    if let Some(link) = slot.link.filter(|link| link.rate() > fastest) {
        if let Some(best) = slot.best.filter(|best| best.rate() > link.rate()) {
            findings.push(format!(
                "The card runs at {link} but could do {best}. A better slot or riser, or the \
                 firmware's PCIe setting, could make the link {:.0} times as fast.",
                best.rate() / link.rate()
            ));
        }
        if fastest < HEALTHY_LINK * link.rate() {
            findings.push(format!(
                "The link reaches only {fastest:.1} GB/s of the {:.1} that {link} carries. Look for \
                 another job on the card, a shared PCIe switch, or an IOMMU that is not in \
                 passthrough mode.",
                link.rate()
            ));
        }
    }
    let share = (rates.pageable[0] / up).min(rates.pageable[1] / down);
    if share < HEALTHY_STAGING {
        let cause = match (machine.threads.filter(|&n| n < machine.cpus), machine.cgroup_cpus()) {
            (Some(threads), _) => {
                format!("PINFLOW_THREADS allows only {}", counted(threads, "thread"))
            }
            (_, Some(cpus)) => format!("a cgroup allows only {}", counted(cpus, "core")),
            _ => format!("it has {}, which other work may share", counted(machine.cpus, "core")),
        };
        findings.push(format!(
            "Ordinary memory crosses at only {:.0}% of the link's speed, because the CPU cannot \
             copy faster: {cause}. Give it more cores, or keep data that crosses often in pinned \
             memory.",
            100.0 * share
        ));
    }
    findings
}

#[cfg(test)]
mod tests {
    use super::super::machine::Link;
    use super::*;

    fn found(link: f64, staged: f64, (generation, width): (usize, usize), cpus: usize) -> String {
        let rates = Rates { link: Some([link; 2]), pageable: [staged; 2], ..Rates::default() };
        let link = Link { generation, width };
        let best = Link { generation: 5, width: 16 };
        let slot = Slot { link: Some(link), best: Some(best), ..Slot::default() };
        let machine = Machine { cpus, cpus_allowed: (0..16).collect(), ..Machine::default() };
        about_rates(&rates, &slot, &machine).join("\n")
    }

    #[test]
    fn a_healthy_machine_has_no_findings_even_behind_a_virtual_slot() {
        assert_eq!(found(50.0, 46.0, (5, 16), 16), "");
        assert_eq!(found(50.0, 46.0, (1, 16), 16), "");
    }

    #[test]
    fn a_narrow_slot_a_slow_link_and_a_cpu_quota_are_each_named() {
        assert!(found(12.0, 12.0, (4, 8), 16).contains("PCIe 4 x8 but could do PCIe 5 x16"));
        assert!(found(20.0, 20.0, (5, 16), 16).contains("only 20.0 GB/s of the 63.0"));
        assert!(found(50.0, 10.0, (5, 16), 2).contains("a cgroup allows only 2 cores"));
    }

    #[test]
    fn only_cores_away_from_the_cards_node_are_a_finding() {
        let slot = Slot { numa_node: Some(1), local_cpus: (8..16).collect(), ..Slot::default() };
        let on = |cpus: std::ops::Range<usize>| {
            about_machine(&Machine { cpus_allowed: cpus.collect(), ..Machine::default() }, &slot)
        };
        assert!(on(0..16)[0].contains("--cpunodebind=1") && on(8..12).is_empty());
    }
}
