//! The properties that let the agent's image load in any process without side effects.

use attach_agent::IMAGE;
use iced_x86::{Code, Decoder, DecoderOptions, InstructionInfoFactory, OpKind};
use object::{Object, ObjectSection};

#[test]
fn image_has_no_imports_and_one_relocation() {
    let image = object::File::parse(IMAGE).unwrap();
    assert_eq!(image.dynamic_symbols().filter(object::ObjectSymbol::is_undefined).count(), 0);
    assert_eq!(image.dynamic_relocations().unwrap().count(), 1);
}

#[test]
fn image_changes_no_vector_or_x87_register() {
    let image = object::File::parse(IMAGE).unwrap();
    let text = image.section_by_name(".text").unwrap();
    let mut factory = InstructionInfoFactory::new();
    let mut instructions = Decoder::with_ip(64, text.data().unwrap(), text.address(), DecoderOptions::NONE).into_iter();
    while let Some(instruction) = instructions.next() {
        assert!(!instruction.is_invalid(), "undecodable at {:#x}", instruction.ip());
        // Arguments and results are stored to memory, and nothing else. An x87 register is copied, and the copy popped.
        match instruction.code() {
            Code::Movups_xmmm128_xmm | Code::VEX_Vextractf128_xmmm128_ymm_imm8
                if instruction.op0_kind() == OpKind::Memory =>
            {
                continue;
            }
            Code::Fld_sti if instructions.next().is_some_and(|next| next.code() == Code::Fstp_m80fp) => continue,
            _ => {}
        }
        for used in factory.info(&instruction).used_registers() {
            let register = used.register();
            assert!(register.is_gpr() || register.is_segment_register(), "{register:?} at {:#x}", instruction.ip());
        }
    }
}
