use std::process::ExitCode;
use std::thread;
use std::time::Duration;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// mimalloc returns freed pages only as a side effect of other work, of which a node that has gone idle has none.
fn give_back_memory() {
    loop {
        thread::sleep(Duration::from_secs(1));
        mimalloc::collect(false);
    }
}

fn main() -> ExitCode {
    // A node that cannot start a thread will say so when it starts its own.
    let _ = thread::Builder::new().name("allocator".to_owned()).spawn(give_back_memory);
    quotamesh::cli::main()
}
