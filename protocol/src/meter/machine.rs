//! The meter's steps.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::billing::{Billing, Sweep};
use super::decisions::Sampler;
use super::index::{Checkpoint, Fields, Index, Section};
use super::intake::Intake;
use super::keys::{Shelf, Staged};
use super::log::{Body, Logs};
use super::peers::Peers;
use super::reconcile::Reconciler;
use super::retention::Retention;
use super::table::{Eraser, Pen};
use super::{
    Alert, Audit, Config, Context, Event, Ingested, Message, NotStored, Output, Reconcile, Report, Round, View,
};
use crate::codec::DecodeError;
use crate::disk::Disk;
use crate::journal::{Journal, Position};
use crate::{Epoch, NodeId, Now, Time};

/// Statements and alerts in one block.
const BILLING_RECORDS: usize = 32;

/// One thread drives it: any `handle_*`, then [`poll`](Self::poll), and `poll` again at the
/// [`deadline`](Self::deadline) or when woken. After a poll it may offer a [`view`](Self::view).
///
/// It works in steps. All that a step writes is one batch, and nothing is answered, sent or read
/// until that batch is durable. So the disk always shows what the meter believes.
pub struct Meter {
    config: Config,
    journal: Arc<Journal>,
    wake: Arc<dyn Fn() + Send + Sync>,
    logs: Logs,
    index: Index,
    peers: Peers,
    intake: Intake,
    sweep: Sweep,
    sampler: Sampler,
    reconciler: Option<Reconciler>,
    manifest: Manifest,
    stored_manifest: Manifest,
    staged: Staged,
    /// What must be durable before anything more happens.
    barrier: Option<Position>,
    is_busy: bool,
    next_tick: Time,
    is_seal_due: bool,
    /// The inbox is being emptied up to this slot.
    sealing: Option<u64>,
    /// Refunds that were made before this round are in the log once this node has completed it.
    refunds_after: Round,
    is_refund_due: bool,
    /// While this node leads: its epoch, and the first round that it began in it.
    tenure: Option<(Epoch, Round)>,
    delivered: Vec<Alert>,
    eraser: Eraser,
    halt: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Manifest {
    /// The node for which the index was built.
    owner: NodeId,
    checkpoint: Checkpoint,
    retention: Retention,
    next_run: u64,
}

/// A view of the fields that it needs, which leaves the others free to change.
macro_rules! view {
    ($meter:ident, $cx:ident) => {
        View::new($cx, &$meter.config, &$meter.logs, &$meter.index, &$meter.peers)
    };
}

impl Meter {
    /// `wake` asks for a poll, from any thread.
    pub fn open(
        config: Config,
        disk: &dyn Disk,
        journal: Arc<Journal>,
        now: Now,
        wake: Arc<dyn Fn() + Send + Sync>,
    ) -> Result<Meter, DecodeError> {
        let stored_manifest: Manifest = disk.read(&Shelf::Manifest.key(&[]))?.unwrap_or_default();
        // A backup is restored under a new id, which has a ledger of its own, so the index is built again.
        let manifest = match stored_manifest {
            manifest if manifest.owner == config.id => manifest,
            manifest => Manifest { owner: config.id, checkpoint: Checkpoint::default(), ..manifest },
        };
        let mut peers = Peers::new(config.id, config.interval, journal.end(), now.time);
        // No round is sent until this write is durable, so the next life's rounds come after all of this one's.
        let mut staged = Staged::default();
        staged.put(Shelf::Manifest.key(&[]), &manifest);
        Ok(Meter {
            logs: Logs::open(disk)?,
            index: Index::open(config.id, disk, &manifest.checkpoint),
            refunds_after: peers.begin_round(now.time, true),
            peers,
            config,
            journal,
            wake,
            intake: Intake::default(),
            sweep: Sweep::default(),
            sampler: Sampler::default(),
            reconciler: None,
            eraser: Eraser::new(manifest.next_run),
            stored_manifest: manifest.clone(),
            manifest,
            staged,
            barrier: None,
            is_busy: true,
            next_tick: now.time,
            is_seal_due: true,
            sealing: None,
            is_refund_due: false,
            tenure: None,
            delivered: Vec::new(),
            halt: None,
        })
    }

    /// Stores all of the batch or none of it.
    pub fn handle_events(
        &mut self,
        events: Vec<Event>,
        reply: impl FnOnce(Result<Ingested, NotStored>) + Send + 'static,
    ) {
        if self.journal.is_backlogged() {
            return reply(Err(NotStored::Busy));
        }
        self.intake.enqueue(events, Box::new(reply));
        self.is_busy = true;
    }

    pub fn handle_message(&mut self, now: Now, from: NodeId, message: Message) {
        self.is_busy = true;
        if let Err(log) = self.peers.handle(now.time, &self.logs, from, message) {
            self.halt = Some(format!(
                "the node {from} holds more of this node's {:?} log than this node does, so this data directory has \
                 gone back in time or been changed; retire this member and start the node with an empty directory",
                log.stream
            ));
        }
    }

    pub fn handle_leader(&mut self, now: Now, leader: Option<NodeId>, epoch: Epoch) {
        self.peers.epoch = self.peers.epoch.max(epoch);
        if leader != Some(self.config.id) {
            self.tenure = None;
        } else if self.tenure.is_none_or(|(held, _)| held != epoch) {
            self.tenure = Some((epoch, self.begin_round(now)));
        }
    }

    /// A webhook has taken this alert.
    pub fn handle_delivered(&mut self, alert: Alert) {
        self.delivered.push(alert);
        self.is_busy = true;
    }

    /// Returns false, and does nothing, if one is under way.
    pub fn handle_reconcile(&mut self, request: Reconcile, reply: impl FnOnce(Report) + Send + 'static) -> bool {
        let is_free = self.reconciler.is_none();
        self.reconciler.get_or_insert_with(|| Reconciler::new(request, Box::new(reply)));
        self.is_busy = true;
        is_free
    }

    /// Asks every member, this one too, for all that it has acknowledged. [`View::missing`] shows who has yet to answer.
    pub fn begin_round(&mut self, now: Now) -> Round {
        self.is_busy = true;
        self.peers.begin_round(now.time, true)
    }

    /// Has the next step write down the counts of decisions.
    pub fn sample_decisions(&mut self) {
        (self.sampler.is_asked, self.is_busy) = (true, true);
    }

    /// `None` while it waits for the disk, which ends in a wake.
    pub fn deadline(&self) -> Option<Time> {
        self.barrier.is_none().then_some(if self.is_busy { Time::default() } else { self.next_tick })
    }

    /// `None` while it waits for the disk, has an input to write down, or reads the log again after a restart.
    pub fn view<'a>(&'a self, cx: Context<'a>) -> Option<View<'a>> {
        let has_input = !self.delivered.is_empty() || self.sampler.is_asked;
        (self.is_settled() && !has_input).then(|| view!(self, cx))
    }

    fn is_settled(&self) -> bool {
        self.barrier.is_none() && self.index.is_current(&self.logs)
    }

    pub fn poll(&mut self, cx: Context<'_>) -> Vec<Output> {
        if let Some(reason) = &self.halt {
            self.barrier = Some(Position::MAX);
            return vec![Output::Halt(reason.clone())];
        }
        if self.barrier.is_none() && (std::mem::take(&mut self.is_busy) || cx.now.time >= self.next_tick) {
            self.step(cx);
            if let Some(position) = self.barrier {
                let wake = self.wake.clone();
                self.journal.after(position, move || wake());
            }
        }
        if self.barrier.take_if(|position| *position <= self.journal.durable()).is_some() {
            self.is_busy = true;
        }
        if !self.is_settled() {
            return Vec::new();
        }
        self.intake.answers.drain(..).for_each(|(reply, ingested)| reply(Ok(ingested)));
        if let Some(reconciler) = self.reconciler.take_if(|reconciler| reconciler.is_done()) {
            reconciler.answer();
        }
        let members: Vec<NodeId> = cx.charter.present().map(|member| member.identity.id).collect();
        let sends = self.peers.poll(cx.now.time, cx.disk, &self.logs, &members);
        self.is_busy |= self.reconciler.as_ref().is_some_and(|reconciler| !reconciler.is_waiting(&view!(self, cx)));
        sends.into_iter().map(|(to, content)| Output::Send { to, message: Message(content) }).collect()
    }

    #[cfg(test)]
    pub(super) fn index_mut(&mut self) -> &mut Index {
        &mut self.index
    }

    fn step(&mut self, cx: Context<'_>) {
        let mut must_save = false;
        if self.index.is_current(&self.logs) {
            if cx.now.time >= self.next_tick {
                self.next_tick = cx.now.time + self.config.interval;
                (self.is_seal_due, self.is_refund_due) = (true, true);
                self.peers.begin_round(cx.now.time, false);
            }
            must_save = self.reconcile(cx);
            self.refund(cx);
            self.copy_blocks(cx);
            self.seal(cx);
            let posted = self.intake.take_posted(view!(self, cx), self.manifest.retention.floor_ms);
            self.append(cx, posted, Vec::new(), Vec::new());
            self.bill(cx);
            self.sampler.sample(cx, &self.config, &mut self.staged);
            self.is_busy |= !self.intake.is_idle();
        } else {
            self.index.catch_up(cx.disk, &self.logs, self.config.slice() * 4);
            self.is_busy = true;
        }
        self.maintain(cx, must_save);
        if self.logs.end_step(&mut self.staged).iter().any(|log| log.writer == self.config.id) {
            self.peers.announce();
        }
        let staged = std::mem::take(&mut self.staged);
        if !staged.is_empty() {
            self.barrier = Some(self.journal.append(|writes| writes.append(&staged)));
        }
    }

    /// Adds to this node's logs, and to the index.
    fn append(&mut self, cx: Context<'_>, events: Vec<Event>, billing: Vec<Billing>, audits: Vec<Audit>) {
        let (until_ms, mut bodies, mut room) = (self.config.until_ms(cx.now.wall_ms), Vec::new(), 0);
        for event in events {
            if room == 0 {
                room = self.config.block_bytes();
                bodies.push(Body::Events { until_ms, events: Vec::new() });
            }
            room = room.saturating_sub(event.size());
            if let Some(Body::Events { events, .. }) = bodies.last_mut() {
                events.push(event);
            }
        }
        bodies.extend(billing.chunks(BILLING_RECORDS).map(|records| Body::Billing(records.to_vec())));
        bodies.extend(audits.into_iter().map(|audit| Body::Audit(audit.bounded())));
        bodies.into_iter().for_each(|body| self.logs.append(&mut self.staged, self.config.id, cx.now.wall_ms, body));
        self.index.catch_up(cx.disk, &self.logs, usize::MAX);
    }

    fn copy_blocks(&mut self, cx: Context<'_>) {
        for (log, blocks) in std::mem::take(&mut self.peers.received) {
            if blocks.into_iter().all(|block| self.logs.extend(&mut self.staged, log, block)) {
                self.peers.fetched(log);
            }
        }
        self.index.catch_up(cx.disk, &self.logs, usize::MAX);
    }

    /// Closes the inbox in one step, and empties it in the next, when the disk shows all of it.
    fn seal(&mut self, cx: Context<'_>) {
        if let Some(upto) = self.sealing {
            let (events, audits) = self.intake.take_recorded(view!(self, cx), &mut self.staged, upto);
            self.append(cx, events, Vec::new(), audits);
        } else if std::mem::take(&mut self.is_seal_due) || self.peers.is_seal_urgent() {
            self.peers.begin_seal(cx.now.wall_ms, cx.charter.fenced.len());
            let position = self.journal.append(|_| self.sealing = Some(cx.ledger.recorder().close()));
            self.barrier = (self.sealing != Some(self.intake.sealed)).then_some(position);
        }
        if self.sealing.take_if(|upto| *upto == self.intake.sealed).is_some() {
            self.peers.end_seal();
        }
        self.is_busy |= self.sealing.is_some() || self.is_seal_due || self.peers.is_seal_urgent();
    }

    /// What is owed is the duplicates in the log less the refunds in it, so none is made twice or forgotten.
    fn refund(&mut self, cx: Context<'_>) {
        let is_sealed = self.peers.complete(self.config.id).is_some_and(|sealed| sealed.round >= self.refunds_after);
        if !is_sealed || !std::mem::take(&mut self.is_refund_due) {
            return;
        }
        let owed = view!(self, cx).sums(&Section::Refunds.path(), &[]).filter(|(_, owed)| owed.0 > 0);
        let refunds: Vec<Event> =
            owed.filter_map(|(key, _)| Fields::of(&key).record()).take(self.config.slice()).collect();
        for refund in &refunds {
            cx.ledger.amend(cx.now, &refund.counters, refund.amount, &mut |writes| {
                cx.ledger.recorder().record(writes, refund.clone());
            });
        }
        if !refunds.is_empty() {
            self.refunds_after = self.peers.begin_round(cx.now.time, false);
        }
    }

    /// A leader closes windows only once every member has answered a round of its tenure without knowing of a
    /// later epoch. Its predecessor is one of them, has stopped, and has shown all the statements that it wrote.
    fn bill(&mut self, cx: Context<'_>) {
        let (mut records, mut audits) = (Vec::new(), Vec::new());
        self.sweep.expect(std::mem::replace(&mut self.index.first_end_ms, i64::MAX), &self.config);
        if let Some((epoch, round)) = self.tenure.filter(|(epoch, _)| *epoch == self.peers.epoch) {
            let view = view!(self, cx);
            let may_close = cx.charter.epoch == epoch && view.missing(round).is_empty();
            (records, audits) = self.sweep.advance(&view, view.complete_ms().filter(|_| may_close));
            self.is_busy |= self.sweep.is_under_way();
        }
        records.extend(self.delivered.drain(..).map(Billing::Delivered));
        self.append(cx, Vec::new(), records, audits);
    }

    /// Says whether the index was replaced.
    fn reconcile(&mut self, cx: Context<'_>) -> bool {
        let Some(mut reconciler) = self.reconciler.take() else { return false };
        if reconciler.needs_round() {
            reconciler.wait_for(self.begin_round(cx.now));
        }
        reconciler.advance(view!(self, cx), cx.ledger);
        let (rebuilt, events, audits) = reconciler.take_fixes();
        let is_replaced = rebuilt.map(|index| self.index = index).is_some();
        self.reconciler = Some(reconciler);
        self.append(cx, events, Vec::new(), audits);
        is_replaced
    }

    /// Comes last in a step, since it leaves the index unreadable until the step is durable.
    fn maintain(&mut self, cx: Context<'_>, must_save: bool) {
        let (view, slice, is_current) = (view!(self, cx), self.config.slice(), self.index.is_current(&self.logs));
        let Manifest { retention, next_run, checkpoint, .. } = &mut self.manifest;
        // A replay must find each block as it was when the replay began.
        if is_current && self.reconciler.is_none() {
            self.is_busy |= retention.advance(&view, &mut self.staged);
        }
        let save = must_save || self.index.unsaved_bytes() >= self.config.buffer_bytes || retention.is_stale(&view);
        if save {
            retention.checkpointed(&view);
        }
        let replay = self.reconciler.as_mut().and_then(Reconciler::replay);
        // At rest the slices are short, so that a query never waits long behind one.
        let must_keep_up = self.logs.has_grown() || !is_current || replay.is_some();
        let in_use = replay.as_deref().into_iter().chain([&self.index]).flat_map(Index::runs_in_use).collect();
        let most = if must_keep_up { slice } else { slice.div_ceil(16) };
        self.is_busy |= self.eraser.advance(cx.disk, &mut self.staged, in_use, *next_run, most);
        let horizon_ms = if is_current { retention.forget_ms } else { i64::MIN };
        let mut pen = Pen { staged: &mut self.staged, next_run, horizon_ms, slice, must_keep_up };
        self.is_busy |= self.index.maintain(cx.disk, &mut pen, save);
        if let Some(replay) = replay {
            let save = replay.unsaved_bytes() >= self.config.buffer_bytes;
            self.is_busy |= replay.maintain(cx.disk, &mut Pen { horizon_ms: i64::MIN, ..pen }, save);
        }
        *checkpoint = self.index.checkpoint();
        if self.manifest != self.stored_manifest {
            self.staged.put(Shelf::Manifest.key(&[]), &self.manifest);
            self.stored_manifest = self.manifest.clone();
        }
    }
}
