//! The mappings of a process.

use super::{Pid, find_proc_directory};
use crate::address::TargetAddr;
use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::{fs, io};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub range: Range<TargetAddr>,
    pub readable: bool,
    pub writable: bool,
    pub executable: bool,
    pub shared: bool,
    pub file_offset: u64,
    pub device: u64,
    pub inode: u64,
    /// As the kernel prints it: empty, a name such as `[vdso]`, or a path that may end in ` (deleted)`.
    pub path: PathBuf,
}

/// All mappings, in address order.
pub fn read(pid: Pid) -> io::Result<Vec<Mapping>> {
    let text = fs::read(find_proc_directory(pid)?.join("maps"))?;
    Ok(text.split(|&byte| byte == b'\n').filter_map(parse_line).collect())
}

pub fn find_containing(mappings: &[Mapping], address: TargetAddr) -> Option<&Mapping> {
    let index = mappings.partition_point(|mapping| mapping.range.end <= address);
    mappings.get(index).filter(|mapping| mapping.range.contains(&address))
}

pub(crate) fn parse_line(line: &[u8]) -> Option<Mapping> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut text = || str::from_utf8(fields.next()?).ok();
    let hex = |digits: &str| u64::from_str_radix(digits, 16).ok();
    let (start, end) = text()?.split_once('-')?;
    let permissions = text()?;
    let file_offset = hex(text()?)?;
    let (major, minor) = text()?.split_once(':')?;
    let inode = text()?.parse().ok()?;
    Some(Mapping {
        range: TargetAddr(hex(start)?)..TargetAddr(hex(end)?),
        readable: permissions.contains('r'),
        writable: permissions.contains('w'),
        executable: permissions.contains('x'),
        shared: permissions.contains('s'),
        file_offset,
        device: libc::makedev(hex(major)? as u32, hex(minor)? as u32),
        inode,
        path: OsStr::from_bytes(fields.next().unwrap_or_default().trim_ascii_start()).into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn path_keeps_spaces_and_raw_bytes() {
        let mapping = parse_line(b"1000-3000 r-xp 00002000 fe:01 77     /opt/my app/\xff.so (deleted)").unwrap();
        assert_eq!(mapping.range, TargetAddr(0x1000)..TargetAddr(0x3000));
        assert!(mapping.executable && !mapping.writable && !mapping.shared);
        assert_eq!((mapping.file_offset, mapping.inode), (0x2000, 77));
        assert_eq!(mapping.path.as_os_str().as_bytes(), b"/opt/my app/\xff.so (deleted)");
    }
}
