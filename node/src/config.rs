//! The settings of one node: the flags of `quotamesh run`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use clap::{Args, FromArgMatches};
use quotamesh_protocol::charter::MAX_MEMBERS;

/// Names, regions and addresses go into every node's log, so they are kept short.
const MAX_NAME_BYTES: usize = 255;
/// Below this an election between regions does not fit inside a lease.
const MIN_LEASE: Duration = Duration::from_secs(1);
const MAX_LEASE: Duration = Duration::from_secs(3_600);

#[derive(Clone, Debug, Args)]
pub struct Config {
    /// The region that this node serves; a region may run several nodes
    #[arg(long, env = "QUOTAMESH_REGION", default_value = "local")]
    pub region: String,
    /// This node's name in the mesh [default: REGION-HOSTNAME]
    #[arg(long, env = "QUOTAMESH_NAME")]
    pub name: Option<String>,
    /// Where this node keeps its key and its state
    #[arg(long, env = "QUOTAMESH_DATA_DIR", default_value = "./quotamesh-data")]
    pub data_dir: PathBuf,
    /// Listen here for checks, reservations, events and usage
    #[arg(long, env = "QUOTAMESH_HTTP", default_value = "127.0.0.1:7400")]
    pub http: SocketAddr,
    /// Listen here as Envoy's rate limit service
    #[arg(long, env = "QUOTAMESH_GRPC", default_value = "127.0.0.1:7401")]
    pub grpc: SocketAddr,
    /// Listen here for the dashboard, probes, metrics and the catalog
    #[arg(long, env = "QUOTAMESH_ADMIN", default_value = "127.0.0.1:7402")]
    pub admin: SocketAddr,
    /// The UDP socket for all mesh traffic
    #[arg(long, env = "QUOTAMESH_MESH", default_value = "127.0.0.1:7403")]
    pub mesh: SocketAddr,
    /// The HOST:PORT that peers dial [default: --mesh]
    #[arg(long, env = "QUOTAMESH_ADVERTISE")]
    pub advertise: Option<String>,
    /// Advertised addresses of the founding nodes, or of any members when joining [default: a mesh of one]
    #[arg(long, env = "QUOTAMESH_SEEDS", value_delimiter = ',')]
    pub seeds: Vec<String>,
    /// The mesh's shared secret, 32 characters or more; needed with --seeds, and read again on SIGHUP
    #[arg(long, env = "QUOTAMESH_SECRET_FILE")]
    pub secret_file: Option<PathBuf>,
    /// Limits to propose at founding, and at a start or SIGHUP when the file has changed
    #[arg(long, env = "QUOTAMESH_LIMITS")]
    pub limits: Option<PathBuf>,
    /// Named bearer tokens and their roles [default: none, and loopback only]
    #[arg(long, env = "QUOTAMESH_TOKENS_FILE")]
    pub tokens_file: Option<PathBuf>,
    /// Let anyone who can reach --http or --grpc check, reserve and post events without a token
    #[arg(long, env = "QUOTAMESH_OPEN_CHECKS", value_parser = clap::builder::BoolishValueParser::new())]
    pub open_checks: bool,
    /// How long a cut-off node may spend a `stop` share; the founder's value holds for the mesh
    #[arg(long, env = "QUOTAMESH_LEASE", default_value = "10s", value_parser = parse_duration)]
    pub lease: Duration,
    /// The leader's time in office; 0s never rotates
    #[arg(long, env = "QUOTAMESH_ROTATE_EVERY", default_value = "10m", value_parser = parse_duration)]
    pub rotate_every: Duration,
    #[command(flatten)]
    pub listen: crate::http::ListenOptions,
    #[command(flatten)]
    pub meter: crate::MeterOptions,
}

/// Every flag's default, whatever the environment holds.
impl Default for Config {
    fn default() -> Config {
        let command = Config::augment_args(clap::Command::new("run")).mut_args(|flag| flag.env(None));
        Config::from_arg_matches(&command.get_matches_from(["run"])).expect("no flag is required")
    }
}

impl Config {
    pub(crate) fn validate(&self) -> anyhow::Result<()> {
        for (flag, text) in [("--region", Some(&self.region)), ("--name", self.name.as_ref())] {
            ensure!(
                text.is_none_or(|text| is_name(text)),
                "{flag} must be 1 to {MAX_NAME_BYTES} bytes, with no space or control character"
            );
        }
        for address in self.seeds.iter().chain(&self.advertise) {
            ensure!(is_address(address), "{address:?} is not HOST:PORT, which --seeds and --advertise take");
        }
        for (position, seed) in self.seeds.iter().enumerate() {
            ensure!(!self.seeds[..position].contains(seed), "--seeds lists {seed} twice");
        }
        ensure!(self.seeds.len() <= MAX_MEMBERS, "--seeds lists more than {MAX_MEMBERS} nodes");
        ensure!(
            self.seeds.is_empty() || self.secret_file.is_some(),
            "--seeds needs --secret-file; make one with `openssl rand -hex 32 > mesh.secret`"
        );
        ensure!(
            self.advertise.is_some() || self.secret_file.is_none() || !self.mesh.ip().is_unspecified(),
            "peers cannot dial {}: give --advertise the address at which they reach this node",
            self.mesh
        );
        ensure!((MIN_LEASE..=MAX_LEASE).contains(&self.lease), "--lease must be between 1s and 1h");
        ensure!(
            self.rotate_every.is_zero() || self.rotate_every >= Duration::from_secs(1),
            "--rotate-every must be at least 1s, or 0s for never"
        );
        Ok(())
    }

    pub(crate) fn node_name(&self) -> String {
        let host = std::fs::read_to_string("/proc/sys/kernel/hostname").or_else(|_| std::env::var("HOSTNAME"));
        let default = host.map_or_else(|_| self.region.clone(), |host| format!("{}-{}", self.region, host.trim()));
        self.name.clone().unwrap_or(default)
    }
}

fn is_name(text: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&text.len()) && !text.contains(|c: char| c.is_control() || c.is_whitespace())
}

fn is_address(text: &str) -> bool {
    let is_port = |port: &str| port.parse::<u16>().is_ok_and(|port| port > 0);
    is_name(text)
        && text.rsplit_once(':').is_some_and(|(host, port)| !host.is_empty() && !host.contains('/') && is_port(port))
}

/// Reads `500ms`, `10s`, `1h30m` and the like.
pub(crate) fn parse_duration(text: &str) -> Result<Duration, String> {
    let parsed = text.parse::<jiff::SignedDuration>().ok().and_then(|signed| signed.try_into().ok());
    parsed.ok_or_else(|| "expected a length of time such as 500ms, 10s or 5m".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn complaint(change: impl FnOnce(&mut Config)) -> String {
        let mut config = Config::default();
        change(&mut config);
        config.validate().unwrap_err().to_string()
    }

    #[test]
    fn the_defaults_are_valid_and_each_mistake_names_its_flag() {
        Config::default().validate().unwrap();
        assert!(complaint(|config| config.seeds = vec!["eu:7403".into()]).contains("--secret-file"));
        assert!(complaint(|config| config.seeds = vec!["https://eu:7403".into()]).contains("HOST:PORT"));
        assert!(complaint(|config| config.seeds = vec!["eu:1".into(), "eu:1".into()]).contains("twice"));
        assert!(complaint(|config| config.name = Some("a\nb".into())).contains("--name"));
        assert!(complaint(|config| config.lease = Duration::ZERO).contains("--lease"));
    }
}
