//! The states of a reservation, and what it holds in each.

use super::{Action, Amounts, Failed, Hold, Line, Reservation, State, validate_id, validate_ttl};
use crate::limit::Kind;
use crate::request::{Invalid, MAX_CHARGES};
use crate::units::MAX_AMOUNT;

impl Action {
    /// Refuses what no reservation could take, before any node is asked.
    pub(super) fn validate(&self) -> Result<(), Invalid> {
        match self {
            Action::Read | Action::Cancel | Action::Extend(None) => Ok(()),
            Action::Extend(Some(ttl)) => validate_ttl(*ttl),
            Action::Commit { amounts, .. } => amounts.validate(),
            Action::Release { amounts, request_id: Some(id) } => validate_id(id).and(amounts.validate()),
            Action::Release { amounts: Amounts::All, .. } => Ok(()),
            Action::Release { .. } => {
                Err(Invalid::field("request_id", "a partial release needs its own, so that a retry frees nothing more"))
            }
        }
    }
}

impl Amounts {
    fn field(&self) -> &'static str {
        if matches!(self, Amounts::Each(_)) { "amounts" } else { "amount" }
    }

    fn validate(&self) -> Result<(), Invalid> {
        let largest = match self {
            Amounts::All => 0,
            Amounts::One(amount) => *amount,
            Amounts::Each(each) if !(1..=MAX_CHARGES).contains(&each.len()) => {
                return Err(Invalid::field("amounts", format!("name 1 to {MAX_CHARGES} resources")));
            }
            Amounts::Each(each) => each.iter().map(|(_, amount)| *amount).max().unwrap_or(0),
        };
        match largest <= MAX_AMOUNT {
            true => Ok(()),
            false => Err(Invalid::field(self.field(), format!("an amount is at most {MAX_AMOUNT}"))),
        }
    }

    /// The amount given for each line, among those that the action can mean.
    fn by_line(&self, lines: &[Line], is_meant: impl Fn(usize) -> bool) -> Result<Vec<Option<u64>>, Invalid> {
        let mut given = vec![None; lines.len()];
        let meant: Vec<usize> = (0..lines.len()).filter(|place| is_meant(*place)).collect();
        let names = || meant.iter().map(|place| format!("{:?}", lines[*place].resource)).collect::<Vec<_>>().join(", ");
        match (self, &meant[..]) {
            (Amounts::All, _) => {}
            (Amounts::One(amount), &[only]) => given[only] = Some(*amount),
            (Amounts::One(_), _) => return Err(Invalid::field("amount", format!("give `amounts` for {}", names()))),
            (Amounts::Each(each), _) => {
                for (resource, amount) in each {
                    let stray = || Invalid::field("amounts", format!("{resource:?} is not one of {}", names()));
                    given[*meant.iter().find(|at| lines[**at].resource == *resource).ok_or_else(stray)?] =
                        Some(*amount);
                }
            }
        }
        Ok(given)
    }
}

fn is_allocated(holds: &[Hold], line: usize) -> bool {
    holds.iter().any(|hold| usize::from(hold.line) == line && hold.kind == Kind::Allocation)
}

impl Reservation {
    /// What it has of a hold's counter: as an estimate, and settled.
    pub(super) fn share_of(&self, hold: &Hold) -> (u64, u64) {
        let Some(line) = self.lines.get(usize::from(hold.line)) else { return (0, 0) };
        match (self.state, hold.kind) {
            (State::Open, _) => (line.reserved, 0),
            (_, Kind::Budget) => (0, line.committed.unwrap_or(0)),
            (_, Kind::Allocation) => (0, line.held),
            (_, Kind::Rate | Kind::Concurrent) => (0, 0),
        }
    }

    pub(super) fn is_committed(&self) -> bool {
        self.lines.iter().any(|line| line.committed.is_some())
    }

    fn contradicts(&self, verb: &str) -> Failed {
        Failed::Conflict(format!("the reservation is {}, so it cannot be {verb}", self.state.as_str()))
    }

    /// Takes the step, which a repeat leaves as it is. The caller keeps the deadline.
    pub(super) fn apply(&mut self, action: &Action, holds: &[Hold]) -> Result<(), Failed> {
        match (action, self.state) {
            (Action::Read, _) | (Action::Cancel, State::Cancelled | State::Expired) => {}
            (Action::Cancel, State::Open) => self.state = State::Cancelled,
            (Action::Cancel, _) => return Err(self.contradicts("cancelled")),
            (Action::Extend(ttl), State::Open) => self.ttl = ttl.unwrap_or(self.ttl),
            (Action::Extend(_), _) => return Err(self.contradicts("extended")),
            (Action::Commit { amounts, .. }, _) => self.commit(amounts, holds)?,
            (Action::Release { amounts, .. }, _) => self.release(amounts, holds)?,
        }
        Ok(())
    }

    fn commit(&mut self, amounts: &Amounts, holds: &[Hold]) -> Result<(), Failed> {
        let given = amounts.by_line(&self.lines, |_| true)?;
        if self.is_committed() {
            let differs = |(line, given): &(&Line, Option<u64>)| given.is_some() && *given != line.committed;
            let Some((line, _)) = self.lines.iter().zip(given).find(differs) else { return Ok(()) };
            let (amount, resource) = (line.committed.unwrap_or(0), &line.resource);
            return Err(Failed::Conflict(format!(
                "the reservation is already committed, with {amount} of {resource:?}"
            )));
        }
        if !matches!(self.state, State::Open | State::Expired) {
            return Err(self.contradicts("committed"));
        }
        for (place, (line, given)) in self.lines.iter_mut().zip(given).enumerate() {
            let amount = *line.committed.insert(given.unwrap_or(line.reserved));
            line.held = if is_allocated(holds, place) { amount } else { 0 };
        }
        self.state = State::Committed;
        Ok(())
    }

    fn release(&mut self, amounts: &Amounts, holds: &[Hold]) -> Result<(), Failed> {
        let is_open = self.state == State::Open;
        if !holds.iter().any(|hold| hold.kind == Kind::Allocation) {
            return Err(Failed::Conflict("only an allocation is released; commit or cancel this reservation".into()));
        } else if matches!(self.state, State::Cancelled | State::Expired) {
            return Err(self.contradicts("released"));
        } else if is_open && holds.iter().any(|hold| matches!(hold.kind, Kind::Budget | Kind::Concurrent)) {
            return Err(Failed::Conflict("it holds more than an allocation, so commit or cancel it first".into()));
        }
        let given = amounts.by_line(&self.lines, |place| is_allocated(holds, place))?;
        let mut holds_any = false;
        for (place, (line, given)) in self.lines.iter_mut().zip(given).enumerate() {
            if is_allocated(holds, place) {
                let held = if is_open { &mut line.reserved } else { &mut line.held };
                let amount = given.unwrap_or(if *amounts == Amounts::All { *held } else { 0 });
                let too_much = format!("it holds {held} of {:?}, which is less than {amount}", line.resource);
                *held = held.checked_sub(amount).ok_or(Failed::Conflict(too_much))?;
                holds_any |= *held > 0;
            }
        }
        if !holds_any {
            self.state = State::Released;
        }
        Ok(())
    }
}
