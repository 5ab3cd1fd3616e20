//! Reading the files that people write.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, ensure};

/// The text of a file, or of a pipe, that holds at most `max_bytes`.
pub(crate) fn read_text(path: &Path, max_bytes: usize) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    (File::open(path).and_then(|file| file.take(max_bytes as u64 + 1).read_to_end(&mut bytes)))
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        bytes.len() <= max_bytes,
        "{} is larger than {} MiB, the most that is read",
        path.display(),
        max_bytes >> 20
    );
    String::from_utf8(bytes).with_context(|| format!("{} is not UTF-8; save it in that encoding", path.display()))
}
