//! The `quotamesh` binary under test.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use serde_json::Value;

/// `QUOTAMESH_BIN` if it is set. Otherwise cargo builds it, once, in the profile of the caller.
pub fn binary() -> &'static Path {
    static BINARY: OnceLock<PathBuf> = OnceLock::new();
    BINARY.get_or_init(|| std::env::var_os("QUOTAMESH_BIN").map_or_else(build, PathBuf::from))
}

fn build() -> PathBuf {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(env!("CARGO_MANIFEST_DIR")).stderr(Stdio::inherit());
    cargo.args(["build", "--quiet", "--workspace", "--bin", "quotamesh", "--message-format=json"]);
    // Naming a test keeps the features that `cargo test` chose, so that nothing is compiled twice.
    cargo.arg(if cfg!(debug_assertions) { "--test=e2e" } else { "--release" });
    // Some build scripts watch the variables that cargo gives a test, and would run again.
    for (name, _) in
        std::env::vars().filter(|(name, _)| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
    {
        cargo.env_remove(name);
    }
    let built = cargo.output().expect("cannot run cargo; set QUOTAMESH_BIN");
    assert!(built.status.success(), "cargo could not build quotamesh");
    let messages = serde_json::Deserializer::from_slice(&built.stdout).into_iter::<Value>().flatten();
    let messages = messages.filter(|message| message["target"]["name"] == "quotamesh");
    let executables = messages.filter_map(|message| message["executable"].as_str().map(PathBuf::from));
    executables.last().expect("cargo names what it built")
}

/// The binary, with none of the caller's `QUOTAMESH_*` settings.
pub(crate) fn command() -> Command {
    let mut command = Command::new(binary());
    for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("QUOTAMESH_") && name != "QUOTAMESH_LOG") {
        command.env_remove(name);
    }
    command
}

/// What a command printed.
#[derive(Debug)]
pub struct Printed {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// Runs a command to its end.
pub async fn quotamesh(arguments: &[&str]) -> Printed {
    let mut command = tokio::process::Command::from(command());
    let run = tokio::time::timeout(crate::PATIENCE, command.args(arguments).kill_on_drop(true).output());
    let output = run.await.unwrap_or_else(|_| panic!("{arguments:?} did not end")).expect("cannot run quotamesh");
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Printed { code: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
}

impl Printed {
    /// The output of a command that must have succeeded.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "{}{}", self.stdout, self.stderr);
        self.stdout
    }

    /// The complaint of a command that must have failed.
    #[track_caller]
    pub fn error(self) -> String {
        assert!(self.code.is_some_and(|code| code != 0), "{self:?}");
        self.stderr
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.ok()).expect("the command prints JSON")
    }
}
