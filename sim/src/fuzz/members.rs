//! The operator who adds nodes, drains them, and retires those that are destroyed.

use fastrand::Rng;
use quotamesh_protocol::Span;
use quotamesh_protocol::charter::Entry;

use super::Dice;
use crate::Workload;
use crate::world::{Notice, World};

const LOOK_EVERY: Span = Span::from_millis(700);

pub(super) struct Members {
    random: Rng,
    /// The chances, at each look, of beginning each change.
    joins: f32,
    drains: f32,
    losses: f32,
}

impl Members {
    pub fn new(mut random: Rng) -> Members {
        let joins = random.pick(&[0.03, 0.1]);
        let (drains, losses) = (random.pick(&[0.0, 0.0, 0.0, 0.02]), random.pick(&[0.0, 0.0, 0.0, 0.02]));
        Members { random, joins, drains, losses }
    }

    /// The entry that a change already begun at this node still needs.
    fn needed(world: &World, node: usize) -> Option<Entry> {
        let host = &world.hosts[node];
        match (world.is_member(node), host.destroyed) {
            (true, true) => Some(Entry::Retire { node: host.id, wall_ms: world.now(node).wall_ms }),
            (false, false) if host.life > 0 => Some(Entry::Join(world.identity(node))),
            _ => None,
        }
    }

    fn has_lost_one(world: &World) -> bool {
        world.places().any(|node| world.hosts[node].destroyed && world.is_member(node))
    }

    /// Whether the mesh could go on without the node: it needs a majority, and a member that stays.
    fn can_spare(world: &World, node: usize) -> bool {
        let charter = world.log.charter();
        let is_sound = |other: usize| other != node && !world.hosts[other].destroyed;
        let stays = |other: usize| world.is_member(other) && !charter.members[&world.hosts[other].id].draining;
        let voters = world.log.voters();
        world.is_member(node)
            && !Members::has_lost_one(world)
            && world.log.uncommitted().all(|entry| !matches!(entry, Entry::Drain(_) | Entry::Retire { .. }))
            && world.places().any(|other| is_sound(other) && stays(other))
            && voters.iter().filter(|voter| is_sound(**voter)).count() > voters.len() / 2
    }

    fn begin_a_change(&mut self, world: &mut World) {
        let node = self.random.usize(world.places());
        let spare = world.places().skip(world.setup().founders).find(|spare| world.hosts[*spare].life == 0);
        if let Some(spare) = spare.filter(|_| self.random.chance(self.joins)) {
            world.start(spare);
        } else if self.random.chance(self.drains) && world.is_member(node) {
            // A drain must not leave the limit to a node that is about to be retired.
            if world.places().all(|other| Members::needed(world, other).is_none()) {
                world.submit(Entry::Drain(world.hosts[node].id));
            }
        } else if self.random.chance(self.losses) && Members::can_spare(world, node) {
            world.destroy(node);
        }
    }

    fn look(&mut self, world: &mut World) {
        for node in world.places() {
            let id = world.hosts[node].id;
            // Its vote may be needed to retire one that is destroyed.
            let is_drained =
                world.is_member(node) && world.log.charter().is_drained(id) && !Members::has_lost_one(world);
            let retirement = is_drained.then(|| Entry::Retire { node: id, wall_ms: world.now(node).wall_ms });
            if let Some(entry) = Members::needed(world, node).or(retirement)
                && world.log.uncommitted().next().is_none()
            {
                world.submit(entry);
            }
        }
        if !world.is_calm() {
            self.begin_a_change(world);
        }
    }
}

impl Workload for Members {
    fn notice(&mut self, world: &mut World, notice: &Notice) {
        match notice {
            Notice::Began => world.set_timer(LOOK_EVERY, 0),
            Notice::Timer(_) => {
                self.look(world);
                world.set_timer(LOOK_EVERY, 0);
            }
            // A drained node runs until its retirement is logged, since its vote may be needed for that.
            Notice::Committed(_) => {
                for node in world.places() {
                    if world.log.charter().fenced.contains(&world.hosts[node].id) && !world.hosts[node].destroyed {
                        world.destroy(node);
                    }
                }
            }
            _ => {}
        }
    }

    fn unrecovered(&mut self, world: &mut World) -> Option<String> {
        world.places().find_map(|node| Members::needed(world, node)).map(|entry| format!("{entry:?} is not logged"))
    }
}
