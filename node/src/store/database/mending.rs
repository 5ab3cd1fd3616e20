//! What a crash in the middle of sled's opening leaves behind, and sled itself would mishandle.

use std::fs::{self, File};
use std::io;
use std::path::Path;

/// sled's settings, which it writes in place.
pub const COOKIE: &str = "durability_cookie";
/// Where its leaves are: a numbered snapshot, and the logs with higher numbers.
pub const METADATA: &str = "metadata";

/// Fails with [`io::ErrorKind::WouldBlock`] while sled has the database open.
pub fn mend(database: &Path) -> io::Result<()> {
    let (cookie, metadata) = (database.join(COOKIE), database.join(METADATA));
    if fs::metadata(&cookie).is_ok_and(|cookie| cookie.len() == 0) {
        fs::remove_file(cookie)?;
    }
    if !metadata.try_exists()? {
        return Ok(());
    }
    // sled's own lock. Its threads may outlive its handles for a moment.
    let directory = File::open(&metadata)?;
    directory.try_lock()?;
    finish_compaction(&metadata, &directory)?;
    directory.unlock()
}

fn finish_compaction(metadata: &Path, directory: &File) -> io::Result<()> {
    let path = |kind: &str, number: u64| metadata.join(format!("{kind}_{number:016x}"));
    let mut snapshots = numbers(metadata, "snapshot_")?;
    let Some(newest) = snapshots.pop() else { return Ok(()) };
    // Without a later log, sled would write the same snapshot again, and then delete it as the old one.
    if numbers(metadata, "log_")?.last().is_none_or(|last| *last <= newest) {
        File::create_new(path("log", newest + 1))?;
    }
    // The newest must be sure to last before the others go. sled would look for those in the working directory.
    directory.sync_all()?;
    snapshots.into_iter().try_for_each(|older| fs::remove_file(path("snapshot", older)))
}

/// In ascending order. A half-written file has a suffix, and is left out.
fn numbers(directory: &Path, prefix: &str) -> io::Result<Vec<u64>> {
    let number = |name: &str| u64::from_str_radix(name.strip_prefix(prefix)?, 16).ok();
    let mut numbers = Vec::new();
    for file in fs::read_dir(directory)? {
        numbers.extend(file?.file_name().to_str().and_then(number));
    }
    numbers.sort_unstable();
    Ok(numbers)
}
