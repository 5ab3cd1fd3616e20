//! Long runs and benchmarks, against real processes.

use clap::Parser;
use quotamesh_tests::metering;

#[derive(Parser)]
#[command(about)]
enum Command {
    /// Usage metering at full size
    #[command(subcommand)]
    Meter(metering::Run),
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Meter(run) => run.execute().await,
    }
}
