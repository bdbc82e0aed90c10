//! JSON arrays that are filled in parallel, and spilled to a temporary file until they are written in sequence.

use crate::export::background_writer::BackgroundWriter;
use crate::export::protobuf::append_varint;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

const BLOCK_BYTES: usize = 1 << 17;

pub struct Spill {
    file: File,
    length: u64,
}

impl Spill {
    /// `file` must have no other users.
    pub fn new(file: File) -> Self {
        Self { file, length: 0 }
    }

    /// Discards the contents, once all columns have been written.
    pub fn clear(&mut self) {
        self.length = 0;
    }
}

/// Holds either numbers, in a compact form, or JSON values that are each followed by a comma.
#[derive(Default)]
pub struct Column {
    buffer: Vec<u8>,
    /// The offset and length of each spilled block.
    blocks: Vec<(u64, usize)>,
}

impl Column {
    #[inline(always)]
    pub fn push_number(&mut self, spill: &mut Spill, number: u64) -> io::Result<()> {
        self.push(spill, |bytes| append_varint(bytes, number))
    }

    #[inline(always)]
    pub fn push(&mut self, spill: &mut Spill, encode: impl FnOnce(&mut Vec<u8>)) -> io::Result<()> {
        encode(&mut self.buffer);
        if self.buffer.len() < BLOCK_BYTES { Ok(()) } else { self.spill(spill) }
    }

    #[cold]
    fn spill(&mut self, spill: &mut Spill) -> io::Result<()> {
        spill.file.write_all_at(&self.buffer, spill.length).map_err(crate::output::explain_write_error)?;
        self.blocks.push((spill.length, self.buffer.len()));
        spill.length += self.buffer.len() as u64;
        self.buffer.clear();
        Ok(())
    }

    /// `encode` writes a number and a comma.
    pub fn write_numbers(
        &self,
        name: &str,
        (spill, out): (&Spill, &mut BackgroundWriter),
        encode: impl Fn(&mut Vec<u8>, u64),
    ) -> io::Result<()> {
        self.write(name, (spill, out), |bytes, block| {
            let mut number = 0;
            let mut shift = 0;
            for &byte in block {
                number |= u64::from(byte & 0x7f) << shift;
                shift += 7;
                if byte < 0x80 {
                    encode(bytes, std::mem::take(&mut number));
                    shift = 0;
                }
            }
        })
    }

    /// Writes `,"name":[…]`. `encode` converts each block to JSON.
    pub fn write(
        &self,
        name: &str,
        (spill, out): (&Spill, &mut BackgroundWriter),
        encode: impl Fn(&mut Vec<u8>, &[u8]),
    ) -> io::Result<()> {
        write!(out.bytes, ",\"{name}\":[")?;
        let mut block = Vec::new();
        for &(offset, length) in &self.blocks {
            block.resize(length, 0);
            spill.file.read_exact_at(&mut block, offset)?;
            out.flush_if_full()?;
            encode(&mut out.bytes, &block);
        }
        encode(&mut out.bytes, &self.buffer);
        out.bytes.pop_if(|last| *last == b',');
        out.bytes.push(b']');
        out.flush_if_full()
    }
}
