//! The figures of a run, each held against what it should be.

use std::fmt;
use std::time::Duration;

use crate::Counter;

#[derive(Default)]
pub struct Findings(Vec<Finding>);

struct Finding {
    text: String,
    holds: bool,
    /// Whether it must hold however slow the machine is.
    is_promise: bool,
}

impl Findings {
    /// Something that must hold on any machine.
    pub fn promise(&mut self, holds: bool, text: impl ToString) {
        self.0.push(Finding { text: text.to_string(), holds, is_promise: true });
    }

    /// Something that holds on a machine which keeps up.
    pub fn target(&mut self, holds: bool, text: impl ToString) {
        self.0.push(Finding { text: text.to_string(), holds, is_promise: false });
    }

    /// Promises that no interval of any counter's history exceeds B + R·t by more than `allowance`, and that
    /// every answer was an admission or a refusal. The counters are of one limit.
    pub fn bound(&mut self, counters: &[&Counter], allowance: u64) {
        let worst = counters.iter().map(|counter| (counter.overshoot(), counter));
        let (over, worst) = worst.max_by(|one, other| one.0.total_cmp(&other.0)).expect("there is a counter");
        let (name, admitted) = (&worst.limit.name, counters.iter().map(|counter| counter.admitted()).sum::<u64>());
        let closest = match over > 0.0 {
            _ if admitted == 0 => "empty, which shows nothing".to_owned(),
            true => format!("{over:.1} over the bound (key {}), and {allowance} more are allowed", worst.tenant),
            false => format!("{:.1} under the bound", over.abs()),
        };
        let text = format!("{name}: {admitted} tokens admitted; the fullest interval is {closest}");
        self.promise(admitted > 0 && over <= allowance as f64, text);
        let mut errors = counters.iter().flat_map(|counter| counter.select(|one| ![0, 200, 429].contains(&one.status)));
        if let Some(error) = errors.next() {
            self.promise(false, format!("{name}: {} answered {}", error.node, error.status));
        }
    }

    /// An open loop that fell far behind was not the load that it was meant to be, and the machine was too busy.
    pub fn punctual(&mut self, lag: Duration) {
        self.target(lag < Duration::from_secs(1), format!("the load ran at most {lag:.0?} late (under 1s)"));
    }

    pub fn misses(&self) -> usize {
        self.0.iter().filter(|finding| !finding.holds).count()
    }

    /// For a test, which asserts no speed.
    #[track_caller]
    pub fn assert_promises(&self) {
        println!("{self}");
        assert!(self.0.iter().any(|finding| finding.is_promise), "nothing was checked");
        assert!(self.0.iter().all(|finding| finding.holds || !finding.is_promise), "a promise was broken");
    }

    /// For a command: prints every line, and fails if one misses.
    pub fn conclude(&self) -> anyhow::Result<()> {
        print!("{self}");
        anyhow::ensure!(self.misses() == 0, "{} of {} lines missed", self.misses(), self.0.len());
        Ok(())
    }
}

impl fmt::Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|finding| {
            let verdict = match (finding.holds, finding.is_promise) {
                (true, _) => "ok",
                (false, false) => "MISSED",
                (false, true) => "BROKEN",
            };
            writeln!(f, "  {verdict:6}  {}", finding.text)
        })
    }
}
