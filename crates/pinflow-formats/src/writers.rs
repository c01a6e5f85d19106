//! Finding out whether a program has a file open for writing through the HDF5 library.
//!
//! Linux grants a read lease only on a file that has no writer, which makes a quick first test. It
//! answers only the file's owner and root, and it knows only the processes of this machine.
#![allow(unsafe_code)]

pub(crate) use system::exist;

#[cfg(target_os = "linux")]
mod system {
    use std::fs::{self, File};
    use std::io;
    use std::os::fd::AsRawFd;
    use std::path::Path;

    use libc::c_int;

    /// ext4, XFS, Btrfs, ZFS, tmpfs and overlayfs. Network file systems refuse leases for other
    /// reasons too.
    const LOCAL: [u32; 6] =
        [0xef53, 0x5846_5342, 0x9123_683e, 0x2fc1_2fc1, 0x0102_1994, 0x794c_7630];

    /// Whether `file`, which is open for reading only, is known to have such a writer.
    ///
    /// HDF5 opens its files without `O_CLOEXEC`, and Python and Rust open theirs with it. That tells
    /// a writer from a descriptor that is merely held, as by Python's `NamedTemporaryFile`. A writer
    /// that /proc does not show, such as one in another container, always counts.
    pub fn exist(file: &File) -> bool {
        let is_local =
            rustix::fs::fstatfs(file).is_ok_and(|fs| LOCAL.contains(&(fs.f_type as u32)));
        if !is_local || !is_lease_refused(file) {
            return false;
        }
        // A descriptor may be closed during a search, and another opened after it.
        for _ in 0..3 {
            let flags = writers_flags(file);
            if !flags.is_empty() {
                return flags.iter().any(|flags| flags & libc::O_CLOEXEC == 0);
            } else if !is_lease_refused(file) {
                return false;
            }
        }
        true
    }

    fn is_lease_refused(file: &File) -> bool {
        const F_SETSIG: c_int = 10;
        let set = |command, value: c_int| {
            // SAFETY: the descriptor is open, and each of the commands below takes one integer.
            let status = unsafe { libc::fcntl(file.as_raw_fd(), command, value) };
            if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
        };
        // A writer that arrives during the lease causes a signal. The default, SIGIO, would end the
        // process, and SIGURG is ignored.
        set(F_SETSIG, libc::SIGURG)
            .and_then(|()| set(libc::F_SETLEASE, libc::F_RDLCK))
            .and_then(|()| set(libc::F_SETLEASE, libc::F_UNLCK))
            .is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }

    /// The flags of each descriptor in /proc that can write to `file`.
    fn writers_flags(file: &File) -> Vec<c_int> {
        let path = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).ok();
        let entries = |folder: &Path| folder.read_dir().into_iter().flatten().flatten();
        let mut found = Vec::new();
        for process in entries(Path::new("/proc")).map(|entry| entry.path()) {
            let is_the_file = |fd: &fs::DirEntry| fs::read_link(fd.path()).ok() == path;
            let flags_of = |fd: fs::DirEntry| {
                let info = fs::read_to_string(process.join("fdinfo").join(fd.file_name())).ok()?;
                let octal = info.lines().find_map(|line| line.strip_prefix("flags:"))?;
                c_int::from_str_radix(octal.trim(), 8).ok()
            };
            found.extend(entries(&process.join("fd")).filter(is_the_file).filter_map(flags_of));
        }
        found.retain(|flags| flags & libc::O_ACCMODE != libc::O_RDONLY);
        found
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    pub fn exist(_: &std::fs::File) -> bool {
        false
    }
}
