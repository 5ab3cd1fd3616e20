//! An explanation's plain words.

use quotamesh_protocol::charter::{ActiveLimit, Charter, Member, Mode};
use quotamesh_protocol::limit::{Kind, Over};
use quotamesh_protocol::request::Refusal;

use super::explain::{Asked, Expected, Held, Matched, NodeVerdict, Refused, Report, Reports};
use super::mesh::fraction;
use super::survey::Footing;

/// A key that is refused this often is at its limit, even if it holds a token at the instant of asking.
const JUST_NOW_MS: u64 = 5_000;

pub(super) struct Case<'a> {
    pub charter: &'a Charter,
    pub asked: &'a Asked,
    pub limits: &'a [(&'a ActiveLimit, Matched)],
    pub reports: &'a Reports,
    pub asker: &'a str,
}

/// One limit at one node.
struct Finding<'a> {
    active: &'a ActiveLimit,
    matched: &'a Matched,
    held: &'a Held,
    footing: &'a Footing,
}

/// `a`, `a and b`, `a, b and c`.
fn listed(names: &[&str]) -> String {
    match names {
        [most @ .., last] if !most.is_empty() => format!("{} and {last}", most.join(", ")),
        _ => names.concat(),
    }
}

/// Rounded down, so that 0.99 tokens never read as one.
pub(crate) fn number(value: f64) -> String {
    let scale = if value.abs() < 10.0 {
        100.0
    } else if value.abs() < 1_000.0 {
        10.0
    } else {
        1.0
    };
    (((value * scale + 1e-6).floor() / scale) + 0.0).to_string()
}

/// Rounded up, since it is often a time to wait.
pub(crate) fn span(ms: u64) -> String {
    let units = [("days", 86_400_000), ("h", 3_600_000), ("min", 60_000), ("s", 1_000)];
    let (unit, length) = units.into_iter().find(|(_, length)| ms >= 2 * length).unwrap_or(("ms", 1));
    format!("{} {unit}", ms.div_ceil(length))
}

impl<'a> Finding<'a> {
    fn subject(&self) -> String {
        match self.active.limit.per.is_empty() {
            true => self.matched.name.clone(),
            false => format!("{} for {:?}", self.matched.name, self.matched.key),
        }
    }

    /// The members with which this node cannot trade.
    fn out_of_reach(&self) -> Vec<&str> {
        let others = self.footing.mesh.members.iter().filter(|member| member.name != self.held.node);
        let holders = others.filter(|member| member.share > 0.0).map(|member| member.name.as_str());
        holders.filter(|name| !self.footing.reaches(name)).collect()
    }

    fn holding(&self) -> String {
        let (share, balance) = (&self.held.share, number(self.held.share.balance));
        match self.matched.rate {
            Some(whole) => format!("{balance} tokens and {:.0}% of the rate", 100.0 * share.rate / whole.max(1e-12)),
            None => format!("{balance} free units"),
        }
    }

    fn cause(&self, reason: Refusal, amount: u64) -> String {
        let (Finding { active, matched, held, footing }, subject) = (self, self.subject());
        let (node, away) = (&held.node, self.out_of_reach());
        let used: u64 = matched.nodes.iter().map(|held| held.share.used).sum();
        match reason {
            Refusal::NeverFits => {
                format!("{amount} is more than {subject} ever allows at once, which is {}.", matched.size)
            }
            Refusal::TooManyKeys => format!(
                "{} already has its max_keys of {} live keys at {node}, and this key is new.",
                matched.name, active.limit.max_keys
            ),
            Refusal::NoLease => format!(
                "{node} has no lease, and {} stops without one. It serves again once it reaches a leader with a majority.",
                matched.name
            ),
            _ if !footing.mesh.ready => format!("{node} is starting or stopping, and does not hold its share."),
            _ if !held.share.usable => {
                format!("{subject} is in debt at some node, and admits nothing until transfers have cleared it.")
            }
            _ if footing.recovering && matched.kind == Kind::Rate => {
                format!("{node} has restarted after a crash, and does not refill until its earlier loans have lapsed.")
            }
            _ if !away.is_empty() => format!(
                "{node} has used up its own part of {subject} (it holds {}), and cannot reach {} to get more.",
                self.holding(),
                listed(&away)
            ),
            Refusal::ShareUnreachable if active.limit.max_wait.0 == 0 => {
                format!("What is left of {subject} is at other nodes, and its max_wait of 0s never waits for it.")
            }
            Refusal::ShareUnreachable => format!("What is left of {subject} did not reach {node} in time."),
            Refusal::OverLimit if matched.kind == Kind::Rate => {
                format!("{subject} is at its {} across the mesh; {node} holds {}.", matched.quantity, self.holding())
            }
            Refusal::OverLimit if active.limit.over.overage_cap() > 0 => format!(
                "{subject} has used {used} of its {} and its overage_cap of {}.",
                matched.quantity,
                active.limit.over.overage_cap()
            ),
            Refusal::OverLimit if !active.write_offs.is_empty() => format!(
                "{subject} has used {used} of its {}, and what a retired node held counts as spent.",
                matched.quantity
            ),
            Refusal::OverLimit => format!(
                "{subject} has used {used} of its {}, so {} more does not fit.",
                matched.quantity,
                amount.max(1)
            ),
        }
    }

    fn words(&self, amount: u64) -> String {
        let (subject, held, node) = (self.subject(), self.held, &self.held.node);
        match held.reason {
            Some(reason) => {
                let retry = held.retry_after_ms.map(|ms| format!(" Retry in {}.", span(ms)));
                self.cause(reason, amount) + &retry.unwrap_or_default()
            }
            None if let Some(reason) = held.waived => {
                let policy = if self.active.limit.over == Over::Shadow {
                    "is only a shadow"
                } else {
                    "only degrades the answer"
                };
                format!("{} It passes, since the limit {policy}.", self.cause(reason, amount))
            }
            None if held.outcome == Expected::Queue => {
                let longest = span(self.active.limit.max_wait.millis_rounded_up());
                format!("{node} holds only {} of {subject}, and queues for up to {longest}.", self.holding())
            }
            None if held.emergency => {
                format!("{node} has no lease, and is spending the emergency allowance of {subject}.")
            }
            None if held.outcome == Expected::Borrow => {
                format!("{node} holds only {} of {subject}, and its peers have more.", self.holding())
            }
            None => format!("{node} holds {} of {subject}.", self.holding()),
        }
    }

    fn latest_refusal(&self) -> Option<&'a Refused> {
        self.matched.recent_refusals.iter().filter(|run| run.node == self.held.node).min_by_key(|run| run.last_ms_ago)
    }
}

impl Case<'_> {
    pub fn at(&self, member: &Member, report: Result<&Report, &String>) -> NodeVerdict {
        let (outcome, reason, verdict) = match report {
            Ok(report) => self.route(&member.identity.name, report),
            Err(why) => (Expected::Unknown, None, self.guess(member, why)),
        };
        NodeVerdict {
            node: member.identity.name.clone(),
            region: member.identity.region.clone(),
            outcome,
            reason,
            verdict,
        }
    }

    fn findings<'a>(&'a self, node: &'a str, footing: &'a Footing) -> impl Iterator<Item = Finding<'a>> {
        self.limits.iter().filter_map(move |(active, matched)| {
            Some(Finding { active, matched, held: matched.nodes.iter().find(|held| held.node == node)?, footing })
        })
    }

    /// A limit's `home`, or a drain, has a node pass requests on to another.
    fn route(&self, node: &str, report: &Report) -> (Expected, Option<Refusal>, String) {
        let refuse = |why: String| (Expected::Refuse, Some(Refusal::ShareUnreachable), why);
        let Some(decider) = &report.decider else {
            return refuse("The region that these limits name as their home has no member.".to_owned());
        };
        if decider == node {
            return self.judge(node, &report.footing);
        }
        let theirs = self.reports.iter().find(|(member, _)| member.identity.name == *decider);
        let forwards = format!("{node} leaves this request to {decider}");
        match theirs.and_then(|(_, theirs)| theirs.as_ref().ok()) {
            _ if !report.footing.reaches(decider) => refuse(format!("{forwards}, and cannot reach it.")),
            None => (Expected::Unknown, None, format!("{forwards}, which did not answer.")),
            Some(theirs) => {
                let (outcome, reason, _) = self.judge(decider, &theirs.footing);
                (outcome, reason, format!("{forwards}."))
            }
        }
    }

    fn judge(&self, node: &str, footing: &Footing) -> (Expected, Option<Refusal>, String) {
        let amount = self.asked.amount;
        let tightness = |finding: &Finding<'_>| {
            let Held { outcome, reason, waived, emergency, share, .. } = finding.held;
            (*outcome, *reason, *waived, *emergency, -share.balance as i64)
        };
        let Some(worst) = self.findings(node, footing).max_by_key(tightness) else {
            return match self.charter.reject_unmatched.contains(&self.asked.resource) {
                true => {
                    let words = "No limit applies, and the resource rejects such requests.";
                    (Expected::Refuse, Some(Refusal::NeverFits), words.to_owned())
                }
                false => (Expected::Allow, None, "No limit applies.".to_owned()),
            };
        };
        let refused = self.findings(node, footing).filter_map(|finding| Some((finding.latest_refusal()?, finding)));
        let words = match refused.min_by_key(|(run, _)| run.last_ms_ago) {
            None => worst.words(amount),
            Some((run, finding)) => {
                let is_at_limit = run.last_ms_ago <= JUST_NOW_MS && run.reason != Refusal::NeverFits;
                let why = match worst.held.reason {
                    None if is_at_limit => finding.cause(run.reason, amount),
                    _ => worst.words(amount),
                };
                let times = if run.count == 1 { "once".to_owned() } else { format!("{} times", run.count) };
                format!(
                    "{why} It has refused this key {times} ({}), last {} ago.",
                    run.reason.as_str(),
                    span(run.last_ms_ago)
                )
            }
        };
        (worst.held.outcome, worst.held.reason, words)
    }

    /// What the charter says that a silent member does.
    fn guess(&self, member: &Member, why: &str) -> String {
        let (name, percent) = (&member.identity.name, number(fraction(member.base) * 100.0));
        let named = |stops: bool| {
            let limits = self.limits.iter().filter(|(active, _)| (active.mode != Mode::Keep) == stops);
            Some(listed(&limits.map(|(_, matched)| matched.name.as_str()).collect::<Vec<_>>()))
                .filter(|names| !names.is_empty())
        };
        let mut words = format!("{} asked {name}, but {why}.", self.asker);
        if let Some(names) = named(false) {
            words += &format!(" If it is cut off, it serves only its own {percent}% of {names}, and refuses the rest.");
        }
        if let Some(names) = named(true) {
            words += &format!(" Once its lease ends, {names} refuses there with no_lease.");
        }
        words + " Its own admin port can tell more."
    }

    fn refused_just_now(&self, node: &str) -> bool {
        let mut runs = self.limits.iter().flat_map(|(_, matched)| &matched.recent_refusals);
        runs.any(|run| run.node == node && run.last_ms_ago <= JUST_NOW_MS)
    }

    pub fn summary(&self, nodes: &[NodeVerdict]) -> String {
        const CLAUSES: [&str; 5] = [
            "would refuse this request",
            "refused this key just now",
            "would queue this request",
            "did not answer",
            "would allow it",
        ];
        let clause_of = |node: &NodeVerdict| match node.outcome {
            Expected::Refuse => 0,
            Expected::Queue => 2,
            Expected::Unknown => 3,
            _ if self.refused_just_now(&node.node) => 1,
            _ => 4,
        };
        let clauses = CLAUSES.iter().enumerate().filter_map(|(place, clause)| {
            let names: Vec<&str> =
                nodes.iter().filter(|node| clause_of(node) == place).map(|node| &*node.node).collect();
            match names.len() {
                0 => None,
                count if count == nodes.len() && count > 1 => Some(format!("Every node {clause}")),
                _ => Some(format!("{} {clause}", listed(&names))),
            }
        });
        let summary = clauses.collect::<Vec<_>>().join("; ") + ".";
        match nodes.iter().all(|node| clause_of(node) >= 3) {
            true => summary.replace("would allow it", "would allow this request"),
            false => summary,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_numbers_and_spans_read_as_a_person_writes_them() {
        assert_eq!([&["a"][..], &["a", "b"], &["a", "b", "c"]].map(listed), ["a", "a and b", "a, b and c"]);
        assert_eq!([0.999, 0.29, 166.666, 2_000.9, -0.0].map(number), ["0.99", "0.29", "166.6", "2000", "0"]);
        assert_eq!([1_400, 11_200, 3_660_000, 200_000_000].map(span), ["1400 ms", "12 s", "61 min", "3 days"]);
    }
}
