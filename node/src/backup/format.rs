//! A backup file: a line of text, a format number, the node's id, writes in order, and a checksum.
//!
//! Numbers are big-endian. A write is a tag, then its key and, unless it erases, its value, each after
//! a length of four bytes. A later write to a key replaces an earlier one.

use std::io::{self, Read};

use anyhow::{Context, bail, ensure};
use quotamesh_protocol::NodeId;
use quotamesh_protocol::codec::STORED_FORMAT;
use quotamesh_protocol::disk::Write;
use sha2::{Digest, Sha256};

const MAGIC: &[u8; 17] = b"quotamesh backup\n";
const END: u8 = 0;
const PUT: u8 = 1;
const ERASE: u8 = 2;

/// Gathers a backup's bytes, to be taken a piece at a time.
pub struct Encoder {
    pending: Vec<u8>,
    checksum: Sha256,
}

impl Encoder {
    pub fn new(node: NodeId) -> Encoder {
        let pending = [&MAGIC[..], &STORED_FORMAT.to_be_bytes(), &node.0.to_be_bytes()].concat();
        Encoder { pending, checksum: Sha256::new() }
    }

    pub fn add(&mut self, key: &[u8], value: Option<&[u8]>) {
        self.pending.push(if value.is_some() { PUT } else { ERASE });
        for bytes in [key].into_iter().chain(value) {
            self.pending.extend((bytes.len() as u32).to_be_bytes());
            self.pending.extend_from_slice(bytes);
        }
    }

    pub fn pending(&self) -> usize {
        self.pending.len()
    }

    pub fn take(&mut self) -> Vec<u8> {
        self.checksum.update(&self.pending);
        std::mem::take(&mut self.pending)
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.pending.push(END);
        let mut last = self.take();
        last.extend(self.checksum.finalize());
        last
    }
}

/// Reads a backup. What it has given is to be trusted only once it has given `None`.
pub struct Decoder<R> {
    pub node: NodeId,
    input: R,
    checksum: Sha256,
}

impl<R: Read> Decoder<R> {
    pub fn new(input: R) -> anyhow::Result<Decoder<R>> {
        let mut decoder = Decoder { node: NodeId(0), input, checksum: Sha256::new() };
        ensure!(decoder.array().ok().as_ref() == Some(MAGIC), "it is not a quotamesh backup");
        let format = u32::from_be_bytes(decoder.array()?);
        ensure!(
            format <= STORED_FORMAT,
            "it has format {format}, and this quotamesh reads up to format {STORED_FORMAT}; use a newer release"
        );
        decoder.node = NodeId(u64::from_be_bytes(decoder.array()?));
        Ok(decoder)
    }

    pub fn next_write(&mut self) -> anyhow::Result<Option<Write>> {
        match self.array()? {
            [PUT] => Ok(Some(Write { key: self.piece()?, value: Some(self.piece()?) })),
            [ERASE] => Ok(Some(Write { key: self.piece()?, value: None })),
            [END] => {
                let expected = self.checksum.clone().finalize();
                ensure!(self.array::<32>()? == expected[..], "it is damaged: its checksum is wrong");
                ensure!(io::copy(&mut self.input, &mut io::sink())? == 0, "it is damaged: something follows its end");
                Ok(None)
            }
            _ => bail!("it is damaged"),
        }
    }

    fn piece(&mut self) -> anyhow::Result<Vec<u8>> {
        let length = u32::from_be_bytes(self.array()?);
        self.bytes(length as usize)
    }

    fn array<const N: usize>(&mut self) -> anyhow::Result<[u8; N]> {
        Ok(self.bytes(N)?.try_into().expect("`bytes` gives as many as it is asked for"))
    }

    /// Memory grows with what the file holds, not with what a damaged length claims.
    fn bytes(&mut self, length: usize) -> anyhow::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.input.by_ref().take(length as u64).read_to_end(&mut bytes).context("it cannot be read")?;
        ensure!(bytes.len() == length, "it is cut short, or damaged");
        self.checksum.update(&bytes);
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8]) -> anyhow::Result<Vec<Write>> {
        let mut decoder = Decoder::new(bytes)?;
        std::iter::from_fn(|| decoder.next_write().transpose()).collect()
    }

    #[test]
    fn a_backup_reads_back_and_no_cut_or_changed_byte_goes_unnoticed() {
        let mut encoder = Encoder::new(NodeId(7));
        encoder.add(b"key", Some(b"value"));
        let mut file = encoder.take();
        encoder.add(b"gone", None);
        file.extend(encoder.finish());
        let put = Write { key: b"key".to_vec(), value: Some(b"value".to_vec()) };
        assert_eq!(read(&file).unwrap(), [put, Write { key: b"gone".to_vec(), value: None }]);
        for place in 0..file.len() {
            let mut changed = file.clone();
            changed[place] ^= 0x80;
            assert!(read(&changed).is_err() && read(&file[..place]).is_err(), "at byte {place}");
        }
        file[MAGIC.len() + 3] += 1;
        assert!(read(&file).unwrap_err().to_string().contains("newer release"));
    }
}
