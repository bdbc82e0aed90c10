//! The thread that compresses chunks and writes the file. No producer ever waits for it.
//!
//! When it lacks CPU time, producers compress their own chunks. When the output is too slow, chunks are dropped and
//! counted, since waiting would block the target's threads.

use super::flight_recorder::FlightRecorder;
use super::lock::lock;
use crate::trace::codec::SharedChunk;
use crate::trace::format::{Record, RecordWriter, encode_catalog, encode_events};
use crate::trace::model::CatalogEntry;
use std::io::{self, BufWriter, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};

/// Each takes 256 KiB.
const MAX_UNCOMPRESSED_CHUNKS: usize = 8;
const MAX_QUEUED_BYTES: usize = 64 << 20;
const FILE_BUFFER_BYTES: usize = 256 << 10;

type Job = Box<dyn FnOnce(&mut Output) + Send>;

#[derive(Default)]
struct WriterStatus {
    queued_chunks: AtomicUsize,
    queued_bytes: AtomicUsize,
    written_bytes: AtomicU64,
    dropped_chunks: AtomicU64,
    error: Mutex<Option<io::Error>>,
}

/// The state of the writer thread.
struct Output {
    /// `None` also after a failed write, so that the file ends in at most one partial record.
    file: Option<RecordWriter<BufWriter<Box<dyn Write + Send>>>>,
    flight_recorder: Option<FlightRecorder>,
    /// They are written together, before the next record.
    pending_entries: Vec<CatalogEntry>,
    status: Arc<WriterStatus>,
}

impl Output {
    fn write<'a>(&mut self, records: impl IntoIterator<Item = &'a Record>, flushes: bool) {
        let entries = std::mem::take(&mut self.pending_entries);
        let Some(file) = &mut self.file else { return };
        let result = (encode_catalog(entries).iter().try_for_each(|record| file.write_record(record)))
            .and_then(|()| records.into_iter().try_for_each(|record| file.write_record(record)))
            .and_then(|()| if flushes { file.flush() } else { Ok(()) });
        self.status.written_bytes.store(file.written_bytes, Relaxed);
        if let Err(error) = result {
            *lock(&self.status.error) = Some(error);
            self.file = None;
        }
    }

    fn store(&mut self, record: Record) {
        match &mut self.flight_recorder {
            Some(flight_recorder) => flight_recorder.push(record),
            None => self.write([&record], false),
        }
    }

    fn list_flight_records(&self) -> Vec<Arc<Record>> {
        self.flight_recorder.as_ref().map(FlightRecorder::list_records).unwrap_or_default()
    }
}

pub(super) struct BackgroundWriter {
    jobs: Sender<Job>,
    status: Arc<WriterStatus>,
    pub has_file: bool,
    /// There is a file or a flight recorder.
    pub stores_events: bool,
}

impl BackgroundWriter {
    pub fn spawn(file: Option<Box<dyn Write + Send>>, flight_recorder_bytes: Option<u64>) -> Self {
        let (jobs, queue) = mpsc::channel::<Job>();
        let has_file = file.is_some();
        let mut output = Output {
            file: file.map(|file| RecordWriter::new(BufWriter::with_capacity(FILE_BUFFER_BYTES, file))),
            flight_recorder: flight_recorder_bytes.map(FlightRecorder::new),
            pending_entries: Vec::new(),
            status: Arc::default(),
        };
        let status = Arc::clone(&output.status);
        let thread = std::thread::Builder::new().name("writer".to_owned());
        thread
            .spawn(move || queue.into_iter().for_each(|job| job(&mut output)))
            .expect("cannot start the writer thread");
        Self { jobs, status, has_file, stores_events: has_file || flight_recorder_bytes.is_some() }
    }

    fn send(&self, byte_count: usize, job: impl FnOnce(&mut Output) + Send + 'static) {
        self.status.queued_bytes.fetch_add(byte_count, Relaxed);
        // After a panic of the thread, `run_and_wait` reports it.
        let _ = self.jobs.send(Box::new(move |output| {
            job(output);
            output.status.queued_bytes.fetch_sub(byte_count, Relaxed);
        }));
    }

    /// Runs `job` after all that is queued.
    fn run_and_wait<T: Send + 'static>(&self, job: impl FnOnce(&mut Output) -> T + Send + 'static) -> io::Result<T> {
        let (sender, receiver) = mpsc::channel();
        self.send(0, move |output| _ = sender.send(job(output)));
        receiver.recv().map_err(|_| io::Error::other("the writer thread has crashed; please report this"))
    }

    pub fn is_full(&self) -> bool {
        self.status.queued_bytes.load(Relaxed) > MAX_QUEUED_BYTES
    }

    pub fn describe(&self, entries: &[CatalogEntry]) {
        if self.has_file {
            let entries = entries.to_vec();
            self.send(0, |output| output.pending_entries.extend(entries));
        }
    }

    /// For a record that later ones depend on, and that is never dropped.
    pub fn write(&self, record: Record) {
        self.send(record.body.len(), move |output| output.write([&record], false));
    }

    /// For a record that the flight recorder takes, if there is one.
    pub fn store(&self, record: Record) {
        if self.is_full() {
            self.status.dropped_chunks.fetch_add(1, Relaxed);
        } else {
            self.send(record.body.len(), |output| output.store(record));
        }
    }

    /// Has `chunk` compressed, and stored if `is_stored`.
    pub fn submit(&self, chunk: Arc<SharedChunk>, is_stored: bool) {
        if self.status.queued_chunks.load(Relaxed) >= MAX_UNCOMPRESSED_CHUNKS {
            let chunk = chunk.compress();
            if is_stored {
                self.store(encode_events(chunk));
            }
            return;
        }
        self.status.queued_chunks.fetch_add(1, Relaxed);
        self.send(0, move |output| {
            let chunk = chunk.compress();
            output.status.queued_chunks.fetch_sub(1, Relaxed);
            if is_stored {
                output.store(encode_events(chunk));
            }
        });
    }

    /// Returns the error of an earlier write, if there was one.
    pub fn request_flush(&self) -> io::Result<()> {
        if self.has_file {
            self.send(0, |output| output.write([], true));
        }
        self.check_status()
    }

    pub fn list_flight_records(&self) -> io::Result<Vec<Arc<Record>>> {
        self.run_and_wait(|output| output.list_flight_records())
    }

    /// Writes the flight recorder's records and then `last_records`, and waits for that.
    pub fn finish(&self, last_records: Vec<Record>) -> io::Result<()> {
        self.run_and_wait(move |output| {
            let flight_records = output.list_flight_records();
            output.write(flight_records.iter().map(Arc::as_ref).chain(&last_records), true);
        })?;
        self.check_status()
    }

    fn check_status(&self) -> io::Result<()> {
        let Some(error) = &*lock(&self.status.error) else { return Ok(()) };
        Err(error
            .raw_os_error()
            .map_or_else(|| io::Error::new(error.kind(), error.to_string()), io::Error::from_raw_os_error))
    }

    pub fn get_written_bytes(&self) -> u64 {
        self.status.written_bytes.load(Relaxed)
    }

    pub fn get_dropped_chunks(&self) -> u64 {
        self.status.dropped_chunks.load(Relaxed)
    }
}
