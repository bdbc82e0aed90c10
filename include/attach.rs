//! Regions, marks and counters for `attach --markers`. Copy this file into your crate and declare it with
//! `#[macro_use] mod attach;`. It is under the MIT licence and needs no other crate. Each use compiles to one nop and
//! a note in the ELF file; for another platform than Linux x86-64, to nothing.
//!
//! ```ignore
//! attach_region!("parse");              // until the end of the enclosing block
//! attach_mark!("cache miss");
//! attach_mark!("request", id);          // with an integer
//! attach_counter!("queue length", n);   // an integer that is drawn over time
//! ```
//!
//! A name is one string literal, without any of `"`, `\`, `{` and `}`. A region must not contain an `.await`.
#![allow(unused_macros)]

macro_rules! attach_region {
    ($name:literal) => {
        let _region = {
            struct Region;
            impl ::core::ops::Drop for Region {
                #[inline(always)]
                fn drop(&mut self) {
                    attach_site!("attach_region_end", $name, "",);
                }
            }
            attach_site!("attach_region", $name, "",);
            Region
        };
    };
}

macro_rules! attach_mark {
    ($name:literal) => {
        attach_site!("attach_mark", $name, "", options(readonly))
    };
    ($name:literal, $value:expr) => {{
        let _value = $value as i64;
        attach_site!("attach_mark", $name, "-8@{}", in(reg) _value, options(readonly))
    }};
}

macro_rules! attach_counter {
    ($name:literal, $value:expr) => {{
        let _value = $value as i64;
        attach_site!("attach_counter", $name, "-8@{}", in(reg) _value, options(readonly))
    }};
}

/// A five-byte nop, which a jump can replace in one write, and its note in the format of SystemTap.
macro_rules! attach_site {
    ($provider:literal, $name:literal, $operands:literal, $($rest:tt)*) => {{
        #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
        #[allow(unsafe_code, unused_unsafe)]
        // SAFETY: the only instructions are nops.
        unsafe {
            ::core::arch::asm!(
                ".p2align 6,,4",
                "992: .byte 0x0f, 0x1f, 0x44, 0x00, 0x00",
                ".pushsection .note.stapsdt, \"?\", \"note\"",
                ".balign 4",
                ".4byte 8, 994f - 993f, 3",
                ".asciz \"stapsdt\"",
                "993: .8byte 992b, 0, 0",
                ::core::concat!(".asciz \"", $provider, "\", \"", $name, "\", \"", $operands, "\""),
                "994: .balign 4",
                ".popsection",
                options(att_syntax, nostack, preserves_flags),
                $($rest)*
            )
        };
    }};
}
