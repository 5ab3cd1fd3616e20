//! One core for the server, and one for everything else.

use std::process::Command;

use anyhow::{Context, ensure};

use crate::footprint;

#[derive(Clone, Copy)]
pub struct Cores {
    pub server: usize,
    pub load: usize,
}

impl Cores {
    /// Takes the first two cores that this process may use, and moves the whole process to the second.
    pub fn claim() -> anyhow::Result<Cores> {
        // It may have to be built, which should have every core.
        crate::binary();
        let allowed = footprint::status(std::process::id(), "Cpus_allowed_list")?;
        let mut cores = Vec::new();
        for range in allowed.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            cores.extend(first.parse::<usize>()?..=last.parse()?);
        }
        let cores = Cores { server: cores[0], load: *cores.get(1).unwrap_or(&cores[0]) };
        taskset("-acp", cores.load, &std::process::id().to_string())?;
        Ok(cores)
    }

    /// A process that `spawn` starts inherits the server's core, and so sizes its thread pools for one.
    pub fn on_server_core<T>(self, spawn: impl FnOnce() -> T) -> anyhow::Result<T> {
        pin_thread(self.server)?;
        let spawned = spawn();
        pin_thread(self.load)?;
        Ok(spawned)
    }
}

pub fn pin_thread(core: usize) -> anyhow::Result<()> {
    let link = std::fs::read_link("/proc/thread-self")?;
    taskset("-cp", core, &link.file_name().unwrap_or_default().to_string_lossy())
}

fn taskset(flags: &str, core: usize, id: &str) -> anyhow::Result<()> {
    let ran = Command::new("taskset").args([flags, &core.to_string(), id]).output();
    let output = ran.context("cannot run taskset, which is part of util-linux")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}
