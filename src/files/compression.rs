//! Recognizes compressed files by their first bytes, and decompresses the common formats.

use std::io::{self, BufRead, Write};

type Decompress = fn(&mut dyn BufRead, &mut dyn Write) -> io::Result<()>;

pub struct Compression {
    pub name: &'static str,
    magic: &'static [u8],
    /// The command that decompresses a file to standard output.
    pub command: &'static str,
    pub decompress: Option<Decompress>,
}

/// That of `zstd --long=31`.
const MAX_ZSTD_WINDOW_LOG: u32 = 31;

const FORMATS: &[Compression] = &[
    Compression { name: "gzip", magic: b"\x1f\x8b", command: "gzip -dc", decompress: Some(decompress_gzip) },
    Compression { name: "zstd", magic: b"\x28\xb5\x2f\xfd", command: "zstd -dc", decompress: Some(decompress_zstd) },
    // The skippable frame with which `pzstd` begins.
    Compression { name: "zstd", magic: b"\x50\x2a\x4d\x18", command: "zstd -dc", decompress: Some(decompress_zstd) },
    Compression { name: "xz", magic: b"\xfd7zXZ\0", command: "xz -dc", decompress: Some(decompress_xz) },
    Compression { name: "bzip2", magic: b"BZh", command: "bzip2 -dc", decompress: None },
    Compression { name: "lz4", magic: b"\x04\x22\x4d\x18", command: "lz4 -dc", decompress: None },
    Compression { name: "lzip", magic: b"LZIP", command: "lzip -dc", decompress: None },
    Compression { name: "lzma", magic: b"\x5d\0\0", command: "xz -dc", decompress: None },
    Compression { name: "lzop", magic: b"\x89LZO", command: "lzop -dc", decompress: None },
    Compression { name: "compress", magic: b"\x1f\x9d", command: "gzip -dc", decompress: None },
    Compression { name: "zip", magic: b"PK\x03\x04", command: "unzip -p", decompress: None },
    Compression { name: "7-Zip", magic: b"7z\xbc\xaf\x27\x1c", command: "7z x -so", decompress: None },
];

pub fn detect_compression(prefix: &[u8]) -> Option<&'static Compression> {
    FORMATS.iter().find(|format| prefix.starts_with(format.magic))
}

fn decompress_gzip(input: &mut dyn BufRead, output: &mut dyn Write) -> io::Result<()> {
    io::copy(&mut flate2::bufread::MultiGzDecoder::new(input), output).map(drop)
}

fn decompress_zstd(input: &mut dyn BufRead, output: &mut dyn Write) -> io::Result<()> {
    let mut decoder = zstd::stream::read::Decoder::with_buffer(input)?;
    decoder.window_log_max(MAX_ZSTD_WINDOW_LOG)?;
    io::copy(&mut decoder, output).map(drop)
}

fn decompress_xz(mut input: &mut dyn BufRead, mut output: &mut dyn Write) -> io::Result<()> {
    lzma_rs::xz_decompress(&mut input, &mut output).map_err(io::Error::other)
}
