//! The limits as people write, edit and approve them, on their way to the log.

mod file;
pub mod notation;
mod quantity;
pub mod table;

pub use file::{LimitsFile, MAX_FILE_BYTES};
pub use quantity::{FieldError, QuantityFields, Scalar};
