//! Capturing a string. It is copied through the thread's string buffer, since the stack may be nearly exhausted.

use super::kernel;
use crate::abi::PAGE_BYTES;
use crate::abi::capture::{MAX_STRING_BYTES, STRING_NULL, STRING_TRUNCATED};
use crate::abi::shared::ThreadState;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::compiler_fence;

/// One extra byte shows whether the string is truncated.
const MAX_READ_BYTES: u8 = MAX_STRING_BYTES as u8 + 1;
/// Bounds the retries when signal handlers keep overwriting the buffer.
const MAX_ATTEMPTS: usize = 4;

/// Yields a string as a word with its length, followed by its bytes.
pub struct StringReader {
    address: u64,
    is_known: bool,
    ends_in_nul: bool,
    requested_bytes: u8,
    emitted_words: u8,
    word_count: u8,
}

impl StringReader {
    #[inline(always)]
    pub fn new(address: Option<u64>, length: Option<u64>, ends_in_nul: bool) -> Self {
        let length = if ends_in_nul { Some(u64::MAX) } else { length };
        let is_known = address.and(length).is_some();
        let requested_bytes = length.unwrap_or(0).min(MAX_READ_BYTES.into()) as u8;
        Self { address: address.unwrap_or(0), is_known, ends_in_nul, requested_bytes, emitted_words: 0, word_count: 1 }
    }

    pub fn is_finished(&self) -> bool {
        self.emitted_words >= self.word_count
    }

    /// `None` if the string cannot be read. `owner` distinguishes this probe from those of signal handlers, which share
    /// the buffer.
    #[inline(never)]
    pub fn next_word(&mut self, thread: &ThreadState, owner: u64) -> Option<u64> {
        self.emitted_words += 1;
        if self.is_known && self.address == 0 && self.requested_bytes > 0 {
            return Some(STRING_NULL);
        }
        let index = usize::from(self.emitted_words).checked_sub(2);
        let mut full_length = None;
        for _ in 0..MAX_ATTEMPTS {
            let word = index.and_then(|index| thread.string_buffer.get(index)).map(|word| word.load(Relaxed));
            compiler_fence(SeqCst);
            match (word, full_length) {
                _ if thread.string_buffer_owner.load(Relaxed) != owner => {}
                (Some(word), _) => return Some(word),
                (None, Some(full_length)) => {
                    let kept = MAX_STRING_BYTES.min(full_length);
                    self.word_count += kept.div_ceil(8) as u8;
                    return Some(kept as u64 | if full_length > kept { STRING_TRUNCATED } else { 0 });
                }
                (None, None) => {}
            }
            thread.string_buffer_owner.store(owner, Relaxed);
            compiler_fence(SeqCst);
            full_length = Some(self.read(thread)?);
        }
        None
    }

    /// Returns the string's length, up to `MAX_READ_BYTES`.
    #[inline(always)]
    fn read(&self, thread: &ThreadState) -> Option<usize> {
        let buffer = &thread.string_buffer;
        let requested = self.is_known.then_some(usize::from(self.requested_bytes))?;
        let mut read = 0;
        let is_nul = |&at: &usize| buffer.get(at / 8).is_none_or(|word| word.load(Relaxed).to_le_bytes()[at % 8] == 0);
        while read < requested {
            let from = self.address.wrapping_add(read as u64);
            let length = (requested - read).min(PAGE_BYTES - from as usize % PAGE_BYTES);
            // SAFETY: `length` bytes fit in the rest of `buffer`, whose words may be written through any pointer.
            if !unsafe { kernel::copy_checked(from, buffer.as_ptr().cast::<u8>().cast_mut().add(read), length) } {
                return None;
            }
            if self.ends_in_nul
                && let end @ Some(_) = (read..read + length).find(is_nul)
            {
                return end;
            }
            read += length;
        }
        Some(read)
    }
}
