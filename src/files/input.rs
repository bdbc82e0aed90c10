//! Opens the traces that commands read. Reading needs to seek, so a pipe or a compressed file is copied first.

use super::compression::{Compression, detect_compression};
use super::descriptor::{Direction, open_descriptor};
use crate::output::explain_write_error;
use crate::trace::{ReadError, TraceFile};
use anyhow::{Context, Result, bail, ensure};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, ErrorKind, IsTerminal, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

const BUFFER_BYTES: usize = 256 << 10;
/// Each copy takes a descriptor and disk space. Past this many, a compressed file is decompressed for each use.
const MAX_RETAINED_COPIES: usize = 16;

/// A pipe can be read only once in a process's life, while a command may open a trace several times.
static COPIES: Mutex<BTreeMap<PathBuf, File>> = Mutex::new(BTreeMap::new());

/// `path` may be a file, a pipe or `-` for standard input, and its contents may be compressed.
pub fn open_trace(path: impl AsRef<Path>) -> Result<TraceFile> {
    let path = path.as_ref();
    Ok(TraceFile::from_file(path, open_seekable(path)?)?)
}

fn open_seekable(path: &Path) -> Result<File> {
    let to_error = |cause| ReadError::Io { path: path.to_owned(), cause };
    let mut copies = COPIES.lock().expect("never poisoned");
    if let Some(copy) = copies.get(path) {
        return Ok(copy.try_clone()?);
    }
    let descriptor = open_descriptor(path, Direction::Input).map_err(to_error)?;
    let mut file = descriptor.map_or_else(|| File::open(path), Ok).map_err(to_error)?;
    ensure!(!file.is_terminal(), "{path:?} is a terminal; name a trace, or pipe one into attach");
    let is_regular = file.metadata().map_err(to_error)?.is_file();
    if is_regular {
        file.rewind().map_err(to_error)?;
    }
    let mut prefix = Vec::new();
    (&file).take(TraceFile::MAGIC.len() as u64).read_to_end(&mut prefix).map_err(to_error)?;
    ensure!(!prefix.is_empty(), "{path:?} is empty; record a trace with `attach -p PID --dump FILE`");
    let compression = detect_compression(&prefix);
    if compression.is_none() && is_regular {
        return Ok(file);
    }
    let copy = copy_trace(path, prefix.chain(file), compression)?;
    if !is_regular || copies.len() < MAX_RETAINED_COPIES {
        copies.insert(path.to_owned(), copy.try_clone()?);
    }
    Ok(copy)
}

/// Copies `input` to an unnamed file.
fn copy_trace(path: &Path, input: impl Read, compression: Option<&Compression>) -> Result<File> {
    let describe_copy = || {
        let directory = std::env::temp_dir();
        format!("cannot copy {path:?} to a temporary file in {} (TMPDIR chooses the directory)", directory.display())
    };
    let suggest_pipe = |command| format!("pipe it through `{command}`, as in `{command} FILE | attach report -`");
    if let Some(Compression { name, command, decompress: None, .. }) = compression {
        bail!("{path:?} is compressed with {name}, which attach does not read; {}", suggest_pipe(command));
    }
    let file = tempfile::tempfile().with_context(describe_copy)?;
    let mut copy =
        TraceCopy { file: BufWriter::with_capacity(BUFFER_BYTES, file), prefix: Vec::new(), write_error: None };
    let mut input = BufReader::with_capacity(BUFFER_BYTES, input);
    let result = match compression.and_then(|compression| compression.decompress) {
        Some(decompress) => decompress(&mut input, &mut copy),
        None => io::copy(&mut input, &mut copy).map(drop),
    };
    let TraceCopy { file: writer, prefix, write_error } = copy;
    let flushed = write_error.map_or_else(|| writer.into_inner().map_err(|error| error.into_error()), Err);
    let file = flushed.map_err(explain_write_error).with_context(describe_copy)?;
    let is_trace = prefix == TraceFile::MAGIC;
    let is_other_data = !TraceFile::MAGIC.starts_with(&prefix) || result.is_ok() && !is_trace;
    match (compression, result) {
        (None, _) if is_other_data => Err(ReadError::NotATrace(path.to_owned()).into()),
        (Some(Compression { name, .. }), _) if is_other_data => {
            bail!(
                "{path:?} is compressed with {name}, and its contents are no trace; if it is an archive, extract the trace first"
            )
        }
        (_, Ok(())) => Ok(file),
        // The trace then reports that it was cut short.
        (_, Err(error)) if is_trace && error.kind() == ErrorKind::UnexpectedEof => Ok(file),
        (None, Err(cause)) => Err(ReadError::Io { path: path.to_owned(), cause }.into()),
        (Some(Compression { name, command, .. }), Err(error)) => {
            bail!("cannot decompress {path:?}, which is compressed with {name}: {error}; {}", suggest_pipe(command))
        }
    }
}

/// Fails as soon as the data is seen to be no trace, since it may be endless.
struct TraceCopy {
    file: BufWriter<File>,
    prefix: Vec<u8>,
    /// A decoder does not tell this from an error in its input.
    write_error: Option<io::Error>,
}

impl Write for TraceCopy {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let missing_count = TraceFile::MAGIC.len() - self.prefix.len();
        self.prefix.extend(bytes.iter().take(missing_count));
        if !TraceFile::MAGIC.starts_with(&self.prefix) {
            return Err(ErrorKind::InvalidData.into());
        }
        self.write_error = self.file.write_all(bytes).err();
        self.write_error.as_ref().map_or(Ok(bytes.len()), |error| Err(error.kind().into()))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
