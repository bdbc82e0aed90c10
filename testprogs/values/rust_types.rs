// Rust's own convention splits pairs, returns other structs in memory, and lets the optimizer change local functions.
use std::hint::black_box;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Triple {
    pub a: u32,
    pub b: u32,
    pub c: u32,
}

#[inline(never)]
fn t_triple(triple: Triple, wide: i128) -> Triple {
    black_box(wide);
    black_box(triple)
}

#[inline(never)]
fn t_small_pair(pair: (u32, u32)) -> (u32, u32) {
    (black_box(pair.1), black_box(pair.0))
}

#[inline(never)]
fn t_options(count: Option<u32>, name: Option<&str>) -> Option<u64> {
    black_box(name);
    black_box(count).map(u64::from)
}

#[inline(never)]
fn t_array(first: u64) -> [u64; 2] {
    black_box([first, first + 1])
}

#[inline(never)]
fn t_changed(_unused: u64, value: i32) -> i32 {
    black_box(-value)
}

#[inline(never)]
extern "C" fn t_foreign(triple: Triple) -> Triple {
    black_box(triple)
}

fn main() {
    let triple = black_box(Triple { a: 1, b: 2, c: 3 });
    black_box(t_triple(triple, black_box(-1 << 100)));
    black_box(t_small_pair(black_box((4, 5))));
    black_box(t_options(black_box(Some(6)), black_box(None)));
    black_box(t_array(black_box(7)));
    black_box(t_changed(black_box(8), black_box(1)));
    black_box(t_foreign(triple));
}
