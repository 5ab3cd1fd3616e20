//! One node of a cluster, through any number of starts.

use std::path::{Path, PathBuf};
use std::process::ExitStatus;

use parking_lot::Mutex;
use rustix::process::Signal;
use serde_json::Value;

use crate::{Child, Client, Port, Printed, Reply, binary, eventually, quotamesh, until};

pub struct Process {
    pub name: String,
    /// Holds `data`, `log`, and this node's own `limits.toml` and `mesh.secret`.
    pub directory: PathBuf,
    pub http: Client,
    pub admin: Client,
    pub grpc: Port,
    /// Where it listens for peers, and the relay's address for it.
    pub mesh: Port,
    pub advertise: String,
    /// The flags of the next start; see [`set_flag`](Self::set_flag).
    flags: Mutex<Vec<(String, Option<String>)>>,
    child: Mutex<Option<Child>>,
    _ports: [Port; 2],
}

impl Process {
    pub(crate) fn new(name: &str, directory: PathBuf, mesh: Port, advertise: String) -> Process {
        std::fs::create_dir(&directory).expect("cannot make a node's directory");
        let (http, admin) = (Port::tcp(), Port::tcp());
        let process = Process {
            name: name.to_owned(),
            directory,
            http: Client::new(http.address),
            admin: Client::new(admin.address),
            grpc: Port::tcp(),
            mesh,
            advertise,
            flags: Mutex::default(),
            child: Mutex::default(),
            _ports: [http, admin],
        };
        process.set_flag("--name", name);
        process.set_flag("--data-dir", process.data_dir().display());
        process.set_flag("--http", process.http.address);
        process.set_flag("--grpc", process.grpc.address);
        process.set_flag("--admin", process.admin.address);
        process.set_flag("--mesh", process.mesh.address);
        process.set_flag("--advertise", &process.advertise);
        process
    }

    pub fn data_dir(&self) -> PathBuf {
        self.directory.join("data")
    }

    /// Replaces any earlier value. An empty value gives a bare flag.
    pub fn set_flag(&self, flag: &str, value: impl ToString) {
        self.remove_flag(flag);
        self.flags.lock().push((flag.to_owned(), Some(value.to_string()).filter(|value| !value.is_empty())));
    }

    pub fn remove_flag(&self, flag: &str) {
        self.flags.lock().retain(|(other, _)| other != flag);
    }

    /// Writes a file in the node's directory, and gives it to `flag`.
    pub fn set_file(&self, flag: &str, file: &str, text: &str) -> PathBuf {
        let path = self.directory.join(file);
        quotamesh::write_private(&path, text.as_bytes()).expect("cannot write in a node's directory");
        self.set_flag(flag, path.display());
        path
    }

    pub fn set_limits(&self, limits: &str) -> PathBuf {
        self.set_file("--limits", "limits.toml", limits)
    }

    pub fn set_secret(&self, secret: &str) -> PathBuf {
        self.set_file("--secret-file", "mesh.secret", secret)
    }

    /// The arguments of the next start.
    pub fn arguments(&self) -> Vec<String> {
        let flags = self.flags.lock().clone().into_iter().flat_map(|(flag, value)| [Some(flag), value]).flatten();
        ["run".to_owned()].into_iter().chain(flags).collect()
    }

    /// Starts the process, and does not wait for it.
    pub fn spawn(&self) {
        assert!(!self.is_running(), "{} is running already", self.name);
        *self.child.lock() = Some(Child::spawn(binary::command().args(self.arguments()), &self.log_path()));
    }

    pub async fn start(&self) {
        self.spawn();
        self.ready().await;
    }

    pub async fn is_ready(&self) -> bool {
        self.admin.get("/readyz").await.status == 200
    }

    pub async fn ready(&self) {
        until(&format!("{} is ready", self.name), async || {
            assert!(self.is_running(), "{} has exited", self.name);
            self.is_ready().await
        })
        .await;
    }

    pub fn pid(&self) -> Option<u32> {
        self.child.lock().as_ref().map(Child::id)
    }

    /// The same, of a node that must be running.
    pub fn id(&self) -> anyhow::Result<u32> {
        self.pid().ok_or_else(|| anyhow::anyhow!("{} is not running", self.name))
    }

    pub fn is_running(&self) -> bool {
        self.child.lock().as_mut().is_some_and(|child| child.exit_status().is_none())
    }

    pub async fn exited(&self) -> ExitStatus {
        eventually(&format!("{} exits", self.name), async || self.child.lock().as_mut()?.exit_status()).await
    }

    fn signal(&self, signal: Signal) {
        self.child.lock().as_mut().expect("the node has been started").signal(signal);
    }

    /// `kill -9`. The process has gone when this returns.
    pub fn kill(&self) {
        *self.child.lock() = None;
    }

    /// SIGTERM, after which the node must exit with success.
    pub async fn stop(&self) {
        self.signal(Signal::TERM);
        let status = self.exited().await;
        assert!(status.success(), "{} stopped with {status}", self.name);
    }

    /// A clean stop, and a start.
    pub async fn restart(&self) {
        self.stop().await;
        self.start().await;
    }

    pub fn pause(&self) {
        self.signal(Signal::STOP);
    }

    pub fn resume(&self) {
        self.signal(Signal::CONT);
    }

    /// SIGHUP.
    pub fn reload(&self) {
        self.signal(Signal::HUP);
    }

    /// Kills the node and destroys its disk.
    pub fn destroy(&self) {
        self.kill();
        std::fs::remove_dir_all(self.data_dir()).expect("the node has a data directory");
    }

    pub async fn check(&self, request: &Value) -> Reply {
        self.http.post("/v1/check", request).await
    }

    /// `/debug/mesh`, or null if the node does not answer.
    pub async fn mesh_view(&self) -> Value {
        self.admin.get("/debug/mesh").await.body
    }

    /// Runs a command against this node's admin port.
    pub async fn cli(&self, arguments: &[&str]) -> Printed {
        quotamesh(&[arguments, &["--admin", &self.admin.url("")]].concat()).await
    }

    fn log_path(&self) -> PathBuf {
        self.directory.join("log")
    }

    /// All that the node has printed, over every start.
    pub fn log(&self) -> String {
        read_lossy(&self.log_path())
    }

    pub async fn logged(&self, text: &str) {
        until(&format!("{} logs {text:?}", self.name), async || self.log().contains(text)).await;
    }
}

fn read_lossy(path: &Path) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned()
}
