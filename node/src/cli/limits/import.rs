//! `quotamesh limits import`.

use std::path::PathBuf;

use clap::Args;
use quotamesh_protocol::catalog::MAX_FILE_BYTES;

use crate::cli::client::Admin;
use crate::cli::output;
use crate::files::read_text;
use crate::grpc::import::{Windows, import};

#[derive(Args)]
pub struct Import {
    /// YAML files of envoyproxy/ratelimit
    #[arg(long, value_name = "FILE", required = true, num_args = 1..)]
    envoy: Vec<PathBuf>,
    /// Make rates, which keep the average and are decided in memory, in place of fixed windows
    #[arg(long)]
    as_rates: bool,
}

impl Import {
    pub fn execute(self, admin: &Admin) -> anyhow::Result<()> {
        let read = |path: &PathBuf| Ok((path.display().to_string(), read_text(path, MAX_FILE_BYTES)?));
        let files = self.envoy.iter().map(read).collect::<anyhow::Result<Vec<_>>>()?;
        let imported = import(&files, if self.as_rates { Windows::Rates } else { Windows::Budgets })?;
        admin.show(&imported, |imported| {
            for note in &imported.notes {
                eprintln!("warning: {}", output::printable(note));
            }
            output::print(&imported.limits_file)
        })
    }
}
