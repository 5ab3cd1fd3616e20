//! Long runs and benchmarks, against real processes.

use clap::Parser;
use quotamesh_tests::{bench, chaos, metering, overrides, quotas, sample_data, scenarios};

/// The node's own, so that floors and in-process figures compare with it.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
#[command(about)]
enum Command {
    /// Rate limits in three regions, through shifts of load, failovers, partitions and restarts
    Scenarios(scenarios::Scenarios),
    /// Replay two recorded traces against three regions, and compare with one central bucket
    Replay(scenarios::Replay),
    /// Random kills, pauses, partitions and loss under greedy clients, judged against the bounds
    Chaos(chaos::Chaos),
    /// Measure quotamesh beside its peers and servers that do nothing
    Bench(bench::Bench),
    /// Time what nobody tuned, at its usual size and at ten times that
    Untuned(bench::Untuned),
    /// Churn keys through three nodes, and watch their memory and ledgers
    Soak(bench::Soak),
    /// A server that does nothing, which `bench` starts
    #[command(subcommand, hide = true)]
    Floor(bench::Floor),
    /// Replace the checked-in data directory and backup of the present stored format
    SampleData,
    /// Usage metering at full size
    #[command(subcommand)]
    Meter(metering::Run),
    /// Reservations: durability and fairness
    #[command(subcommand)]
    Quotas(quotas::Run),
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
        Command::Scenarios(scenarios) => scenarios.execute(),
        Command::Replay(replay) => replay.run(scenarios::Length::Full).await?.conclude(),
        Command::Chaos(chaos) => chaos.run().await.conclude(),
        Command::Bench(bench) => bench.execute().await,
        Command::Untuned(untuned) => untuned.execute().await,
        Command::Soak(soak) => soak.run().await?.conclude(),
        Command::Floor(floor) => floor.serve().await,
        Command::SampleData => sample_data::remake().await,
        Command::Meter(run) => run.execute().await,
        Command::Quotas(run) => run.execute().await,
        Command::Overrides { count, checks } => overrides::bench(count, checks).await,
    }
}
