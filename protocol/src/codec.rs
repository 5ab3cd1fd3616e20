//! The one binary encoding, for the disk and the wire. No other module names bincode.

use serde::Serialize;
use serde::de::DeserializeOwned;

/// The version of everything stored. It rises, with a migration, when a stored type changes shape.
pub const STORED_FORMAT: u32 = 1;

/// The version of everything sent between nodes.
pub const WIRE_FORMAT: u32 = 1;

/// The most that one value may decode to. A snapshot with a million overrides fits.
pub const MAX_DECODED_BYTES: usize = 512 << 20;

#[derive(Debug, thiserror::Error)]
#[error("undecodable bytes: {0}")]
pub struct DecodeError(pub String);

pub fn encode<T: Serialize + ?Sized>(value: &T) -> Vec<u8> {
    // Most values fit, and growing to this from nothing would take four allocations.
    let mut bytes = Vec::with_capacity(64);
    encode_onto(&mut bytes, value);
    bytes
}

pub fn encode_onto<T: Serialize + ?Sized>(bytes: &mut Vec<u8>, value: &T) {
    bincode::serde::encode_into_writer(value, Onto(bytes), bincode::config::standard())
        .expect("our types have known lengths");
}

struct Onto<'a>(&'a mut Vec<u8>);

impl bincode::enc::write::Writer for Onto<'_> {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> Result<(), bincode::error::EncodeError> {
        self.0.extend_from_slice(bytes);
        Ok(())
    }
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, DecodeError> {
    // bincode allocates a claimed length before reading it, so a short input gets a small allowance.
    const SMALL: usize = 1 << 20;
    let config = bincode::config::standard();
    let decoded = if bytes.len() <= SMALL / 32 {
        bincode::serde::decode_from_slice(bytes, config.with_limit::<SMALL>())
    } else {
        bincode::serde::decode_from_slice(bytes, config.with_limit::<MAX_DECODED_BYTES>())
    };
    match decoded {
        Ok((value, used)) if used == bytes.len() => Ok(value),
        Ok((_, used)) => Err(DecodeError(format!("{} bytes follow the value", bytes.len() - used))),
        Err(error) => Err(DecodeError(error.to_string())),
    }
}

/// Refuses a stored counter that no run could have reached, so that adding to it never overflows.
pub(crate) fn plausible(count: u64, what: &str) -> Result<u64, DecodeError> {
    if count <= u64::MAX / 2 { Ok(count) } else { Err(DecodeError(format!("{what} is {count}, which is impossible"))) }
}
