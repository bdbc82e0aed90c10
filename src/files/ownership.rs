//! Under `sudo`, the files that we create belong to the user who ran it.

use std::fs::File;
use std::os::unix::fs::fchown;

fn read_sudo_id(variable: &str) -> Option<u32> {
    std::env::var(variable).ok()?.parse().ok().filter(|_| nix::unistd::geteuid().is_root())
}

/// The id of the user who ran `sudo`, if that has made us root.
pub fn get_sudo_user() -> Option<u32> {
    read_sudo_id("SUDO_UID")
}

/// `file` must have been created with `O_EXCL`, and must not replace another: the user could otherwise take over any file
/// by naming it as the output. On a file system without owners it stays as it is.
pub fn give_to_sudo_user(file: &File) {
    if let Some(user) = get_sudo_user() {
        let _ = fchown(file, Some(user), read_sudo_id("SUDO_GID"));
    }
}
