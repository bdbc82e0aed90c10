//! The files that the user names, each of which may also be a pipe, a device or an inherited descriptor.

mod compression;
mod descriptor;
mod input;
mod ownership;

pub use descriptor::{Direction, open_descriptor};
pub use input::open_trace;
pub use ownership::{get_sudo_user, give_to_sudo_user};
