//! Sizing and filling the file of `with_memfd`, also where it exceeds the tracer's own `RLIMIT_FSIZE`.

use super::RemoteThread;
use crate::inject::InjectError;
use crate::process::file_size_limit::read_file_size_limit;
use memmap2::MmapMut;
use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;

impl RemoteThread<'_> {
    /// The limit is that of the process that makes the call, so the target makes it if only its limit suffices.
    pub(in crate::inject) fn resize_memfd(&mut self, file: &File, bytes: u64) -> Result<(), InjectError> {
        match file.set_len(bytes) {
            Err(error) if error.kind() == ErrorKind::FileTooLarge => {}
            result => return Ok(result?),
        }
        let limit_bytes = read_file_size_limit(self.id())?;
        if limit_bytes < bytes {
            return Err(InjectError::FileSizeLimit { limit_bytes });
        }
        // A seccomp filter is either suspended, or one that has just allowed our own `ftruncate`.
        self.run_system_call("ftruncate", libc::SYS_ftruncate, [self.descriptor, bytes, 0, 0, 0, 0]).map(drop)
    }

    #[allow(unsafe_code)]
    pub(in crate::inject) fn write_memfd(
        &mut self,
        file: &File,
        bytes: &[u8],
        offset: usize,
    ) -> Result<(), InjectError> {
        match file.write_all_at(bytes, offset as u64) {
            Err(error) if error.kind() == ErrorKind::FileTooLarge => {}
            result => return Ok(result?),
        }
        let end = offset + bytes.len();
        self.resize_memfd(file, file.metadata()?.len().max(end as u64))?;
        // SAFETY: the file is new, and the target's own code does not know its descriptor.
        let mut mapping = unsafe { MmapMut::map_mut(file) }?;
        // The limit does not apply to stores.
        mapping[offset..end].copy_from_slice(bytes);
        Ok(())
    }
}
