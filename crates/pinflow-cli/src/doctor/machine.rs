//! What Linux tells about the machine and a card's slot. What it does not tell stays `None`.

use std::collections::BTreeSet;
use std::path::Path;
use std::{fmt, fs};

use serde_json::{Value, json};

/// Transfers a second and lane, in billions, of each PCIe generation.
const GENERATIONS: [f64; 7] = [2.5, 5.0, 8.0, 16.0, 32.0, 64.0, 128.0];

#[derive(Default)]
pub struct Machine {
    /// The cores that the process can keep busy, under its affinity and its cgroup's quota.
    pub cpus: usize,
    pub cpus_online: Option<usize>,
    pub cpus_allowed: BTreeSet<usize>,
    /// `PINFLOW_THREADS`.
    pub threads: Option<usize>,
    pub numa_nodes: Option<usize>,
    pub memory: Option<usize>,
    /// Present if it is below `memory`.
    pub cgroup_memory: Option<usize>,
    /// The mode of transparent huge pages.
    pub huge_pages: Option<String>,
    pub has_nvidia_card: bool,
}

impl Machine {
    pub fn read(root: &Path) -> Self {
        let count = |file| text(root, file).map(|text| list(&text).len());
        let field = |file, name: &str| {
            let text = text(root, file)?;
            text.lines().find_map(|line| Some(line.strip_prefix(name)?.trim().to_owned()))
        };
        let kibibytes = field("proc/meminfo", "MemTotal:");
        let memory =
            kibibytes.and_then(|n| n.strip_suffix(" kB")?.parse::<usize>().ok()?.checked_mul(1024));
        // The default budget is a quarter of the smaller of RAM and the cgroup's limit.
        let usable = pinflow::pinned_usage().limit.saturating_mul(4);
        let modes = text(root, "sys/kernel/mm/transparent_hugepage/enabled");
        let is_nvidia_gpu = |card: fs::DirEntry| {
            text(&card.path(), "vendor").is_some_and(|vendor| vendor == "0x10de")
                && text(&card.path(), "class").is_some_and(|class| class.starts_with("0x03"))
        };
        let cards = fs::read_dir(root.join("sys/bus/pci/devices"));
        Self {
            cpus: std::thread::available_parallelism().map_or(1, usize::from),
            cpus_online: count("sys/devices/system/cpu/online"),
            cpus_allowed: list(
                &field("proc/self/status", "Cpus_allowed_list:").unwrap_or_default(),
            ),
            threads: std::env::var("PINFLOW_THREADS").ok().and_then(|n| n.trim().parse().ok()),
            numa_nodes: count("sys/devices/system/node/online"),
            memory,
            cgroup_memory: memory.filter(|all| usable < all / 100 * 99).map(|_| usable),
            huge_pages: modes.and_then(|modes| Some(modes.split(['[', ']']).nth(1)?.into())),
            has_nvidia_card: cards.into_iter().flatten().flatten().any(is_nvidia_gpu),
        }
    }

    /// The cores that a cgroup's quota allows, if that is fewer than the process may run on.
    pub fn cgroup_cpus(&self) -> Option<usize> {
        (self.cpus < self.cpus_allowed.len()).then_some(self.cpus)
    }

    pub fn json(&self) -> Value {
        json!({
            "cpus": self.cpus,
            "cpus_online": self.cpus_online,
            "cgroup_cpus": self.cgroup_cpus(),
            "numa_nodes": self.numa_nodes,
            "memory_bytes": self.memory,
            "cgroup_memory_bytes": self.cgroup_memory,
            "pinned_budget_bytes": pinflow::pinned_usage().limit,
            "huge_pages": self.huge_pages,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Link {
    pub generation: usize,
    pub width: usize,
}

impl Link {
    /// GB/s in each direction, after the line code and before the packets' headers.
    pub fn rate(self) -> f64 {
        let code = match self.generation {
            1 | 2 => 8.0 / 10.0,
            3..=5 => 128.0 / 130.0,
            _ => 242.0 / 256.0,
        };
        GENERATIONS[self.generation - 1] * code * self.width as f64 / 8.0
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PCIe {} x{}", self.generation, self.width)
    }
}

/// Where a card is plugged in.
#[derive(Default)]
pub struct Slot {
    pub link: Option<Link>,
    /// The fastest link that the card supports.
    pub best: Option<Link>,
    pub numa_node: Option<usize>,
    pub local_cpus: BTreeSet<usize>,
}

impl Slot {
    pub fn read(root: &Path, address: &str) -> Self {
        let card = root.join("sys/bus/pci/devices").join(address.to_ascii_lowercase());
        let link = |which: &str| {
            let speed = text(&card, &format!("{which}_link_speed"))?;
            let speed: f64 = speed.split_whitespace().next()?.parse().ok()?;
            let generation = GENERATIONS.iter().position(|&known| known == speed)? + 1;
            let width = text(&card, &format!("{which}_link_width"))?.parse().ok()?;
            (1..=32).contains(&width).then_some(Link { generation, width })
        };
        Self {
            link: link("current"),
            best: link("max"),
            numa_node: text(&card, "numa_node").and_then(|node| node.parse().ok()),
            local_cpus: list(&text(&card, "local_cpulist").unwrap_or_default()),
        }
    }

    pub fn json(&self) -> Value {
        json!({
            "generation": self.link.map(|link| link.generation),
            "width": self.link.map(|link| link.width),
            "gigabytes_per_second": self.link.map(Link::rate),
            "max_generation": self.best.map(|link| link.generation),
            "max_width": self.best.map(|link| link.width),
            "numa_node": self.numa_node,
        })
    }
}

fn text(folder: &Path, file: &str) -> Option<String> {
    fs::read_to_string(folder.join(file)).ok().map(|text| text.trim().to_owned())
}

/// The numbers in a list such as `0-3,8`.
fn list(text: &str) -> BTreeSet<usize> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse::<u16>().ok()?..=last.parse().ok()?)
    };
    text.split(',').filter_map(range).flatten().map(usize::from).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slot(files: &[(&str, &str)]) -> Slot {
        let root = tempfile::tempdir().unwrap();
        let card = root.path().join("sys/bus/pci/devices/0000:3b:00.0");
        fs::create_dir_all(&card).unwrap();
        files.iter().for_each(|(name, text)| fs::write(card.join(name), text).unwrap());
        Slot::read(root.path(), "0000:3B:00.0")
    }

    #[test]
    fn a_slot_is_read_as_linux_writes_it() {
        let slot = slot(&[
            ("current_link_speed", "8.0 GT/s PCIe\n"),
            ("current_link_width", "8\n"),
            ("max_link_speed", "32.0 GT/s PCIe\n"),
            ("max_link_width", "16\n"),
            ("numa_node", "1\n"),
            ("local_cpulist", "2-4,9\n"),
        ]);
        let rates = [slot.link, slot.best].map(|l| l.map(|l| format!("{l} {:.2}", l.rate())));
        assert_eq!(rates.map(Option::unwrap), ["PCIe 3 x8 7.88", "PCIe 5 x16 63.02"]);
        assert_eq!((slot.numa_node, slot.local_cpus), (Some(1), [2, 3, 4, 9].into()));
    }

    #[test]
    fn what_a_virtual_machine_hides_stays_unknown() {
        let slot = slot(&[
            ("current_link_speed", "Unknown\n"),
            ("current_link_width", "0\n"),
            ("max_link_speed", "2.5 GT/s PCIe\n"),
            ("max_link_width", "255\n"),
            ("numa_node", "-1\n"),
        ]);
        assert_eq!((slot.link, slot.best, slot.numa_node), (None, None, None));
    }
}
