//! Starts what is measured, on the server's core and on loopback.

use std::any::Any;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};

use super::cores::Cores;
use super::wire::Template;
use crate::{Child, Cluster, Plan, Port, eventually};

/// A token bucket in a hash, which expires when it would be full. ARGV is the burst and the tokens a minute.
const LUA_BUCKET: &str = "
local burst, per_ms = tonumber(ARGV[1]), tonumber(ARGV[2]) / 60000
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local state = redis.call('HMGET', KEYS[1], 'tokens', 'at')
local tokens = math.min(burst, (tonumber(state[1]) or burst) + (now - (tonumber(state[2]) or now)) * per_ms)
if tokens < 1 then return {0, 0, math.ceil((1 - tokens) / per_ms)} end
redis.call('HSET', KEYS[1], 'tokens', tokens - 1, 'at', now)
redis.call('PEXPIRE', KEYS[1], math.ceil((burst - tokens + 1) / per_ms))
return {1, math.floor(tokens - 1), 0}";

const AUTH_FILE: &str = "[auth.api]\nlabels.tenant = { header = 'X-Tenant' }\n";

/// It is stopped when this is dropped.
pub struct Server {
    pub address: SocketAddr,
    pub pid: u32,
    _running: Box<dyn Any>,
}

/// Why a peer cannot be measured here.
#[derive(Debug)]
pub struct Missing(pub String);

impl std::fmt::Display for Missing {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

fn locate(program: &Path) -> anyhow::Result<PathBuf> {
    let search = std::env::var_os("PATH").unwrap_or_default();
    let mut places = std::env::split_paths(&search).map(|directory| directory.join(program)).chain([program.into()]);
    let missing = || anyhow::Error::msg(Missing(format!("{} is not installed", program.display())));
    let found = places.find(|place| place.is_file()).ok_or_else(missing)?;
    Ok(std::path::absolute(found)?)
}

/// A mesh whose first node has the server's core to itself.
pub async fn mesh(cores: Cores, plan: Plan<'_>) -> anyhow::Result<Cluster> {
    let cluster = Cluster::prepare(plan);
    cluster[0].set_file("--auth-file", "auth.toml", AUTH_FILE);
    cores.on_server_core(|| cluster[0].spawn())?;
    cluster.start_all().await;
    Ok(cluster)
}

impl Server {
    /// The first node of a mesh, at one of its ports. `beside` is kept for as long.
    pub fn node(cluster: Cluster, address: SocketAddr, beside: impl Any) -> anyhow::Result<Server> {
        Ok(Server { address, pid: cluster[0].id()?, _running: Box::new((beside, cluster)) })
    }

    /// `arguments` is split at spaces, once `PORT` in it has been replaced.
    async fn program(cores: Cores, program: &Path, arguments: &str) -> anyhow::Result<Server> {
        let (port, directory, mut command) = (Port::tcp(), tempfile::tempdir()?, Command::new(locate(program)?));
        let (address, log) = (port.address, directory.path().join("log"));
        command.current_dir(&directory).args(arguments.replace("PORT", &address.port().to_string()).split(' '));
        let mut child = cores.on_server_core(|| Child::spawn(&mut command, &log))?;
        let is_up = async || child.exit_status().map(|_| false).or(TcpStream::connect(address).ok().map(|_| true));
        let is_up = eventually("the server listens", is_up).await;
        ensure!(is_up, "{} exited: {}", program.display(), std::fs::read_to_string(log)?);
        Ok(Server { address, pid: child.id(), _running: Box::new((child, port, directory)) })
    }

    pub async fn floor(cores: Cores, name: &str) -> anyhow::Result<Server> {
        Server::program(cores, &std::env::current_exe()?, &format!("floor {name} 127.0.0.1:PORT")).await
    }

    /// `transport` is `http` or `redis`.
    pub async fn throttlecrab(cores: Cores, program: &Path, transport: &str) -> anyhow::Result<Server> {
        let arguments = format!("--{transport} --{transport}-host 127.0.0.1 --{transport}-port PORT --log-level error");
        Server::program(cores, program, &arguments).await
    }

    /// Gives the digest by which its bucket is called.
    pub async fn redis(cores: Cores, program: &Path, is_durable: bool) -> anyhow::Result<(Server, String)> {
        let storage = if is_durable { "--appendonly yes --appendfsync always" } else { "--appendonly no" };
        // The second space gives --save an empty value, which turns snapshots off.
        let server =
            Server::program(cores, program, &format!("--bind 127.0.0.1 --port PORT --save  {storage}")).await?;
        let mut stream = TcpStream::connect(server.address)?;
        stream.set_read_timeout(Some(crate::PATIENCE))?;
        stream.write_all(Template::command(&["SCRIPT", "LOAD", LUA_BUCKET]).as_bytes())?;
        let mut lines = BufReader::new(stream).lines();
        let head = lines.next().context("Redis closed the connection")??;
        ensure!(head.starts_with('$'), "Redis refused the script: {head}");
        Ok((server, lines.next().context("Redis closed the connection")??))
    }
}
