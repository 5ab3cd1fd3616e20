//! The write-ahead log: two files that take turns, and are written over so that a sync changes no metadata.
//!
//! A file is a label and then records. Each starts on a block of its own, so writing one never touches an earlier
//! one. Records are numbered without gaps, and none is begun until the one before is synced. So only the last can be
//! torn, and a record beyond a bad one proves that the bad one had been acknowledged.

use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use bytes::{Buf, BufMut, Bytes};
use serde::{Deserialize, Serialize};

use super::write_private;

pub const FILES: [&str; 2] = ["journal.0", "journal.1"];
pub const BLOCK: usize = 4_096;
/// The salt, the number and the length in eight bytes each; the CRC-32 of the contents; and that of these four.
const HEADER: usize = 32;
/// The number of the empty record that labels a file.
const LABEL: u64 = 0;
/// A larger buffer is not kept for the next record.
const MAX_KEPT_BYTES: usize = 1 << 20;

/// The start of a file's turn. The database keeps the one from which the log must be replayed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mark {
    /// Random, so that neither another directory's log nor a client's bytes in an old record pass for a record.
    salt: u64,
    is_second_file: bool,
    number: u64,
}

pub struct Log {
    files: [File; 2],
    next: Mark,
    offset: usize,
    buffer: Vec<u8>,
}

struct Header {
    number: u64,
    length: usize,
    checksum: u32,
}

fn frame(buffer: &mut Vec<u8>, salt: u64, number: u64, contents: &[u8]) {
    buffer.clear();
    [salt, number, contents.len() as u64].into_iter().for_each(|field| buffer.put_u64(field));
    buffer.put_u32(crc32fast::hash(contents));
    buffer.put_u32(crc32fast::hash(buffer));
    buffer.extend_from_slice(contents);
    buffer.resize(buffer.len().next_multiple_of(BLOCK), 0);
}

fn header(block: &[u8], salt: u64) -> Option<Header> {
    let mut fields = block.get(..HEADER)?;
    if fields.get_u64() != salt {
        return None;
    }
    let header = Header { number: fields.get_u64(), length: fields.get_u64() as usize, checksum: fields.get_u32() };
    (fields.get_u32() == crc32fast::hash(&block[..HEADER - 4])).then_some(header)
}

/// The contents of the record at `offset`, if it is whole and has this number.
fn record(file: &Bytes, offset: usize, salt: u64, number: u64) -> Option<Bytes> {
    let header = header(file.get(offset..)?, salt).filter(|header| header.number == number)?;
    let contents = file[offset + HEADER..].get(..header.length)?;
    (crc32fast::hash(contents) == header.checksum).then(|| file.slice_ref(contents))
}

fn damaged(what: String) -> io::Error {
    let advice = "acknowledged writes would be lost, so replace this node as if its disk were lost";
    io::Error::new(ErrorKind::InvalidData, format!("{what}; {advice}"))
}

fn read(directory: &Path, name: &str, salt: u64) -> io::Result<(File, Bytes)> {
    let mut file = match OpenOptions::new().read(true).write(true).open(directory.join(name)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Err(damaged(format!("its {name} is missing"))),
        file => file?,
    };
    // The last record may have been written and never synced. It must not vanish once part of it is in the database.
    file.sync_data()?;
    // After a failed sync the kernel keeps the pages and calls them clean, so only the disk's own copy is believed.
    #[cfg(target_os = "linux")]
    rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed)?;
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    let bytes = Bytes::from(bytes);
    match record(&bytes, 0, salt, LABEL) {
        Some(_) => Ok((file, bytes)),
        None => Err(damaged(format!("its {name} is damaged, or belongs to another database"))),
    }
}

impl Log {
    /// Makes the log of a new database. It replaces only one that has never been written to.
    pub fn create(directory: &Path) -> io::Result<Mark> {
        if FILES.iter().any(|name| directory.join(name).metadata().is_ok_and(|file| file.len() > BLOCK as u64)) {
            return Err(damaged("it has a log, but its database is missing or damaged".to_owned()));
        }
        let (salt, mut label) = (crate::crypto::random(), Vec::new());
        frame(&mut label, salt, LABEL, &[]);
        FILES.iter().try_for_each(|name| write_private(&directory.join(name), &label))?;
        Ok(Mark { salt, is_second_file: false, number: LABEL + 1 })
    }

    /// Gives the records since `mark`. Nothing may be appended until they, and the mark that the next
    /// [`switch`](Self::switch) gives, are in the database.
    pub fn open(directory: &Path, mark: Mark) -> io::Result<(Log, Vec<Bytes>)> {
        let Mark { salt, is_second_file, mut number } = mark;
        let [(first, first_bytes), (second, second_bytes)] =
            [read(directory, FILES[0], salt)?, read(directory, FILES[1], salt)?];
        let (contents, mut records) = ([first_bytes, second_bytes], Vec::new());
        for file in [is_second_file, !is_second_file] {
            let mut offset = BLOCK;
            while let Some(record) = record(&contents[usize::from(file)], offset, salt, number) {
                (offset, number) = (offset + (HEADER + record.len()).next_multiple_of(BLOCK), number + 1);
                records.push(record);
            }
        }
        for (name, bytes) in FILES.iter().zip(&contents) {
            if let Some(later) =
                bytes.chunks(BLOCK).filter_map(|block| header(block, salt)).find(|it| it.number > number)
            {
                let later = later.number;
                return Err(damaged(format!(
                    "its log or its database is damaged: record {number} is lost, and {name} holds {later}"
                )));
            }
        }
        // A torn record may have this number, so it is never used again.
        let next = Mark { number: number + 1, ..mark };
        Ok((Log { files: [first, second], next, offset: BLOCK, buffer: Vec::new() }, records))
    }

    /// Returns once `contents` would survive a loss of power. After an error nothing more may be appended.
    pub fn append(&mut self, contents: &[u8]) -> io::Result<()> {
        frame(&mut self.buffer, self.next.salt, self.next.number, contents);
        let file = &self.files[usize::from(self.next.is_second_file)];
        file.write_all_at(&self.buffer, self.offset as u64)?;
        file.sync_data()?;
        (self.offset, self.next.number) = (self.offset + self.buffer.len(), self.next.number + 1);
        if self.buffer.capacity() > MAX_KEPT_BYTES {
            self.buffer = Vec::new();
        }
        Ok(())
    }

    /// The bytes appended since the last switch.
    pub fn turn_bytes(&self) -> usize {
        self.offset - BLOCK
    }

    /// Goes on in the other file, all of whose records must be in the database.
    pub fn switch(&mut self) -> Mark {
        (self.next.is_second_file, self.offset) = (!self.next.is_second_file, BLOCK);
        self.next
    }

    /// Gives the files' room back. Every record must be in the database. One empty record stays, whose number would
    /// give away a database that has fallen back to an earlier mark.
    pub fn close(mut self) -> io::Result<()> {
        self.append(&[])?;
        self.files[usize::from(self.next.is_second_file)].set_len(self.offset as u64)?;
        self.files[usize::from(!self.next.is_second_file)].set_len(BLOCK as u64)
    }
}

#[cfg(test)]
pub mod tests {
    use std::fs;

    use super::*;

    const SECTOR: usize = 512;

    pub fn files(directory: &Path) -> [Vec<u8>; 2] {
        FILES.map(|name| fs::read(directory.join(name)).unwrap())
    }

    /// Leaves the files as a loss of power might have, had it come before the last sync: each sector that has changed
    /// since `before` is new, old or garbage, and a file that grew has any length in between.
    pub fn lose_power(directory: &Path, before: &[Vec<u8>; 2], random: &mut fastrand::Rng) {
        let odds = [1, 2, 20, 1_000][random.usize(..4)];
        for ((name, mut bytes), before) in FILES.iter().zip(files(directory)).zip(before) {
            let mut old = before.clone();
            old.resize(bytes.len(), 0);
            for (new, old) in bytes.chunks_mut(SECTOR).zip(old.chunks(SECTOR)).filter(|(new, old)| new != old) {
                match (random.u32(..odds), random.bool()) {
                    (0, true) => new.copy_from_slice(old),
                    (0, false) => random.fill(new),
                    _ => {}
                }
            }
            if random.u32(..odds) == 0 {
                bytes.truncate(random.usize(before.len()..=bytes.len()));
            }
            fs::write(directory.join(name), bytes).unwrap();
        }
    }

    fn contents(random: &mut fastrand::Rng) -> Bytes {
        let length = [0, 1, BLOCK - HEADER, BLOCK - HEADER + 1, random.usize(..3 * BLOCK)][random.usize(..5)];
        std::iter::repeat_with(|| random.u8(..)).take(length).collect()
    }

    #[test]
    fn a_loss_of_power_takes_at_most_the_record_being_written_however_the_files_were_used_before() {
        let (directory, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
        let (directory, mut outcomes) = (directory.path(), [0, 0]);
        let (mut mark, mut acknowledged, mut last) = (Log::create(directory).unwrap(), Vec::new(), None);
        for _ in 0..150 {
            let (mut log, mut records) = Log::open(directory, mark).unwrap();
            let survived = records.len() > acknowledged.len();
            assert!(!survived || records.pop() == last);
            assert_eq!(records, acknowledged);
            outcomes[usize::from(survived)] += 1;
            (mark, acknowledged) = (log.switch(), Vec::new());
            let mut checkpoint = None;
            for _ in 0..random.usize(..12) {
                if random.u8(..3) > 0 {
                    acknowledged.push(contents(&mut random));
                    log.append(acknowledged.last().unwrap()).unwrap();
                } else if let Some((next, count)) = checkpoint.take() {
                    (mark, acknowledged) = (next, acknowledged.split_off(count));
                } else {
                    checkpoint = Some((log.switch(), acknowledged.len()));
                }
            }
            let before = files(directory);
            log.append(last.insert(contents(&mut random))).unwrap();
            lose_power(directory, &before, &mut random);
        }
        assert!(outcomes.iter().all(|count| *count > 20), "{outcomes:?}");
    }

    #[test]
    fn a_closed_log_opens_only_from_the_last_mark() {
        let directory = tempfile::tempdir().unwrap();
        let (mut log, _) = Log::open(directory.path(), Log::create(directory.path()).unwrap()).unwrap();
        let mut marks = vec![log.switch()];
        for _ in 0..3 {
            log.append(b"in the database").unwrap();
            marks.push(log.switch());
        }
        log.close().unwrap();
        assert_eq!(Log::open(directory.path(), marks.pop().unwrap()).unwrap().1, [Bytes::new()]);
        assert!(marks.into_iter().all(|mark| Log::open(directory.path(), mark).is_err()));
        assert!(Log::create(directory.path()).is_err());
    }

    #[test]
    fn damage_before_the_last_record_is_an_error_and_so_is_a_missing_or_strange_file() {
        let (directory, other) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let (directory, mut random) = (directory.path(), fastrand::Rng::with_seed(2));
        let (mut log, _) = Log::open(directory, Log::create(directory).unwrap()).unwrap();
        let mark = log.switch();
        for number in 0..7 {
            if number == 4 {
                log.switch();
            }
            log.append(&[number; 2 * BLOCK - HEADER]).unwrap();
        }
        let complaint = || Log::open(directory, mark).err().expect("it must not open").to_string();
        Log::create(other.path()).unwrap();
        for (file, bytes) in files(directory).into_iter().enumerate() {
            let (path, end) = (directory.join(FILES[file]), bytes.len() - if file == 0 { 2 * BLOCK } else { 0 });
            let headers = (BLOCK..end).step_by(2 * BLOCK).flat_map(|start| (start..start + HEADER).step_by(5));
            for place in headers.chain((0..40).map(|_| random.usize(BLOCK..end))).chain([0, HEADER - 1]) {
                let mut changed = bytes.clone();
                changed[place] ^= 1 << (place % 8);
                fs::write(&path, changed).unwrap();
                assert!(complaint().contains("damaged"), "byte {place} of file {file}");
            }
            for strange in [Vec::new(), vec![0; bytes.len()], files(other.path())[file].clone()] {
                fs::write(&path, strange).unwrap();
                assert!(complaint().contains("another database"));
            }
            fs::remove_file(&path).unwrap();
            assert!(complaint().contains(&format!("{} is missing", FILES[file])));
            fs::write(&path, bytes).unwrap();
        }
        assert_eq!(Log::open(directory, mark).unwrap().1.len(), 7);
        fs::write(directory.join(FILES[1]), &files(directory)[1][..3 * BLOCK]).unwrap();
        assert!(complaint().contains("is lost"));
    }
}
