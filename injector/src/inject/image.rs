//! The agent's ELF image, and the addresses of its symbols.

use crate::address::LinkAddr;
use crate::binary::Binary;
use crate::elf::ElfFile;
use attach_agent::IMAGE;
use object::LittleEndian;
use object::elf::{FileHeader64, PT_LOAD};
use object::read::elf::{FileHeader, ProgramHeader};
use std::sync::LazyLock;

pub struct Image(Binary);

impl Image {
    pub fn get() -> &'static Self {
        static PARSED: LazyLock<Image> =
            LazyLock::new(|| Image(Binary::new(ElfFile::from_static(IMAGE).expect("the build made an ELF file"))));
        &PARSED
    }

    pub fn elf(&self) -> &Binary {
        &self.0
    }

    pub fn get_symbol_address(&self, symbol: &str) -> LinkAddr {
        self.0.find_symbol(symbol).unwrap_or_else(|| panic!("the agent defines {symbol}")).address
    }

    /// The word that the loader fills with the offset of the agent's thread-local storage.
    pub fn get_tls_offset_slot(&self) -> LinkAddr {
        LinkAddr(u64::from_le_bytes(*self.get_relocation().first_chunk().expect("the agent has a relocation")))
    }

    /// The file range of the relocation that requests static thread-local storage. Zeroing it cancels the request.
    pub fn get_tls_relocation_range(&self) -> std::ops::Range<usize> {
        let start = self.get_relocation().as_ptr() as usize - IMAGE.as_ptr() as usize;
        start..start + self.get_relocation().len()
    }

    fn get_relocation(&self) -> &[u8] {
        let section = self.0.find_section(".rela.dyn").expect("the agent has a relocation");
        self.0.get_bytes(section.address, section.size as usize).expect("it is loaded")
    }

    /// The `p_flags` field of the writable segment's program header.
    pub fn get_data_flags_address(&self) -> LinkAddr {
        let header = FileHeader64::<LittleEndian>::parse(IMAGE).expect("the build made an ELF file");
        let segments = header.program_headers(LittleEndian, IMAGE).expect("the agent has segments");
        let data = segments.iter().rfind(|segment| segment.p_type(LittleEndian) == PT_LOAD).expect("the data is last");
        // The first segment maps the start of the file at address 0.
        LinkAddr((&raw const data.p_flags as usize - IMAGE.as_ptr() as usize) as u64)
    }

    pub fn get_eh_frame_address(&self) -> LinkAddr {
        self.0.find_section(".eh_frame").expect("the agent has unwind tables").address
    }
}
