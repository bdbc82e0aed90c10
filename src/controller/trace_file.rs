//! The output of `--dump`, which is opened before the target is touched and truncated only once tracing has begun.

use super::pipe_writer::PipeWriter;
use crate::files::{Direction, get_sudo_user, give_to_sudo_user, open_descriptor};
use crate::termination::TerminationSignal;
use crate::{output, print_message};
use anyhow::{Context, Result, anyhow, ensure};
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::stat::fstat;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

/// Traces name functions and may hold their arguments.
const FILE_MODE: u32 = 0o600;
/// Snapshots are named after this if the output has no name of its own in a directory.
const DEFAULT_SNAPSHOT_BASE: &str = "attach.trace";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Origin {
    Created,
    Existing,
    /// Whoever opened it has decided between truncating and appending.
    Descriptor,
}

pub struct TraceOutput {
    pub path: PathBuf,
    file: Option<File>,
    metadata: Metadata,
    origin: Origin,
}

fn create_new_file(path: &Path) -> io::Result<File> {
    File::options().write(true).create_new(true).mode(FILE_MODE).open(path).inspect(give_to_sudo_user)
}

fn open_existing_file(path: &Path) -> io::Result<File> {
    let metadata = fs::metadata(path).ok();
    // With `O_CREAT`, `fs.protected_regular` refuses another user's file in /tmp even to root. The user who ran `sudo`
    // is trusted, and owns the trace of the previous run.
    let is_sudo_users = metadata.as_ref().is_some_and(|metadata| Some(metadata.uid()) == get_sudo_user());
    let open = |flags| {
        let flags = flags | libc::O_NOCTTY;
        File::options()
            .write(true)
            .create(!is_sudo_users)
            .truncate(false)
            .mode(FILE_MODE)
            .custom_flags(flags)
            .open(path)
    };
    if metadata.as_ref().is_some_and(|metadata| metadata.file_type().is_fifo()) {
        match open(libc::O_NONBLOCK) {
            Err(error) if error.raw_os_error() == Some(libc::ENXIO) => {
                print_message!("waiting for a reader of the FIFO {}", path.display())
            }
            result => return result,
        }
    }
    open(0)
}

fn open_output(path: &Path) -> io::Result<(File, Origin)> {
    if let Some(file) = open_descriptor(path, Direction::Output)? {
        return Ok((file, Origin::Descriptor));
    }
    match create_new_file(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok((open_existing_file(path)?, Origin::Existing)),
        result => Ok((result?, Origin::Created)),
    }
}

impl TraceOutput {
    /// This waits for the reader of a FIFO, so call it while termination signals still end the process.
    pub fn open(path: &Path) -> Result<Self> {
        let (file, origin) = open_output(path).map_err(|error| explain_write_error(path, error))?;
        ensure!(
            !file.is_terminal(),
            "{} is a terminal, and a trace is binary; name a file, or redirect it",
            path.display()
        );
        Ok(Self { path: path.to_owned(), metadata: file.metadata()?, file: Some(file), origin })
    }

    /// Whether `path` names the trace afterwards.
    pub fn is_named_file(&self) -> bool {
        self.origin != Origin::Descriptor && self.metadata.is_file()
    }

    /// Whether whatever is printed on standard output would end up inside the trace.
    pub fn is_standard_output(&self) -> bool {
        !self.metadata.file_type().is_char_device()
            && fstat(io::stdout()).is_ok_and(|it| (it.st_dev, it.st_ino) == (self.metadata.dev(), self.metadata.ino()))
    }

    /// The path for [`create_numbered`].
    pub(super) fn get_snapshot_base(&self) -> PathBuf {
        let is_named_fifo = self.origin != Origin::Descriptor && self.metadata.file_type().is_fifo();
        if self.is_named_file() || is_named_fifo { self.path.clone() } else { DEFAULT_SNAPSHOT_BASE.into() }
    }

    /// Truncates a named file, and returns the writer.
    pub(super) fn begin_writing(mut self) -> Result<Box<dyn Write + Send>> {
        let file = self.file.take().expect("taken only here");
        let file_type = self.metadata.file_type();
        if file_type.is_fifo() || file_type.is_socket() {
            return Ok(Box::new(PipeWriter::new(file, TerminationSignal::register()?)));
        }
        let make_private = || file.set_permissions(Permissions::from_mode(FILE_MODE));
        if self.is_named_file() {
            make_private().with_context(|| {
                format!("cannot make {} private; remove it, or choose another name", self.path.display())
            })?;
            file.set_len(0).map_err(|error| explain_write_error(&self.path, error))?;
        } else if file_type.is_file()
            && self.metadata.len() == 0
            && fcntl(&file, FcntlArg::F_GETFL)? & libc::O_APPEND == 0
        {
            // The shell has made it for this trace alone.
            let _ = make_private();
        }
        Ok(Box::new(file))
    }
}

impl Drop for TraceOutput {
    fn drop(&mut self) {
        if self.origin == Origin::Created && self.file.is_some() {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// Creates the first of `out.1.trace`, `out.2.trace` and so on that does not exist, for `out.trace`.
pub fn create_numbered(path: &Path) -> Result<(PathBuf, File)> {
    let mut number = 0;
    loop {
        number += 1;
        let numbered =
            path.with_extension(number.to_string()).with_added_extension(path.extension().unwrap_or_default());
        match create_new_file(&numbered) {
            Ok(file) => return Ok((numbered, file)),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            Err(error) => return Err(explain_write_error(&numbered, error)),
        }
    }
}

pub fn explain_write_error(path: &Path, error: io::Error) -> anyhow::Error {
    let next_step = match error.kind() {
        ErrorKind::NotFound => "; create its directory first",
        ErrorKind::IsADirectory => "; name a file in it",
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
            ", or record less with -f or -d; what was written can still be read"
        }
        ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => "; its reader has closed it, so tracing has ended",
        ErrorKind::TimedOut => "; the trace is cut short",
        // `main` names the limit.
        _ if output::find_limit_advice(&error.to_string()).is_some() => "",
        _ => "; choose a path that you may write to",
    };
    anyhow!("cannot write {}: {}{next_step}", path.display(), output::explain_write_error(error))
}
