//! What a process has cost so far, as Linux reports it.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;

/// Over all its threads, in the kernel and out of it.
pub fn cpu_time(pid: u32) -> anyhow::Result<Duration> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
    // Both times are in hundredths of a second, whatever the kernel's own tick.
    Ok(Duration::from_millis(10 * fields.skip(11).take(2).map(str::parse::<u64>).sum::<Result<u64, _>>()?))
}

/// One line of `/proc/PID/status`.
pub fn status(pid: u32, field: &str) -> anyhow::Result<String> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"))?;
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    Ok(value.with_context(|| format!("the system gives no {field} for process {pid}"))?.trim().to_owned())
}

/// `VmRSS` is what is resident now, and `VmHWM` the most that ever was.
pub fn memory_bytes(pid: u32, field: &str) -> anyhow::Result<u64> {
    Ok(status(pid, field)?.trim_end_matches(" kB").parse::<u64>()? << 10)
}

/// A file that a running node removes meanwhile counts as empty.
pub fn disk_bytes(path: &Path) -> u64 {
    match path.read_dir() {
        Ok(entries) => entries.flatten().map(|entry| disk_bytes(&entry.path())).sum(),
        Err(_) => path.metadata().map_or(0, |metadata| metadata.blocks() * 512),
    }
}
