//! Other people's programs that some tests need. `.ci/install-tools` installs them.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

/// The program, from PATH. If it is missing the test says so and skips, unless `QUOTAMESH_REQUIRE_TOOLS` is set.
pub fn tool(name: &str) -> Option<Command> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain([PathBuf::from("/usr/sbin")]);
    let found = folders.map(|folder| folder.join(name)).find(|file| file.is_file());
    if found.is_none() {
        assert!(std::env::var_os("QUOTAMESH_REQUIRE_TOOLS").is_none(), "{name} is not on PATH");
        let test = std::thread::current().name().unwrap_or("a test").to_owned();
        // The test runner would swallow an `eprintln!` from a test that passes.
        _ = writeln!(std::io::stderr(), "skipped {test}: {name} is not on PATH (see .ci/install-tools)");
    }
    found.map(Command::new)
}

/// A file under `docs`.
pub fn example(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs").join(path)
}

pub fn example_text(path: &str) -> String {
    std::fs::read_to_string(example(path)).unwrap_or_else(|error| panic!("cannot read docs/{path}: {error}"))
}
