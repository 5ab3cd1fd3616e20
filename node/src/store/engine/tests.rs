use std::ops::ControlFlow;
use std::sync::atomic::{AtomicU32, Ordering};

use fastrand::Rng;
use quotamesh_protocol::disk::{Disk, MemoryDisk};

use super::*;
use crate::store::log::tests::{files, lose_power};
use crate::store::log::{BLOCK, FILES};

const SMALL: Limits = Limits {
    turn_bytes: 6 * BLOCK,
    age: Duration::MAX,
    slice_keys: 100,
    slice_bytes: 1 << 20,
    pinned_bytes: 400 << 10,
};

fn open(directory: &Path) -> io::Result<(Arc<Reader>, Engine)> {
    Engine::open(directory, SMALL, Box::new(|error| panic!("{error}")), Box::new(|error| panic!("{error}")))
}

/// Stops as a crash would, but lets the directory be opened again by this process.
fn crash(engine: Engine) {
    drop(engine.checkpoints);
    engine.checkpointer.join().unwrap();
}

fn scanned(disk: &dyn Disk, prefix: &[u8], from: &[u8]) -> Vec<(Vec<u8>, Vec<u8>)> {
    let mut found = Vec::new();
    disk.scan(prefix, from, &mut |key, value| {
        found.push((key.to_vec(), value.to_vec()));
        ControlFlow::Continue(())
    });
    found
}

/// Keys that are prefixes of each other, end in zeros, straddle the part that sorts as a number, and share a tree.
fn some_key(random: &mut Rng) -> Vec<u8> {
    let mut key = vec![random.u8(21..26), random.u8(..4)];
    key.resize([2, 2, 13, 14, 15][random.usize(..5)], 0);
    key.extend((0..random.usize(..3)).map(|_| random.u8(..3)));
    key
}

fn some_changes(random: &mut Rng) -> Changes {
    let (mut changes, erasures) = (Changes::default(), random.u8(..));
    for _ in 0..random.usize(1..200) {
        match random.u8(..) < erasures {
            true => changes.erase(some_key(random)),
            false => changes.put_bytes(some_key(random), vec![random.u8(..); random.usize(..40)]),
        }
    }
    changes
}

fn assert_reads_like(disk: &dyn Disk, model: &MemoryDisk, random: &mut Rng) {
    for length in 0..=2 {
        let (prefix, from) = (some_key(random), some_key(random));
        assert_eq!(scanned(disk, &prefix[..length], &from), scanned(model, &prefix[..length], &from));
        assert_eq!(disk.get(&from), model.get(&from));
    }
}

/// Leaves the database as a crash in the middle of a checkpoint, or of a recovery, would.
fn checkpoint_partly(directory: &Path, random: &mut Rng) {
    let (_, mut database) = database::open(&directory.join(DATABASE)).unwrap();
    let (mut log, batches) = Log::open(directory, codec::decode(&database.mark().unwrap().unwrap()).unwrap()).unwrap();
    let (limits, point) = (Limits { slice_keys: 20, ..SMALL }, random.f64());
    let fail = |done| if done < point { Ok(()) } else { Err(io::Error::other("crash")) };
    let _ = checkpoint(&mut database, (&batches, log.switch()), limits, fail);
}

#[test]
fn it_reads_like_a_plain_map_through_checkpoints_stops_and_losses_of_power() {
    let (directory, mut random) = (tempfile::tempdir().unwrap(), Rng::with_seed(1));
    let (directory, mut model, mut in_doubt) = (directory.path(), MemoryDisk::default(), Changes::default());
    for life in 0..12 {
        let (reader, mut engine) = open(directory).unwrap();
        if scanned(&*reader, &[], &[]) != scanned(&model, &[], &[]) {
            model.apply(in_doubt);
            assert_eq!(scanned(&*reader, &[], &[]), scanned(&model, &[], &[]), "life {life}");
        }
        for _ in 0..random.usize(..30) {
            let changes = some_changes(&mut random);
            engine.commit(&changes).unwrap();
            engine.make_room().unwrap();
            model.apply(changes);
            assert_reads_like(&*reader, &model, &mut random);
            assert!(reader.layers.lock().len() <= 2 && engine.log.turn_bytes() < SMALL.turn_bytes);
        }
        drop(reader);
        if life % 4 == 0 {
            engine.close().unwrap();
            assert!(files(directory).iter().all(|file| file.len() <= 2 * BLOCK));
            in_doubt = Changes::default();
            continue;
        }
        if life % 4 == 1 {
            // A checkpoint that never begins, so that both files are needed.
            engine.await_checkpoint(|_| false).unwrap();
            engine.log.switch();
        }
        let before = files(directory);
        in_doubt = some_changes(&mut random);
        engine.commit(&in_doubt).unwrap();
        crash(engine);
        lose_power(directory, &before, &mut random);
        if life % 4 != 2 {
            checkpoint_partly(directory, &mut random);
        }
    }
}

#[test]
fn a_reader_beside_checkpoints_misses_no_key_and_sees_nothing_older_than_its_start() {
    const KEYS: u8 = 200;
    let directory = tempfile::tempdir().unwrap();
    let ((reader, mut engine), committed) = (open(directory.path()).unwrap(), AtomicU32::new(0));
    let mut commit = |round: u32| {
        let mut changes = Changes::default();
        // Each key is written in one round of eight, so that it is now in a layer and now only in the database.
        let keys = (0..KEYS).filter(|key| round == 0 || u32::from(*key) % 8 == round % 8);
        keys.for_each(|key| changes.put([1, key], &round));
        engine.commit(&changes).and_then(|()| engine.make_room()).unwrap();
        committed.store(round, Ordering::SeqCst);
    };
    commit(0);
    std::thread::scope(|scope| {
        let writing = scope.spawn(|| (1..200).for_each(commit));
        while !writing.is_finished() {
            let (start, found) = (committed.load(Ordering::SeqCst), scanned(&*reader, &[1], &[]));
            assert_eq!(found.len(), usize::from(KEYS));
            let values = found.into_iter().map(|(_, value)| value).chain(reader.get(&[1, 3]));
            assert!(values.map(|value| codec::decode::<u32>(&value).unwrap()).all(|round| round + 8 > start));
        }
    });
}

#[test]
fn a_database_without_its_log_does_not_open_and_is_left_as_it_was() {
    let (directory, mut changes) = (tempfile::tempdir().unwrap(), Changes::default());
    let (path, aside) = (directory.path().join(FILES[1]), directory.path().join("aside"));
    changes.put_bytes([1], [2]);
    let (_, mut engine) = open(directory.path()).unwrap();
    engine.commit(&changes).unwrap();
    crash(engine);
    std::fs::rename(&path, &aside).unwrap();
    assert!(open(directory.path()).err().unwrap().to_string().contains("journal.1 is missing"));
    std::fs::rename(&aside, &path).unwrap();
    assert_eq!(open(directory.path()).unwrap().0.get(&[1]), Some(vec![2]));
}

#[test]
fn a_failed_checkpoint_stops_the_writer_before_the_log_is_written_over() {
    let (directory, mut random) = (tempfile::tempdir().unwrap(), Rng::with_seed(1));
    let ((_, mut engine), mut model) = (open(directory.path()).unwrap(), MemoryDisk::default());
    // A checkpointer that takes its job and dies.
    let ((checkpoints, _due), (_, reports)) = (mpsc::channel(), mpsc::channel());
    (engine.checkpoints, engine.reports) = (checkpoints, reports);
    let failure = (0..100).find_map(|_| {
        let changes = some_changes(&mut random);
        engine.commit(&changes).unwrap();
        model.apply(changes);
        engine.make_room().err()
    });
    assert!(failure.unwrap().to_string().contains("checkpoint has failed"));
    crash(engine);
    assert_eq!(scanned(&*open(directory.path()).unwrap().0, &[], &[]), scanned(&model, &[], &[]));
}
