//! The output of a command: a regular file that is replaced atomically, or a stream that is written as it is.

use crate::files::{Direction, give_to_sudo_user, open_descriptor};
use crate::output::{explain_write_error, write_blocking};
use crate::termination::TerminationSignal;
use anyhow::{Context, Result, ensure};
use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};
use tempfile::TempPath;

pub struct OutputFile {
    writer: BufWriter<BlockingFile>,
    /// For a regular file: its temporary path, its final path, and the signals on which the former must be removed.
    pending: Option<(TempPath, PathBuf, TerminationSignal)>,
    written: u64,
}

struct BlockingFile(File);

impl Write for BlockingFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        write_blocking(&self.0, bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Whether `output` is the regular file that `input` names.
fn is_same_file(output: &Metadata, input: &Path) -> bool {
    let input = fs::metadata(if input == "-" { Path::new("/dev/stdin") } else { input });
    output.is_file() && input.is_ok_and(|input| (input.dev(), input.ino()) == (output.dev(), output.ino()))
}

/// Renames `temporary`, which is `file`, to `path`. A file that it replaces keeps its owner, as far as we may set that.
fn move_into_place(file: &File, temporary: TempPath, path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Ok(replaced) => {
            if replaced.is_file() {
                let _ = fchown(file, Some(replaced.uid()), Some(replaced.gid()));
            }
            Ok(temporary.persist(path)?)
        }
        Err(_) => {
            // Only a rename that cannot replace a file proves that the name is new.
            match temporary.persist_noclobber(path) {
                Ok(()) => give_to_sudo_user(file),
                Err(failure) => failure.path.persist(path)?,
            }
            Ok(())
        }
    }
}

impl OutputFile {
    /// `-` is standard output. `inputs` are the files that must not be replaced.
    pub fn create(path: &Path, inputs: &[PathBuf]) -> Result<Self> {
        let error_context = || format!("cannot write {}; choose another path with `-o`", path.display());
        let stream = match open_descriptor(path, Direction::Output).with_context(error_context)? {
            None if path.exists() && !path.is_file() => {
                Some(File::options().write(true).open(path).with_context(error_context)?)
            }
            descriptor => descriptor,
        };
        let existing = stream.as_ref().map_or_else(|| fs::metadata(path), File::metadata);
        ensure!(
            !existing.is_ok_and(|output| inputs.iter().any(|input| is_same_file(&output, input))),
            "{} is one of the inputs; choose another name with `-o`",
            path.display()
        );
        let (file, pending) = match stream {
            Some(file) => (file, None),
            None => {
                let termination = TerminationSignal::register()?;
                // A symbolic link is followed, not replaced.
                let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path)).with_context(error_context)?;
                let directory = path.parent().unwrap_or(&path);
                let (file, temporary) = tempfile::Builder::new()
                    .prefix(".attach")
                    .tempfile_in(directory)
                    .with_context(error_context)?
                    .into_parts();
                (file, Some((temporary, path, termination)))
            }
        };
        Ok(Self { writer: BufWriter::with_capacity(1 << 16, BlockingFile(file)), pending, written: 0 })
    }

    /// The context for a failed write to `path`, which this was created for.
    pub fn describe_failure(&self, path: &Path) -> String {
        match self.pending {
            Some(_) => format!("cannot write {}, which is unchanged", path.display()),
            None if path == "-" => "cannot write to standard output".to_owned(),
            None => format!("cannot write {}", path.display()),
        }
    }

    /// An unnamed file on the output's file system, since the temporary directory is often small or in memory.
    pub fn create_spill_file(&self) -> io::Result<File> {
        self.pending
            .as_ref()
            .and_then(|(_, path, _)| path.parent())
            .map_or_else(tempfile::tempfile, tempfile::tempfile_in)
    }

    /// Returns a function that fails after a termination signal.
    pub fn cancellation_check(&self) -> impl Fn() -> io::Result<()> + use<> {
        let termination = self.pending.as_ref().map(|(_, _, termination)| termination.clone());
        move || {
            if termination.as_ref().is_some_and(TerminationSignal::is_raised) {
                Err(io::Error::other("interrupted"))
            } else {
                Ok(())
            }
        }
    }

    /// Renames the file to its final path, and returns its size.
    pub fn finish(mut self) -> io::Result<u64> {
        self.writer.flush()?;
        self.cancellation_check()()?;
        if let Some((temporary, path, _)) = self.pending {
            move_into_place(&self.writer.get_ref().0, temporary, &path).map_err(explain_write_error)?;
        }
        Ok(self.written)
    }
}

impl Write for OutputFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.cancellation_check()()?;
        self.writer.write(bytes).inspect(|&count| self.written += count as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }
}
