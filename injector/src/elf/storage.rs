//! The bytes of a file, mapped or owned.

use super::ElfFile;
use gimli::{CloneStableDeref, StableDeref};
use memmap2::Mmap;
use std::borrow::Cow;
use std::fs::File;
use std::ops::{Deref, Range};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

pub(super) enum Storage {
    Mapped(Mmap),
    Owned(Vec<u8>),
    Static(&'static [u8]),
}

impl Storage {
    #[allow(unsafe_code)]
    pub fn map(file: &File) -> io::Result<Self> {
        // SAFETY: the mapping is read-only and every access is bounds-checked against its fixed length.
        // Programs and libraries are replaced, not rewritten: that would break the processes that run them.
        unsafe { Mmap::map(file) }.map(Self::Mapped)
    }
}

impl Deref for Storage {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Mapped(mapping) => mapping,
            Self::Owned(bytes) => bytes,
            Self::Static(bytes) => bytes,
        }
    }
}

/// Opens a regular file. Paths come from the target, and opening a FIFO or a device could block.
pub(crate) fn open_regular_file(path: &Path) -> io::Result<File> {
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)
}

impl ElfFile {
    /// The decompressed contents of the section `name`, without a borrow of the file. Empty if there is none.
    ///
    /// Sections of one name are concatenated: gcc gives each type unit of a `.dwo` file a section of its own.
    pub(crate) fn share_section(&self, name: Option<&str>) -> SharedBytes {
        let sections = self.sections().iter().filter(|section| Some(&*section.name) == name);
        let contents = sections.filter_map(|section| section.decompress_data(self)).reduce(|mut all, next| {
            all.to_mut().extend_from_slice(&next);
            all
        });
        match contents {
            Some(Cow::Borrowed(bytes)) if !bytes.is_empty() => {
                let start = bytes.as_ptr().addr() - self.storage.as_ptr().addr();
                SharedBytes { storage: self.storage.clone(), range: start..start + bytes.len() }
            }
            other => SharedBytes::from_vec(other.unwrap_or_default().into_owned()),
        }
    }
}

#[derive(Clone)]
pub(crate) struct SharedBytes {
    storage: Arc<Storage>,
    range: Range<usize>,
}

impl SharedBytes {
    pub fn from_vec(bytes: Vec<u8>) -> Self {
        Self { range: 0..bytes.len(), storage: Arc::new(Storage::Owned(bytes)) }
    }
}

impl Deref for SharedBytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.storage[self.range.clone()]
    }
}

impl fmt::Debug for SharedBytes {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.range.fmt(formatter)
    }
}

// SAFETY: the bytes are behind an `Arc` and immutable, so moving the handle does not move them.
#[allow(unsafe_code)]
unsafe impl StableDeref for SharedBytes {}

// SAFETY: a clone shares the same `Arc` and range.
#[allow(unsafe_code)]
unsafe impl CloneStableDeref for SharedBytes {}
