//! Opens a trace of any version, complete or not. Nothing in it is trusted.

use super::container::{
    FILE_HEADER_BYTES, MAGIC, MAX_EXPANSION, RecordHeader, RecordLocation, VERSION, decompress_body, kind,
};
use super::{v1, v2};
use crate::trace::codec::{Batch, Chunk};
use crate::trace::model::{CallKey, Catalog, CpuSample, EndReason, StackFrame, StackTable, ThreadId};
use crate::trace::profile::Summary;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const SEARCH_BLOCK_BYTES: usize = 4096;

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("cannot read {path:?}: {cause}; name a file that `attach --dump` wrote")]
    Io { path: PathBuf, cause: io::Error },
    #[error("{0:?} is not a trace; record one with `attach -p PID --dump FILE`")]
    NotATrace(PathBuf),
    #[error("{path:?} has trace format {version}, and this attach reads up to format {VERSION}; use a newer attach")]
    Newer { path: PathBuf, version: u32 },
    #[error(
        "{path:?} holds several traces, one after another; split it with `head -c {offset}` and `tail -c +{}`",
        .offset + 1
    )]
    Concatenated { path: PathBuf, offset: u64 },
    #[error("{0:?} holds statistics but no single calls; leave out --from, --to and -t, or record with --dump")]
    NoEvents(PathBuf),
}

/// What is loaded when a file is opened.
#[derive(Debug, Default)]
pub(in crate::trace) struct FileIndex {
    pub catalog: Catalog,
    pub keys: Vec<CallKey>,
    pub stacks: Arc<StackTable>,
    pub event_records: Vec<RecordLocation>,
    pub sample_records: Vec<RecordLocation>,
    totals_records: Vec<RecordLocation>,
    /// The latest time in any record's header.
    pub end_ticks: u64,
    /// That of the end record, if there is one.
    final_ticks: Option<u64>,
    damaged_count: u64,
}

/// A trace whose tables are loaded. Events and samples stay on disk until they are read.
#[derive(Debug)]
pub struct TraceFile {
    path: PathBuf,
    file: File,
    is_version_1: bool,
    pub(in crate::trace) index: FileIndex,
    damaged_chunk_count: AtomicU64,
}

impl TraceFile {
    /// The first bytes of every trace.
    pub const MAGIC: &[u8] = MAGIC;

    /// `path` must be an uncompressed regular file, so this is not for a path that the user gives.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, ReadError> {
        let path = path.as_ref();
        Self::from_file(path, File::open(path).map_err(|cause| ReadError::Io { path: path.to_owned(), cause })?)
    }

    /// `path` is the name for messages.
    pub fn from_file(path: &Path, file: File) -> Result<Self, ReadError> {
        let path = path.to_owned();
        let to_error = |cause| ReadError::Io { path: path.clone(), cause };
        let metadata = file.metadata().map_err(to_error)?;
        if !metadata.is_file() || metadata.len() < FILE_HEADER_BYTES {
            return Err(ReadError::NotATrace(path));
        }
        let mut header = [0; FILE_HEADER_BYTES as usize];
        file.read_exact_at(&mut header, 0).map_err(to_error)?;
        let version = u32::from_le_bytes(header.as_chunks().0[3]);
        if !header.starts_with(MAGIC) {
            return Err(ReadError::NotATrace(path));
        } else if version > VERSION {
            return Err(ReadError::Newer { path, version });
        }
        let mut trace = Self {
            path,
            file,
            is_version_1: version <= 1,
            index: FileIndex::default(),
            damaged_chunk_count: AtomicU64::new(0),
        };
        trace.scan(metadata.len())?;
        Ok(trace)
    }

    pub fn catalog(&self) -> &Catalog {
        &self.index.catalog
    }

    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> Result<(), ReadError> {
        self.file.read_exact_at(bytes, offset).map_err(|cause| ReadError::Io { path: self.path.clone(), cause })
    }

    /// `None` if it is damaged.
    fn read_body(&self, record: &RecordLocation) -> Result<Option<Vec<u8>>, ReadError> {
        let mut body = vec![0; record.header.length as usize];
        self.read_at(record.body_offset, &mut body)?;
        Ok(record.header.matches_body(&body).then_some(body))
    }

    fn read_content(&self, record: &RecordLocation) -> Result<Option<Vec<u8>>, ReadError> {
        Ok(self.read_body(record)?.and_then(|body| decompress_body(&body)))
    }

    fn scan(&mut self, file_length: u64) -> Result<(), ReadError> {
        let mut offset = FILE_HEADER_BYTES;
        let mut bytes = [0; RecordHeader::BYTES];
        while offset + RecordHeader::BYTES as u64 <= file_length {
            self.read_at(offset, &mut bytes)?;
            if bytes.starts_with(MAGIC) {
                return Err(ReadError::Concatenated { path: self.path.clone(), offset });
            }
            let Some(header) = RecordHeader::parse(&bytes) else {
                self.index.damaged_count += 1;
                offset = self.find_next_header(offset + 1, file_length)?;
                continue;
            };
            let record = RecordLocation { body_offset: offset + RecordHeader::BYTES as u64, header };
            offset = record.body_offset + u64::from(header.length);
            if offset > file_length {
                break;
            }
            self.index.end_ticks = self.index.end_ticks.max(header.end_ticks);
            match header.kind {
                kind::EVENTS => self.index.event_records.push(record),
                kind::SAMPLES => self.index.sample_records.push(record),
                kind::TOTALS => self.index.totals_records.push(record),
                kind::END => self.index.final_ticks = Some(header.end_ticks),
                kind::CATALOG | kind::CALL_KEYS | kind::STACK_FRAMES => {
                    let loaded =
                        self.read_content(&record)?.and_then(|content| self.load_table(header.kind, &content, offset));
                    self.index.damaged_count += u64::from(loaded.is_none());
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn load_table(&mut self, kind: u32, content: &[u8], end_offset: u64) -> Option<()> {
        // Entries that were lost to damage took some bytes of the file too.
        let is_plausible = |first_index: u32| u64::from(first_index) <= end_offset * MAX_EXPANSION as u64;
        let index = &mut self.index;
        match kind {
            kind::CATALOG => {
                let entries =
                    if self.is_version_1 { v1::decode_catalog(content) } else { v2::decode_catalog(content) }?;
                entries.into_iter().for_each(|entry| index.catalog.apply(entry));
            }
            kind::CALL_KEYS => {
                let decoded =
                    if self.is_version_1 { v1::decode_call_keys(content) } else { v2::decode_call_keys(content) };
                let (first_index, keys) = decoded.filter(|&(first_index, _)| is_plausible(first_index))?;
                index.keys.resize(first_index as usize, CallKey::UNKNOWN);
                index.keys.extend(keys);
            }
            _ => {
                let (first_id, frames) =
                    v2::decode_stack_frames(content).filter(|&(first_id, _)| is_plausible(first_id))?;
                let stacks = Arc::make_mut(&mut index.stacks);
                let missing_count = (first_id as usize).checked_sub(stacks.get_frames().len())?;
                for frame in std::iter::repeat_n(StackFrame::UNKNOWN, missing_count).chain(frames) {
                    stacks.push(frame);
                }
            }
        }
        Some(())
    }

    /// The offset of the next intact header, or `file_length`.
    fn find_next_header(&self, mut offset: u64, file_length: u64) -> Result<u64, ReadError> {
        let mut block = [0; SEARCH_BLOCK_BYTES];
        while offset + RecordHeader::BYTES as u64 <= file_length {
            let block = &mut block[..(file_length - offset).min(SEARCH_BLOCK_BYTES as u64) as usize];
            self.read_at(offset, block)?;
            if let Some(index) =
                block.windows(RecordHeader::BYTES).position(|bytes| RecordHeader::parse(bytes).is_some())
            {
                return Ok(offset + index as u64);
            }
            offset += (block.len() - RecordHeader::BYTES + 1) as u64;
        }
        Ok(file_length)
    }

    /// The newest totals that can be read, and whether they are those of the whole recording.
    pub(in crate::trace) fn read_totals(&self) -> Result<(Summary, bool), ReadError> {
        let decode = if self.is_version_1 { v1::decode_totals } else { v2::decode_totals };
        let mut skipped_count = 0;
        let mut newest = None;
        for record in self.index.totals_records.iter().rev() {
            newest = self.read_content(record)?.and_then(|content| decode(&content)).filter(Summary::is_valid);
            if newest.is_some() {
                break;
            }
            skipped_count += 1;
        }
        let is_final =
            newest.as_ref().zip(self.index.final_ticks).is_some_and(|(summary, ticks)| summary.end_ticks >= ticks);
        let mut summary = newest.unwrap_or_default();
        summary.catalog = self.index.catalog.clone();
        summary.stacks = Arc::clone(&self.index.stacks);
        summary.damaged_chunks = self.index.damaged_count + skipped_count;
        if !self.is_whole() {
            summary.end_reason = EndReason::Cut;
        }
        Ok((summary, is_final))
    }

    /// Returns false if the chunk is damaged.
    pub(in crate::trace) fn read_batch(&self, record: &RecordLocation, batch: &mut Batch) -> Result<bool, ReadError> {
        let RecordHeader { thread, start_ticks, end_ticks, .. } = record.header;
        let decoded = self
            .read_body(record)?
            .and_then(|bytes| Chunk { thread, start_ticks, end_ticks, bytes }.decompress_into(batch));
        self.damaged_chunk_count.fetch_add(decoded.is_none().into(), Relaxed);
        Ok(decoded.is_some())
    }

    /// A damaged record has none.
    pub(in crate::trace) fn read_sample_record(
        &self,
        record: &RecordLocation,
    ) -> Result<Vec<(ThreadId, CpuSample)>, ReadError> {
        let samples = self.read_content(record)?.and_then(|content| v2::decode_samples(&content));
        self.damaged_chunk_count.fetch_add(samples.is_none().into(), Relaxed);
        Ok(samples.unwrap_or_default())
    }

    /// Whether it has single calls or samples, besides the totals.
    pub fn has_events(&self) -> bool {
        !self.index.event_records.is_empty() || !self.index.sample_records.is_empty()
    }

    pub(in crate::trace) fn make_no_events_error(&self) -> ReadError {
        ReadError::NoEvents(self.path.clone())
    }

    /// False if the file was cut short.
    pub fn is_whole(&self) -> bool {
        self.index.final_ticks.is_some()
    }

    /// How many records could not be read, of those that have been tried.
    pub fn damaged_chunks(&self) -> u64 {
        self.index.damaged_count + self.count_damaged_events()
    }

    pub(in crate::trace) fn count_damaged_events(&self) -> u64 {
        self.damaged_chunk_count.load(Relaxed)
    }

    /// Checks every record of events and samples against its checksum, and returns how many records are damaged.
    pub fn verify(&self) -> Result<u64, ReadError> {
        let records = self.index.event_records.iter().chain(&self.index.sample_records);
        records
            .map(|record| Ok(u64::from(self.read_body(record)?.is_none())))
            .chain([Ok(self.index.damaged_count)])
            .sum()
    }
}
