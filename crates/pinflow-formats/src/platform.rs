//! Everything that depends on the operating system, each with a portable fallback.

use std::fs::{self, File};
use std::io;
use std::path::Path;

pub(crate) use system::{
    DirectFile, check_size_limit, create_nameless, exchange, link, reserve, sync_file_system,
};

#[cfg(unix)]
pub(crate) fn read_exact_at(file: &File, offset: usize, buffer: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, buffer, offset as u64)
}

#[cfg(unix)]
pub(crate) fn write_all_at(file: &File, offset: usize, bytes: &[u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::write_all_at(file, bytes, offset as u64)
}

#[cfg(windows)]
pub(crate) fn read_exact_at(file: &File, offset: usize, buffer: &mut [u8]) -> io::Result<()> {
    use std::os::windows::fs::FileExt;
    let mut done = 0;
    while done < buffer.len() {
        match file.seek_read(&mut buffer[done..], (offset + done) as u64)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => done += count,
        }
    }
    Ok(())
}

#[cfg(windows)]
pub(crate) fn write_all_at(file: &File, offset: usize, bytes: &[u8]) -> io::Result<()> {
    use std::os::windows::fs::FileExt;
    let mut done = 0;
    while done < bytes.len() {
        match file.seek_write(&bytes[done..], (offset + done) as u64)? {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            count => done += count,
        }
    }
    Ok(())
}

/// Whether it is a pipe or a socket.
#[cfg(unix)]
pub(crate) fn is_stream(metadata: &fs::Metadata) -> bool {
    use std::os::unix::fs::FileTypeExt;
    metadata.file_type().is_fifo() || metadata.file_type().is_socket()
}

#[cfg(not(unix))]
pub(crate) fn is_stream(_: &fs::Metadata) -> bool {
    false
}

/// The path whose encoded bytes are `bytes`.
#[cfg(unix)]
pub(crate) fn path_from(bytes: &[u8]) -> Option<&Path> {
    Some(Path::new(<std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(bytes)))
}

#[cfg(not(unix))]
pub(crate) fn path_from(bytes: &[u8]) -> Option<&Path> {
    str::from_utf8(bytes).ok().map(Path::new)
}

/// Equal for all names and links of one file.
#[cfg(unix)]
pub(crate) type FileId = (u64, u64);

#[cfg(not(unix))]
pub(crate) type FileId = Option<std::path::PathBuf>;

#[cfg(unix)]
pub(crate) fn file_id(_: &Path, metadata: &fs::Metadata) -> FileId {
    use std::os::unix::fs::MetadataExt;
    (metadata.dev(), metadata.ino())
}

#[cfg(not(unix))]
pub(crate) fn file_id(path: &Path, _: &fs::Metadata) -> FileId {
    fs::canonicalize(path).ok()
}

/// The identity of the file at `path`, if there is one.
pub(crate) fn identify(path: &Path) -> Option<FileId> {
    fs::metadata(path).ok().map(|metadata| file_id(path, &metadata))
}

/// What the system keeps about a file besides its contents.
#[derive(Default)]
pub(crate) struct Status {
    /// When the contents or anything else last changed, in seconds and nanoseconds.
    pub changed: (i64, i64),
    /// The number of links, the permissions, the owner and the group.
    pub attributes: (u64, u32, u32, u32),
}

#[cfg(unix)]
pub(crate) fn status(metadata: &fs::Metadata) -> Status {
    use std::os::unix::fs::MetadataExt;
    Status {
        changed: (metadata.ctime(), metadata.ctime_nsec()),
        attributes: (metadata.nlink(), metadata.mode(), metadata.uid(), metadata.gid()),
    }
}

#[cfg(not(unix))]
pub(crate) fn status(_: &fs::Metadata) -> Status {
    Status::default()
}

/// Gives `file` the owner, group and permissions of the `earlier` one that it replaces, as far as
/// the user may. If the group cannot be kept, the new group gets no more rights than everyone has.
#[cfg(unix)]
pub(crate) fn copy_access(file: &File, earlier: &fs::Metadata) {
    use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
    let group = Some(earlier.gid());
    // File systems without owners and permissions refuse these calls, and lose nothing by it.
    let _ = fchown(file, Some(earlier.uid()), group).or_else(|_| fchown(file, None, group));
    let mut mode = earlier.mode();
    if !file.metadata().is_ok_and(|new| new.gid() == earlier.gid()) {
        mode &= !0o070 | (mode & 0o007) << 3;
    }
    let _ = file.set_permissions(fs::Permissions::from_mode(mode));
}

#[cfg(not(unix))]
pub(crate) fn copy_access(file: &File, earlier: &fs::Metadata) {
    let _ = file.set_permissions(earlier.permissions());
}

/// A new hidden folder in `parent` that other users cannot enter. It is removed when dropped.
pub(crate) fn private_folder(parent: &Path) -> io::Result<tempfile::TempDir> {
    let mut builder = tempfile::Builder::new();
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
    builder.prefix(".pinflow-").tempdir_in(parent)
}

/// Waits until `file` is on the disk. It succeeds on a file system or a device that has no sync.
pub(crate) fn sync(file: &File) -> io::Result<()> {
    use io::ErrorKind::{InvalidInput, Unsupported};
    match file.sync_all() {
        Err(error) if matches!(error.kind(), InvalidInput | Unsupported) => Ok(()),
        other => other,
    }
}

/// Waits until the names in `folder` are on the disk. It does nothing on Windows, and for a folder
/// that may not be listed.
pub(crate) fn sync_folder(folder: &Path) -> io::Result<()> {
    match File::open(folder) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(()),
        folder => sync(&folder?),
    }
}

/// Calls `visit` for all that lies in `folder`, at any depth. It follows no link.
pub(crate) fn walk(folder: &Path, visit: &mut dyn FnMut(fs::DirEntry)) -> io::Result<()> {
    for entry in folder.read_dir()? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            walk(&entry.path(), visit)?;
        }
        visit(entry);
    }
    Ok(())
}

#[cfg(target_os = "linux")]
mod system {
    use std::os::fd::AsRawFd;
    use std::path::PathBuf;

    use rustix::fs::{Advice, AtFlags, CWD, FallocateFlags, Mode, OFlags, RenameFlags};
    use rustix::io::{Errno, ReadWriteFlags, preadv2};
    use rustix::process::{Resource, getrlimit};

    use super::{File, Path, io};

    pub fn create_nameless(folder: &Path) -> Option<File> {
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(folder, flags, Mode::from(0o666)).ok()?);
        // Without /proc the file could never be given a name.
        alias(&file).exists().then_some(file)
    }

    pub fn link(file: &File, name: &Path) -> io::Result<()> {
        Ok(rustix::fs::linkat(CWD, alias(file), CWD, name, AtFlags::SYMLINK_FOLLOW)?)
    }

    /// Swaps two names in one step.
    pub fn exchange(one: &Path, other: &Path) -> io::Result<()> {
        Ok(rustix::fs::renameat_with(CWD, one, CWD, other, RenameFlags::EXCHANGE)?)
    }

    /// Waits until all of the file system that holds `file` is on the disk.
    pub fn sync_file_system(file: &File) -> io::Result<()> {
        Ok(rustix::fs::syncfs(file)?)
    }

    /// Passing this limit would raise a signal instead of an error.
    pub fn check_size_limit(len: usize) -> io::Result<()> {
        let is_past = getrlimit(Resource::Fsize).current.is_some_and(|limit| len as u64 > limit);
        if is_past { Err(Errno::FBIG.into()) } else { Ok(()) }
    }

    pub fn reserve(file: &File, len: usize) -> io::Result<()> {
        check_size_limit(len)?;
        let len = len as u64;
        // Asking first spares other programs a disk that is full for a moment. Some network and
        // user-space file systems report no size at all.
        let disk = rustix::fs::fstatvfs(file).ok().filter(|disk| disk.f_blocks > 0);
        if disk.is_some_and(|disk| len > disk.f_bfree.saturating_mul(disk.f_frsize)) {
            return Err(Errno::NOSPC.into());
        }
        match rustix::fs::fallocate(file, FallocateFlags::empty(), 0, len) {
            Err(error @ (Errno::NOSPC | Errno::DQUOT | Errno::FBIG)) => Err(error.into()),
            _ => file.set_len(len),
        }
    }

    /// A file that is read past the page cache.
    pub struct DirectFile {
        direct: File,
        /// A second descriptor without read-ahead, for asking whether a page is cached.
        probe: File,
    }

    impl DirectFile {
        /// `None` if the file system does not allow it.
        pub fn reopen(file: &File) -> Option<Self> {
            let flags = OFlags::DIRECT | OFlags::RDONLY | OFlags::CLOEXEC;
            let direct = rustix::fs::open(alias(file), flags, Mode::empty()).ok()?.into();
            let probe = File::open(alias(file)).ok()?;
            rustix::fs::fadvise(&probe, 0, None, Advice::Random).ok()?;
            Some(Self { direct, probe })
        }

        /// Whether the byte at `offset` is known to be cached. If it is not, the system may start to
        /// read its page.
        ///
        /// `mincore` and `cachestat` would not, but tell only of files that the user may write.
        pub fn is_cached(&self, offset: usize) -> bool {
            let mut byte = [0];
            let buffers = &mut [io::IoSliceMut::new(&mut byte)];
            preadv2(&self.probe, buffers, offset as u64, ReadWriteFlags::NOWAIT).is_ok()
        }

        /// Drops those bytes from the cache.
        pub fn evict(&self, offset: usize, len: usize) {
            let len = std::num::NonZero::new(len as u64);
            let _ = rustix::fs::fadvise(&self.probe, offset as u64, len, Advice::DontNeed);
        }

        /// Reads `least` bytes or more into `buffer`, which is aligned as `offset` is.
        pub fn read_at_least(
            &self,
            offset: usize,
            buffer: &mut [u8],
            least: usize,
        ) -> io::Result<()> {
            match rustix::io::pread(&self.direct, buffer, offset as u64)? {
                count if count >= least => Ok(()),
                _ => Err(io::ErrorKind::UnexpectedEof.into()),
            }
        }
    }

    fn alias(file: &File) -> PathBuf {
        format!("/proc/self/fd/{}", file.as_raw_fd()).into()
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use super::{File, Path, io};

    pub enum DirectFile {}

    impl DirectFile {
        pub fn reopen(_: &File) -> Option<Self> {
            None
        }

        pub fn is_cached(&self, _: usize) -> bool {
            match *self {}
        }

        pub fn evict(&self, _: usize, _: usize) {}

        pub fn read_at_least(&self, _: usize, _: &mut [u8], _: usize) -> io::Result<()> {
            match *self {}
        }
    }

    pub fn check_size_limit(_: usize) -> io::Result<()> {
        Ok(())
    }

    pub fn create_nameless(_: &Path) -> Option<File> {
        None
    }

    pub fn link(_: &File, _: &Path) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn exchange(_: &Path, _: &Path) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn sync_file_system(_: &File) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn reserve(file: &File, len: usize) -> io::Result<()> {
        file.set_len(len as u64)
    }
}
