//! The locations that one calling convention assigns to the values of one function.

use crate::dwarf::location::ValueLocation;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct CallLayout {
    /// Only the leading parameters, if the location of one is not determined.
    pub parameters: Vec<ValueLocation>,
    pub result: Option<ValueLocation>,
    /// The register that passes the address of the result.
    pub hidden_pointer: Option<u8>,
}
