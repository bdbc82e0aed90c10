//! The forms in which toolchains store debug and unwind information.

use crate::support::*;
use attach_injector::stacks::Snapshot;
use attach_injector::unwind::WalkEnd;

const WITHOUT_EH_FRAME: &str = "-fno-exceptions -fno-asynchronous-unwind-tables";
const SEPARATE_DEBUG_FILE: &str =
    "objcopy --only-keep-debug $OUT $OUT.debug && objcopy --strip-all --add-gnu-debuglink=$OUT.debug $OUT";

/// Checks the stack with its inlined call, and then the values of a timed call.
#[track_caller]
fn assert_format_is_read(compiler: &str, postprocessing: &str) {
    let build_line = format!("{compiler} -O2 -o $OUT $SRC && {postprocessing}");
    let program = Program::from_source("values/debug_formats.cpp", &build_line);
    let target = Target::start(&program);
    wait_until("it reads its input", || read_status_field(target.pid(), "State").unwrap().starts_with('S'));
    let snapshot: Snapshot = serde_json::from_str(&attach(["stacks", "-p", &target.id(), "--format", "json"])).unwrap();
    let stack = &snapshot.stacks[0];
    let functions = Vec::from_iter(stack.frames.iter().map(|frame| frame.function.split('(').next().unwrap()));
    let expected = ["inlined_read", "wait_for_input", "serve_requests", "main"];
    assert!(functions.array_windows().any(|window| *window == expected), "{functions:?}");
    assert_eq!(stack.end, Some(WalkEnd::Outermost));
    assert!(!stack.frames.iter().any(|frame| frame.found_by.is_guess()), "{stack:?}");
    target.finish();

    let replay = super::replay_command(&program.build(), "t_add");
    assert_contains_all(&replay, &["t_add(base=10, nested={pair={left=1, right=-2, side=RIGHT}}) = 10"]);
}

#[test]
fn type_units_are_read() {
    for version in [4, 5] {
        assert_format_is_read(&format!("g++ -gdwarf-{version} -fdebug-types-section"), "true");
        assert_format_is_read(&format!("g++ -gdwarf-{version} -fdebug-types-section -gsplit-dwarf"), "true");
    }
    assert_format_is_read("g++ -gdwarf-4 -fdebug-types-section -gsplit-dwarf", "dwp -e $OUT && rm *.dwo");
}

#[test]
fn older_and_64_bit_dwarf_is_read() {
    for options in ["-gdwarf-2 -gstrict-dwarf", "-gdwarf-3", "-g -gdwarf64"] {
        assert_format_is_read(&format!("g++ {options}"), "true");
    }
}

#[test]
fn compressed_sections_are_read() {
    for format in ["zlib-gnu", "zlib"] {
        assert_format_is_read(
            &format!("g++ -g {WITHOUT_EH_FRAME}"),
            &format!("objcopy --compress-debug-sections={format} $OUT"),
        );
    }
}

#[test]
fn debug_frame_is_read_from_the_file_and_from_a_separate_one() {
    for postprocessing in ["true", SEPARATE_DEBUG_FILE] {
        assert_format_is_read(&format!("g++ -g {WITHOUT_EH_FRAME}"), postprocessing);
    }
}

#[test]
#[ignore = "extended: needs dwz"]
fn supplementary_files_are_read() {
    for options in ["", "-5"] {
        let share = format!("cp $OUT other && dwz {options} -m shared.debug $OUT other");
        assert_format_is_read("g++ -g", &share);
        // A distribution's debug file is reached through a symbolic link, and names the other relative to itself.
        let separate = format!(
            "{share} && {SEPARATE_DEBUG_FILE} && mkdir -p real && mv *.debug real && ln -s real/$(basename $OUT).debug ."
        );
        assert_format_is_read("g++ -g", &separate);
    }
    assert_format_is_read("g++ -g", "dwz $OUT");
}

#[test]
#[ignore = "extended: needs clang, lld, and binutils 2.40 for zstd"]
fn formats_of_llvm_and_zstd_are_read() {
    assert_format_is_read("g++ -g", "objcopy --compress-debug-sections=zstd $OUT");
    for options in [
        "-fdebug-types-section",
        "-gdwarf-4 -fdebug-types-section -gsplit-dwarf",
        "-fuse-ld=lld-19 -Wl,--compress-debug-sections=zstd",
        "-fuse-ld=lld-19 -flto=thin",
        WITHOUT_EH_FRAME,
    ] {
        assert_format_is_read(&format!("clang++-19 -g {options}"), "true");
    }
    let package = "$(clang++-19 -print-prog-name=llvm-dwp) -e $OUT -o $OUT.dwp && rm *.dwo";
    assert_format_is_read("clang++-19 -g -fdebug-types-section -gsplit-dwarf", package);
}
