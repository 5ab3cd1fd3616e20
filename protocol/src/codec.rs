//! The one binary encoding, for the disk and the wire. No other module names bincode.

use std::marker::PhantomData;

use serde::de::{DeserializeOwned, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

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

pub fn encode_onto<T: Serialize + ?Sized>(bytes: &mut impl Sink, value: &T) {
    bincode::serde::encode_into_writer(value, Onto(bytes), bincode::config::standard())
        .expect("our types have known lengths");
}

/// Something that bytes can be added to.
pub trait Sink {
    fn add(&mut self, bytes: &[u8]);
}

impl Sink for Vec<u8> {
    #[inline(always)]
    fn add(&mut self, bytes: &[u8]) {
        self.extend_from_slice(bytes);
    }
}

struct Onto<'a, S>(&'a mut S);

impl<S: Sink> bincode::enc::write::Writer for Onto<'_, S> {
    #[inline(always)]
    fn write(&mut self, bytes: &[u8]) -> Result<(), bincode::error::EncodeError> {
        self.0.add(bytes);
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

/// Bytes that are copied at once. serde would take those of a plain vector one by one, to the same encoding.
#[derive(Default)]
pub(crate) struct Blob<B = Vec<u8>>(pub B);

impl<B: AsRef<[u8]>> Serialize for Blob<B> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0.as_ref())
    }
}

impl<'de, B: for<'a> From<&'a [u8]>> Deserialize<'de> for Blob<B> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Copier<B>(PhantomData<B>);

        impl<B: for<'a> From<&'a [u8]>> Visitor<'_> for Copier<B> {
            type Value = Blob<B>;

            fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str("bytes")
            }

            fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Blob<B>, E> {
                Ok(Blob(bytes.into()))
            }
        }

        deserializer.deserialize_bytes(Copier(PhantomData))
    }
}

/// Refuses a stored counter that no run could have reached, so that adding to it never overflows.
pub(crate) fn plausible(count: u64, what: &str) -> Result<u64, DecodeError> {
    if count <= u64::MAX / 2 { Ok(count) } else { Err(DecodeError(format!("{what} is {count}, which is impossible"))) }
}
