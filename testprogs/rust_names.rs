// One function of each kind that Rust's two mangling schemes name differently. Each is called once, except for the
// generic ones, which have two instances.
// build: rustc --edition 2024 --crate-name app -C opt-level=0 -o $OUT $SRC
// build: RUSTC_BOOTSTRAP=1 rustc --edition 2024 --crate-name app -C opt-level=0 -Z unstable-options -C symbol-mangling-version=legacy -o $OUT $SRC
use std::hint::black_box;

pub struct Parser;
struct Stack<T>(T);

trait Visit {
    fn visit(&self) {
        std::hint::black_box(line!());
    }
    fn walk(&self) {
        std::hint::black_box(line!());
    }
}

impl Parser {
    fn parse(&self) {
        black_box(|| black_box(1))();
    }
}

impl<T> Stack<T> {
    fn push<U>(&self, _: U) {
        std::hint::black_box(line!());
    }
}

impl Visit for Parser {
    fn visit(&self) {
        std::hint::black_box(line!());
    }
}

impl Visit for u32 {
    fn visit(&self) {
        std::hint::black_box(line!());
    }
}

impl Drop for Parser {
    fn drop(&mut self) {
        std::hint::black_box(line!());
    }
}

mod io {
    impl super::Parser {
        pub fn read(&self) {
            std::hint::black_box(line!());
        }
    }

    impl From<&super::Parser> for String {
        fn from(_: &super::Parser) -> Self {
            Self::new()
        }
    }
}

fn apply<F: Fn() -> u64>(function: F) -> u64 {
    function()
}

fn get_answer() -> u64 {
    42
}

fn main() {
    let parser = Parser;
    parser.parse();
    parser.read();
    parser.visit();
    parser.walk();
    7u32.visit();
    black_box(String::from(&parser));
    Stack(1u8).push(1u16);
    Stack("a").push(());
    apply(get_answer as fn() -> u64);
    apply(get_answer);
}
