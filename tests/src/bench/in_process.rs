//! A check as a function call, beside governor's.

use std::num::NonZeroU32;
use std::sync::Barrier;
use std::time::{Duration, Instant};

use anyhow::ensure;
use quotamesh::{Charge, Config, Node, Request, Verdict};

use super::cases::per_minute;
use super::cores::{Cores, pin_thread};
use super::report::Figures;
use super::wire::key_text;

/// Over every key, after one to warm up. The median counts.
const PASSES: usize = 5;
/// Tokens a minute: slow enough that keys stay live, and enough for every pass.
const TOKENS: NonZeroU32 = NonZeroU32::new(60).unwrap();

fn shuffled_keys(count: u64) -> Vec<String> {
    let mut numbers: Vec<_> = (0..count).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut numbers);
    numbers.iter().map(|number| String::from_utf8_lossy(&key_text(*number)).into_owned()).collect()
}

/// On one thread, and on two.
pub async fn ours(cores: Cores, count: u64) -> anyhow::Result<[Figures; 2]> {
    let keys = shuffled_keys(count);
    let directory = tempfile::tempdir()?;
    let (data_dir, limits) = (directory.path().join("data"), directory.path().join("limits.toml"));
    std::fs::write(&limits, per_minute(TOKENS.get().into()))?;
    let running = Node::start(Config { data_dir, limits: Some(limits), ..Config::default() }).await?;
    running.node.ready().await;
    let node = &running.node;
    let ours = |key: &String| {
        let charges = [Charge { resource: "api", labels: &[("tenant", key)], amount: 1 }];
        match node.check(&Request { charges: &charges, ..Request::default() }) {
            Verdict::Ready(outcome) => matches!(outcome, Some(Ok(ref decision)) if decision.is_allowed()),
            Verdict::Waiting(_) => false,
        }
    };
    let one = time("quotamesh in process", &keys, &[cores.server], ours)?;
    let two = time("quotamesh in process, two threads", &keys, &[cores.server, cores.load], ours)?;
    running.stop().await?;
    Ok([one, two])
}

#[cfg(feature = "governor")]
pub fn governor(cores: Cores, count: u64) -> anyhow::Result<Figures> {
    let governor = governor::RateLimiter::keyed(governor::Quota::per_minute(TOKENS));
    time("governor", &shuffled_keys(count), &[cores.server], |key| governor.check_key(key).is_ok())
}

#[cfg(not(feature = "governor"))]
pub fn governor(_: Cores, _: u64) -> anyhow::Result<Figures> {
    Err(anyhow::Error::msg(super::servers::Missing("build with --features governor".to_owned())))
}

/// A thread on each core takes its part of the keys.
fn time(
    name: &str,
    keys: &[String],
    cores: &[usize],
    admits: impl Fn(&String) -> bool + Sync,
) -> anyhow::Result<Figures> {
    let together = Barrier::new(cores.len());
    let passes = |core: usize, keys: &[String]| {
        let pinned = pin_thread(core);
        let pass = |_| {
            together.wait();
            let began = Instant::now();
            let refusals = keys.iter().filter(|key| !admits(key)).count();
            together.wait();
            (began.elapsed(), refusals)
        };
        let mut passes: Vec<_> = (0..=PASSES).map(pass).collect();
        pinned?;
        ensure!(passes.iter().all(|(_, refusals)| *refusals == 0), "{name} refused a check");
        passes[1..].sort_unstable();
        Ok(passes[1 + PASSES / 2].0)
    };
    let medians: anyhow::Result<Vec<Duration>> = std::thread::scope(|scope| {
        let parts = cores.iter().zip(keys.chunks(keys.len().div_ceil(cores.len())));
        let threads: Vec<_> = parts.map(|(core, keys)| scope.spawn(|| passes(*core, keys))).collect();
        threads.into_iter().map(|thread| thread.join().expect("a check does not panic")).collect()
    });
    let per_second = keys.len() as f64 / medians?[0].as_secs_f64();
    Ok(Figures { name: name.to_owned(), cpu: cores.len() as f64 * 1e6 / per_second, per_second, latency: None })
}
