//! Argument and return value capture: signatures from `-a` expressions or from DWARF, and their compilation into
//! programs for the agent.

mod compilation;
mod condition;
mod debug_locations;
mod expression;
mod locator;
mod parameters;
mod program;
mod results;
mod shapes;

pub use crate::arch::RSP;
pub use crate::signature::{Base, Capture, FloatFormat, Omission, Scalar, Shape, Signature, Step, ValueSource};
pub use condition::{Comparison, Condition, parse_integer};
pub use expression::{CaptureRequest, ParseError};
pub use program::compile;
