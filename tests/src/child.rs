//! A child process that never outlives its test.

use std::fs::OpenOptions;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process};

pub struct Child {
    process: std::process::Child,
    /// A shell that kills the process when its input closes, which happens even if the test itself is killed.
    watchdog: std::process::Child,
}

impl Child {
    /// Appends all that the process prints to `log`.
    pub fn spawn(command: &mut Command, log: &Path) -> Child {
        let open = || OpenOptions::new().create(true).append(true).open(log).expect("cannot write the log");
        let spawned = command.stdin(Stdio::null()).stdout(open()).stderr(open()).spawn();
        let process = spawned.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        let mut watchdog = Command::new("sh");
        watchdog.args(["-c", &format!("trap '' INT; read _; kill -9 {}", process.id())]);
        watchdog.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        Child { process, watchdog: watchdog.spawn().expect("cannot run sh") }
    }

    pub fn id(&self) -> u32 {
        self.process.id()
    }

    pub fn signal(&mut self, signal: Signal) {
        if self.exit_status().is_none() {
            kill_process(Pid::from_child(&self.process), signal).expect("a child takes signals until it is reaped");
        }
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        // Once reaped, its id may go to another process, which the watchdog must not kill.
        self.process.try_wait().expect("it is our child").inspect(|_| self.dismiss_watchdog())
    }

    fn dismiss_watchdog(&mut self) {
        let _ = self.watchdog.kill();
        let _ = self.watchdog.wait();
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.process.kill();
        self.dismiss_watchdog();
        let _ = self.process.wait();
    }
}
