//! How much memory and how many CPUs this process may use, containers included.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

/// Assumed where the system does not tell.
const FALLBACK_MEMORY: usize = 8 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Limits {
    /// The smaller of RAM and every enclosing cgroup's limit, in bytes.
    pub memory: usize,
    /// The smaller of the CPUs we may run on and every enclosing cgroup's quota.
    pub cpus: usize,
}

pub(crate) fn limits() -> Limits {
    static LIMITS: OnceLock<Limits> = OnceLock::new();
    *LIMITS.get_or_init(|| {
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        Limits { memory: ram().unwrap_or(FALLBACK_MEMORY), cpus }.within_cgroups(Path::new("/"))
    })
}

#[cfg(unix)]
fn ram() -> Option<usize> {
    // SAFETY: `sysconf` only reads system constants.
    let [pages, size] =
        [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|n| unsafe { libc::sysconf(n) });
    usize::try_from(pages).ok()?.checked_mul(usize::try_from(size).ok()?)
}

#[cfg(not(unix))]
fn ram() -> Option<usize> {
    None
}

impl Limits {
    /// Lowered to the limits of our cgroups and their ancestors, in the file system at `root`.
    fn within_cgroups(mut self, root: &Path) -> Self {
        for group in cgroup_folders(root) {
            let numbers = |file: &str| -> Vec<usize> {
                let text = fs::read_to_string(group.join(file)).unwrap_or_default();
                // "max" and "-1" mean no limit.
                text.split_whitespace().map_while(|word| word.parse().ok()).collect()
            };
            let memory = [numbers("memory.max"), numbers("memory.limit_in_bytes")].concat();
            self.memory = memory.into_iter().fold(self.memory, usize::min);
            let v1 = [numbers("cpu.cfs_quota_us"), numbers("cpu.cfs_period_us")].concat();
            for quota in [numbers("cpu.max"), v1] {
                if let [time, period @ (1..)] = quota[..] {
                    self.cpus = self.cpus.min((time / period).max(1));
                }
            }
        }
        self
    }
}

/// A container may see its own group at the mount point, so every ancestor is listed, that one too.
fn cgroup_folders(root: &Path) -> Vec<PathBuf> {
    let memberships = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let mut folders = Vec::new();
    for line in memberships.lines() {
        if let [_, controllers, group] = line.splitn(3, ':').collect::<Vec<_>>()[..] {
            let mount = root.join("sys/fs/cgroup").join(controllers);
            folders.extend(
                Path::new(group.trim_start_matches('/')).ancestors().map(|g| mount.join(g)),
            );
        }
    }
    folders
}

#[cfg(test)]
mod tests {
    use super::*;

    const MACHINE: Limits = Limits { memory: 512 << 30, cpus: 64 };

    fn limits_with(files: &[(&str, &str)]) -> Limits {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        MACHINE.within_cgroups(root.path())
    }

    #[test]
    fn limits_follow_a_parent_cgroup_v2() {
        let limits = limits_with(&[
            ("proc/self/cgroup", "0::/pod/job\n"),
            ("sys/fs/cgroup/pod/memory.max", "8589934592\n"),
            ("sys/fs/cgroup/pod/cpu.max", "200000 100000\n"),
            ("sys/fs/cgroup/pod/job/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/job/cpu.max", "max 100000\n"),
        ]);
        assert_eq!(limits, Limits { memory: 8 << 30, cpus: 2 });
    }

    #[test]
    fn limits_follow_a_parent_cgroup_v1() {
        let limits = limits_with(&[
            ("proc/self/cgroup", "4:memory:/pod/job\n3:cpu,cpuacct:/pod/job\n"),
            ("sys/fs/cgroup/memory/pod/memory.limit_in_bytes", "8589934592\n"),
            ("sys/fs/cgroup/memory/pod/job/memory.limit_in_bytes", "9223372036854771712\n"),
            ("sys/fs/cgroup/cpu,cpuacct/pod/cpu.cfs_quota_us", "200000\n"),
            ("sys/fs/cgroup/cpu,cpuacct/pod/cpu.cfs_period_us", "100000\n"),
            ("sys/fs/cgroup/cpu,cpuacct/pod/job/cpu.cfs_quota_us", "-1\n"),
            ("sys/fs/cgroup/cpu,cpuacct/pod/job/cpu.cfs_period_us", "100000\n"),
        ]);
        assert_eq!(limits, Limits { memory: 8 << 30, cpus: 2 });
    }

    #[test]
    fn without_cgroups_the_machine_is_the_limit() {
        assert_eq!(limits_with(&[]), MACHINE);
    }
}
