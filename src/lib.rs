//! The controller: the commands of `attach`, the tracing run, and everything that works on traces.

pub mod binaries;
pub mod cli;
pub mod commands;
mod controller;
mod cpu_time;
pub mod diff;
pub mod export;
pub mod files;
pub mod merge;
pub mod output;
mod patterns;
pub mod termination;
pub mod trace;
pub mod view;
