//! Making a data directory from a backup. It is a new node, which holds nothing until a mesh gives it a share.

use std::fs::{self, File};
use std::io::BufReader;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use quotamesh_protocol::charter::Charter;
use quotamesh_protocol::disk::{MemoryDisk, Write};
use quotamesh_protocol::journal::Position;

use super::format::Decoder;
use super::{CHARTER, RECORDS, is_in};
use crate::life::Life;
use crate::membership::founding::Restored;
use crate::store::{Fact, Store};

/// Written between two syncs, which bounds the memory that a restore takes.
const BATCH_BYTES: usize = 16 << 20;

async fn read(file: &Path, mut keep: impl AsyncFnMut(Write) -> anyhow::Result<()>) -> anyhow::Result<Restored> {
    let mut decoder = Decoder::new(BufReader::new(File::open(file)?))?;
    let mut charter = MemoryDisk::default();
    while let Some(write) = decoder.next_write()? {
        if is_in(&CHARTER, &write.key) {
            charter.apply(vec![write]);
        } else {
            ensure!(is_in(&RECORDS, &write.key), "it is damaged: it holds a record that no backup does");
            keep(write).await?;
        }
    }
    let charter = Charter::load(&charter)?;
    ensure!(charter.is_founded(), "it holds no mesh");
    Ok(Restored { predecessor: decoder.node, charter })
}

/// Reads a backup to its end, and gives what it says of its mesh.
pub async fn verify(file: &Path) -> anyhow::Result<Restored> {
    read(file, async |_| Ok(())).await
}

pub async fn restore(file: &Path, directory: &Path) -> anyhow::Result<Restored> {
    // The root of a volume may hold `lost+found`.
    let mut entries = fs::read_dir(directory).into_iter().flatten().flatten();
    if entries.any(|entry| entry.file_name() != "lost+found") {
        bail!("{} is not empty; restore into a new directory, or move this one away", directory.display());
    }
    verify(file).await.with_context(|| format!("cannot restore {}", file.display()))?;
    let life = Life::begin();
    let to_fail = life.clone();
    let store = Store::open(directory, Arc::new(move |reason| to_fail.fail(reason)))?;
    let synced = async |position: Position| {
        tokio::select! {
            () = store.synced(position) => Ok(()),
            () = life.failed() => bail!(life.failure().unwrap_or_default()),
        }
    };
    store.journal.append(|writes| writes.put(Fact::Restoring.key(), &()));
    let mut unsynced = 0;
    let keep = async |Write { key, value }| {
        unsynced += key.len() + value.as_ref().map_or(0, Vec::len);
        let position = store.journal.append(|writes| match value {
            Some(value) => writes.put_bytes(key, value),
            None => writes.erase(key),
        });
        if unsynced > BATCH_BYTES {
            unsynced = 0;
            synced(position).await?;
        }
        Ok(())
    };
    let restored = read(file, keep).await?;
    let finished = store.journal.append(|writes| {
        writes.put(Fact::Restored.key(), &restored);
        writes.erase(Fact::Restoring.key());
    });
    synced(finished).await?;
    store.close();
    Ok(restored)
}
