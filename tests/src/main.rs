//! Long runs and benchmarks, against real processes.

use clap::Parser;
use quotamesh_tests::{metering, overrides};

#[derive(Parser)]
#[command(about)]
enum Command {
    /// Usage metering at full size
    #[command(subcommand)]
    Meter(metering::Run),
    /// Time the loading of many overrides, one more edit, a restart and a check
    Overrides {
        #[arg(long, default_value_t = 100_000)]
        count: usize,
        /// Checks of each limit in each of five rounds
        #[arg(long, default_value_t = 100_000)]
        checks: usize,
    },
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Meter(run) => run.execute().await,
        Command::Overrides { count, checks } => overrides::bench(count, checks).await,
    }
}
