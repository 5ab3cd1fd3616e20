//! Reading the meter between two of its steps.

use std::iter::Peekable;

use super::index::{Index, Path, Sum};
use super::log::Logs;
use super::peers::{Peers, Round};
use super::table::Bytes;
use super::{Config, Context};
use crate::Now;
use crate::charter::{Charter, Member};
use crate::disk::Disk;

pub(super) type Sums<'a> = Peekable<Box<dyn Iterator<Item = (Bytes, Sum)> + 'a>>;

/// Every method does a bounded amount of work.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub now: Now,
    pub charter: &'a Charter,
    pub(super) disk: &'a dyn Disk,
    pub(super) config: &'a Config,
    pub(super) logs: &'a Logs,
    pub(super) index: &'a Index,
    pub(super) peers: &'a Peers,
}

impl<'a> View<'a> {
    pub(super) fn new(cx: Context<'a>, config: &'a Config, logs: &'a Logs, index: &'a Index, peers: &'a Peers) -> Self {
        View { now: cx.now, charter: cx.charter, disk: cx.disk, config, logs, index, peers }
    }

    /// The members that may have acknowledged, before `round` began, an event which is not here.
    pub fn missing(&self, round: Round) -> Vec<&'a Member> {
        let is_behind = |member: &&Member| self.peers.complete(member.identity.id).is_none_or(|at| at.round < round);
        self.charter.present().filter(is_behind).collect()
    }

    /// Whether waiting for `round` could shorten [`missing`](Self::missing).
    pub fn is_worth_waiting(&self, round: Round) -> bool {
        self.missing(round).iter().any(|member| !self.peers.is_silent(self.now.time, member.identity.id))
    }

    /// A round that a healthy mesh has completed without being asked.
    pub fn recent_round(&self) -> Round {
        self.peers.round_before(self.now.time, self.config.interval.scaled(4, 1))
    }

    /// No member holds an event from before this time, by its own clock, that is not here. A retired node's
    /// last blocks may have reached only one member, so an answer from before the retirement does not show that.
    pub fn complete_ms(&self) -> Option<i64> {
        let sealed = |member: &Member| {
            self.peers.complete(member.identity.id).filter(|at| at.fenced >= self.charter.fenced.len())
        };
        self.charter.present().map(|member| Some(sealed(member)?.wall_ms)).min()?
    }

    pub(super) fn name_of(&self, node: crate::NodeId) -> String {
        self.charter.name_of(node)
    }

    pub(super) fn sums(&self, prefix: &Path, from: &[u8]) -> Sums<'a> {
        self.index.sums.under(self.disk, &prefix.0, from)
    }

    pub(super) fn sum(&self, path: &Path) -> Sum {
        self.index.sums.get(self.disk, &path.0)
    }
}
