//! Builds this crate a second time, as the shared library that is loaded into targets.

use std::env;
use std::path::PathBuf;
use std::process::Command;

const FLAGS: &[&str] = &[
    "--edition=2024",
    "--crate-name=attach_agent",
    "--crate-type=cdylib",
    "--cfg=agent_image",
    "-Cpanic=abort",
    "-Copt-level=3",
    "-Clto",
    "-Ccodegen-units=1",
    "-Cforce-unwind-tables",
    // The target's vector registers are live while probes run.
    "-Cno-vectorize-loops",
    "-Cno-vectorize-slp",
    // With no library to resolve it against, a stray call of `memcpy` fails the build.
    "-Clink-args=-nostdlib -Wl,-z,defs,-z,noexecstack,-z,norelro,--build-id=sha1,--hash-style=both",
    "-Cstrip=debuginfo",
];

fn main() {
    let variable = |name: &str| env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"));
    if variable("CARGO_CFG_TARGET_OS") != "linux" || variable("CARGO_CFG_TARGET_ARCH") != "x86_64" {
        println!("cargo::error=attach runs only on Linux x86-64, not on {}", variable("TARGET"));
        return;
    }
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rustc-check-cfg=cfg(agent_image)");
    let image = PathBuf::from(variable("OUT_DIR")).join("agent.so");
    let status = Command::new(variable("RUSTC")).args(FLAGS).arg("src/lib.rs").arg("-o").arg(image).status();
    assert!(status.expect("rustc starts").success(), "the agent did not compile");
}
