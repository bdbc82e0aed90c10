//! Parsing and planning a corrupt file gives an error or a result, never a panic.

use crate::address::{LoadBias, TargetAddr};
use crate::arch::PlanOptions;
use crate::binary::Binary;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{RngSeed, TestRunner};
use std::process::Command;

const SOURCE: &str = "
    #include <stdio.h>
    static int one(void) { return 1; }
    static void *choose(void) { return one; }
    int chosen(void) __attribute__((ifunc(\"choose\")));
    static inline int twice(int x) { return 2 * x; }
    int print(const char *text) { return puts(text); }
    int pick(int op, int x) {
        switch (op) { case 0: return x; case 1: return -x; case 2: return twice(x); case 3: return x / 3;
                      case 4: return print(\"4\"); case 5: return chosen(); default: __builtin_trap(); }
    }";

fn build_small_library() -> Vec<u8> {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("small.c"), SOURCE).unwrap();
    let options = "-O2 -g -shared -fPIC -Wl,-z,noseparate-code,-z,norelro,--build-id -o small.so small.c";
    assert!(Command::new("gcc").args(options.split(' ')).current_dir(&directory).status().unwrap().success());
    std::fs::read(directory.path().join("small.so")).unwrap()
}

fn run_all_queries(file: &Binary) {
    let _ = (file.soname(), file.list_imports().count(), file.find_symbol("pick"), file.find_safe_caller_ranges(true));
    let planner = file.get_planner();
    planner.find_cloning_functions();
    for function in file.functions().iter() {
        let _ = (
            function.get_display_name("small.so"),
            function.list_aliases(function.get_raw_name()),
            file.find_symbol_containing(function.address),
        );
        let _ =
            (file.debug_info.find_source_frames(function.address), file.debug_info.was_also_inlined(function.address));
        let _ = (file.get_signature(function.index), planner.plan_marker(function.address + 3, PlanOptions::default()));
        let _ = (planner.find_callees(function.index), file.hash_function_code(&function));
        if let Ok(plan) =
            planner.plan_function(function.index, PlanOptions { breakpoints: true, ..PlanOptions::default() })
        {
            let _ = plan.assemble(LoadBias(0), TargetAddr(0x10_0000), TargetAddr(0x10_0040));
        }
    }
}

#[test]
fn every_truncation_is_an_error() {
    let original = build_small_library();
    assert!(Binary::from_bytes(original.clone()).is_ok());
    for length in 0..original.len() {
        assert!(Binary::from_bytes(original[..length].to_vec()).is_err(), "{length} bytes");
    }
}

#[test]
fn corrupt_file_causes_no_panic() {
    let original = build_small_library();
    let value = prop_oneof![Just(0), Just(u64::MAX), Just(1 << 63), 0..0x4000u64, any::<u64>()];
    let corruptions = prop::collection::vec((any::<Index>(), 0..4u32, value), 1..12);
    let config = ProptestConfig { cases: 8000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() };
    let check = |corruptions: Vec<(Index, u32, u64)>| {
        let mut bytes = original.clone();
        for (offset, scale, value) in corruptions {
            let width = 1 << scale;
            bytes[offset.index(original.len() / width) * width..][..width]
                .copy_from_slice(&value.to_le_bytes()[..width]);
        }
        Binary::from_bytes(bytes).iter().for_each(run_all_queries);
        Ok(())
    };
    TestRunner::new(config).run(&corruptions, check).unwrap();
}
