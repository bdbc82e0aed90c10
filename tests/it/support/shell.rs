//! Shell scripts that run `attach` with redirections and limits.

use super::{ATTACH, Child, Program};
use std::path::{Path, PathBuf};
use std::process::Command;
use tempfile::TempDir;

/// A temporary directory to run scripts in. They have `$ATTACH`, `$TRACE` and `$PROGRAM`, which is `prints_and_calls`.
pub struct Shell(TempDir);

impl Default for Shell {
    fn default() -> Self {
        Self(TempDir::new().unwrap())
    }
}

impl Shell {
    pub const TRACE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/golden/format-2/sampled.trace");

    pub fn get_path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn get_directory(&self) -> &Path {
        self.0.path()
    }

    pub fn spawn(&self, script: &str) -> Child {
        let mut command = Command::new("sh");
        command.args(["-ec", script]).current_dir(&self.0).env_remove("SUDO_UID");
        command.env("ATTACH", ATTACH).env("TRACE", Self::TRACE);
        command.env("PROGRAM", Program::from_name("prints_and_calls").build());
        Child::spawn(command)
    }

    /// Returns the standard output and error of `script`, which must exit with `expected_code`.
    #[track_caller]
    pub fn run(&self, script: &str, expected_code: i32) -> String {
        let mut child = self.spawn(script);
        let output = child.read_output();
        assert_eq!(child.wait().code(), Some(expected_code), "{script}: {output}");
        output
    }
}
