//! The words that stories are told in.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};
use std::rc::Rc;

use quotamesh_protocol::catalog::LimitsFile;
use quotamesh_protocol::charter::{CatalogChange, Entry, Standing};
use quotamesh_protocol::limit::Limit;
use quotamesh_protocol::limiter::{Gift, Holding};
use quotamesh_protocol::mesh::Message;
use quotamesh_protocol::request::{Decision, Refusal};
use quotamesh_protocol::units::{Parts, Tokens, WHOLE};
use quotamesh_protocol::{Key, LimitId, Span};
use quotamesh_sim::checks::{RateChecker, Recovery, Total};
use quotamesh_sim::world::{Answer, Ask, Notice, Setup, World};
use quotamesh_sim::{Simulation, Workload};

pub const THIRD: Parts = WHOLE / 3;

/// 60 tokens and one more each second, so that each of three nodes has 20, and a third of one a second.
pub const KEEP: &str = "rate = '60/min'\non_partition = 'keep'";
pub const STOP: &str = "rate = '60/min'\non_partition = 'stop'";

const TENANTS: [&str; 3] = ["ann", "bob", "amy"];

/// Messages that were overheard, with their senders and receivers.
pub type Tape = Rc<RefCell<Vec<(usize, usize, Message)>>>;

/// Three nodes 100 ms apart, of which n0 leads, and a spare. The limit is `api`, counted per tenant.
pub struct Story {
    simulation: Simulation,
    /// The tenant that requests and questions are about.
    pub tenant: &'static str,
}

#[derive(Default)]
struct Answers(Vec<Answer>);

impl Workload for Answers {
    fn notice(&mut self, _: &mut World, notice: &Notice) {
        if let Notice::Answered(answer) = notice {
            self.0.push(answer.clone());
        }
    }
}

/// The limit `api` with these fields, and any limits that follow them.
pub fn limits(fields: &str) -> Vec<Limit> {
    let file = format!("[[limit]]\nname = 'api'\nresource = 'api'\nper = ['tenant']\n{fields}");
    LimitsFile::parse(&file).unwrap_or_else(|error| panic!("{error}")).limits
}

impl Story {
    pub fn of(fields: &str) -> Story {
        Story::with_nodes(3, fields)
    }

    pub fn with_nodes(founders: usize, fields: &str) -> Story {
        Story::set_up(Setup::new(founders, 1, limits(fields)))
    }

    pub fn set_up(setup: Setup) -> Story {
        let setup = Setup { trace: true, ..setup };
        let workloads: Vec<Box<dyn Workload>> =
            vec![Box::new(RateChecker::new(&TENANTS)), Box::new(Answers::default())];
        let mut story = Story { simulation: Simulation::new(setup, workloads), tenant: TENANTS[0] };
        story.settle();
        story.wait(3.0);
        story
    }

    pub fn wait(&mut self, seconds: f64) {
        self.simulation.run_for(Span((seconds * 1e6).round() as u64)).unwrap_or_else(|failure| panic!("{failure}"));
    }

    /// Gives the seconds that it took, which must be under a minute.
    #[track_caller]
    pub fn wait_until(&mut self, is_so: impl Fn(&Story) -> bool) -> f64 {
        for hundredths in 0..6_000 {
            if is_so(self) {
                return f64::from(hundredths) / 100.0;
            }
            self.wait(0.01);
        }
        panic!("it has not happened after a minute");
    }

    /// Waits until every member is ready and in good standing, and every change is complete.
    #[track_caller]
    pub fn settle(&mut self) {
        self.wait_until(|story| Recovery::unsettled(story).is_none());
    }

    pub fn answer_to(&mut self, ticket: u64) -> Decision {
        loop {
            self.wait(0.0);
            let answers = &self.simulation.workload::<Answers>().unwrap().0;
            if let Some(answer) = answers.iter().rfind(|answer| answer.ticket == ticket) {
                return answer.outcome.clone().unwrap();
            }
            assert!(self.oldest_unanswered().is_some(), "the node went down without answering");
            self.wait(0.001);
        }
    }

    pub fn decide(&mut self, node: usize, ask: Ask) -> Decision {
        let ticket = self.check(node, ask).expect("the node is running");
        self.answer_to(ticket)
    }

    /// Asks, and waits for a loan if need be.
    pub fn admits(&mut self, node: usize, amount: u64) -> bool {
        self.decide(node, Ask::new("api", self.tenant, amount)).is_allowed()
    }

    /// Asks without waiting.
    pub fn refusal(&mut self, node: usize, amount: u64) -> Option<Refusal> {
        self.decide(node, Ask { max_wait: Some(Span::ZERO), ..Ask::new("api", self.tenant, amount) }).refusal
    }

    /// Takes tokens until the node has none to hand, and gives their number.
    pub fn empty(&mut self, node: usize) -> u64 {
        let shown = self.holding(node).balance.floor();
        let at_once = if shown > 0 && self.refusal(node, shown).is_none() { shown } else { 0 };
        at_once + (0..1_000).take_while(|_| self.refusal(node, 1).is_none()).count() as u64
    }

    /// Empties these nodes four times a second, and gives what they admitted.
    pub fn press(&mut self, nodes: &[usize], seconds: u32) -> u64 {
        let round = |_| {
            self.wait(0.25);
            nodes.iter().map(|node| self.empty(*node)).sum::<u64>()
        };
        (0..4 * seconds).map(round).sum()
    }

    fn counter(&self) -> (LimitId, Key) {
        (self.log.charter().limit("api").unwrap().id, Key::of([self.tenant]))
    }

    pub fn holding(&self, node: usize) -> Holding {
        let (limit, key) = self.counter();
        self.hosts[node].mesh().unwrap().limiter().holding(self.now(node), limit, &key).unwrap()
    }

    pub fn tokens(&self, node: usize) -> f64 {
        self.holding(node).balance.approximately()
    }

    pub fn total(&self) -> Total {
        let (limit, key) = self.counter();
        Total::of(self, limit, &key)
    }

    /// Waits until the whole rate and the whole burst can be used.
    #[track_caller]
    pub fn wait_for_the_whole_limit(&mut self) -> f64 {
        self.wait_until(|story| (story.total().rate, story.total().capacity) == (WHOLE.into(), WHOLE.into()))
    }

    /// Lends or returns that much of the rate and of the burst, with all the tokens that fit.
    pub fn offer(&mut self, from: usize, to: usize, parts: Parts) {
        let ((limit, key), to) = (self.counter(), self.hosts[to].id);
        let gift = Gift { rate: parts, capacity: parts, tokens: Tokens::whole(1_000_000) };
        self.with_mesh(from, |mesh, now| mesh.offer(now, limit, &key, to, gift)).unwrap();
    }

    /// Lends all of a node's share. The nodes' reports are lost from now on, so that they leave the loan where it is.
    pub fn lend_all(&mut self, from: usize, to: usize) {
        self.network.drops_reports = true;
        self.offer(from, to, WHOLE);
        self.wait(0.2);
        assert!(self.holding(from).rate == 0 && self.holding(to).loans.iter().any(|loan| !loan.lent));
    }

    pub fn standing(&self, node: usize) -> &Standing {
        &self.log.charter().members[&self.hosts[node].id].standing
    }

    pub fn is_reclaimed(&self, node: usize) -> bool {
        *self.standing(node) == Standing::Reclaimed
    }

    /// Takes the chosen messages off the network, until another trap is set.
    pub fn trap(&mut self, is_chosen: impl FnMut(usize, usize, &Message) -> bool + 'static) {
        self.network.trap = Some(Box::new(is_chosen));
    }

    /// Removes the trap, and delivers what it caught.
    pub fn release(&mut self) {
        self.network.trap = None;
        for (from, to, message) in std::mem::take(&mut self.network.trapped) {
            self.deliver(from, to, message);
        }
        self.wait(0.0);
    }

    /// Copies every message from now on, until a trap is set.
    pub fn record(&mut self) -> Tape {
        let tape = Tape::default();
        let recorder = tape.clone();
        self.trap(move |from, to, message| {
            recorder.borrow_mut().push((from, to, message.clone()));
            false
        });
        tape
    }

    /// Delivers the recorded messages again, whatever the state of the links.
    pub fn play(&mut self, tape: &Tape) {
        let messages = tape.borrow().clone();
        messages.into_iter().for_each(|(from, to, message)| self.deliver(from, to, message));
        self.wait(0.0);
    }

    /// Waits until the entry is committed, which may be before any node applies it.
    pub fn commit(&mut self, entry: Entry) {
        self.wait_until(|story| story.log.leader().is_some());
        assert!(self.submit(entry));
        self.wait_until(|story| story.log.uncommitted().next().is_none());
    }

    pub fn change(&mut self, fields: &str) {
        let base_version = self.log.charter().version;
        self.commit(Entry::Catalog(CatalogChange { base_version, put: limits(fields), ..CatalogChange::default() }));
        assert_eq!(self.log.charter().version, base_version + 1);
    }

    pub fn join(&mut self, node: usize) {
        self.start(node);
        self.commit(Entry::Join(self.identity(node)));
    }

    pub fn restart_cleanly(&mut self, node: usize) {
        self.stop(node);
        self.wait_until(|story| story.hosts[node].mesh().is_none());
        self.start_again(node);
    }

    /// Starts a node, and waits only until it can judge requests.
    pub fn start_again(&mut self, node: usize) {
        self.start(node);
        self.wait(0.01);
    }
}

impl Deref for Story {
    type Target = World;
    fn deref(&self) -> &World {
        &self.simulation.world
    }
}

impl DerefMut for Story {
    fn deref_mut(&mut self) -> &mut World {
        &mut self.simulation.world
    }
}

/// Every story ends with the checkers' verdict, and one that fails prints its trace.
impl Drop for Story {
    fn drop(&mut self) {
        let verdict = self.simulation.verdict();
        if verdict.is_err() || std::thread::panicking() {
            self.simulation
                .take_trace()
                .iter()
                .for_each(|(at, line)| println!("{:10.6} {line}", Span(at.0).as_secs_f64()));
        }
        match verdict {
            Err(failure) if !std::thread::panicking() => panic!("{failure}"),
            verdict => println!("the checkers' verdict: {verdict:?}"),
        }
    }
}
