//! `/debug/ledger`: what this node holds, and what it has sent that is not yet acknowledged.

use axum::extract::State;
use jiff::Timestamp;
use quotamesh_protocol::charter::{ActiveLimit, Charter};
use quotamesh_protocol::limit::{Kind, Quantity};
use quotamesh_protocol::limiter::{Holding, LoanView};
use quotamesh_protocol::mesh::{Status, TransferView};
use quotamesh_protocol::units::{Parts, Tokens, WHOLE};
use quotamesh_protocol::{Key, LimitId, Now, Time};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::mesh::{fraction, name_of};
use crate::Node;
use crate::http::{Json, Problem, Query};

const DEFAULT_PAGE: usize = 100;
const MAX_PAGE: usize = 10_000;

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams, clap::Args)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Filter {
    /// Only this limit
    #[arg(long)]
    pub limit: Option<String>,
    /// Only this key: the values of the `per` labels with commas between, or as a JSON array
    #[arg(long)]
    pub key: Option<String>,
    /// The most shares, and transfers, to show [default: 100]
    #[arg(long)]
    pub page_size: Option<usize>,
    /// The `next_cursor` of the page before
    #[arg(long)]
    pub cursor: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Ledger {
    pub node: String,
    /// The grant that this node holds, if it has had one since it started.
    pub grants: Vec<Grant>,
    pub shares: Vec<Share>,
    /// Those that are not yet acknowledged. Each page shows the first of them.
    pub transfers: Vec<Transfer>,
    pub transfer_count: usize,
    pub next_cursor: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Lease {
    pub id: u64,
    pub epoch: u64,
    /// RFC 3339, on this node's wall clock.
    pub start: String,
    pub end: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Grant {
    #[serde(flatten)]
    pub lease: Lease,
    pub generation: u64,
    pub live: bool,
    /// Fractions of every limit, and of `stop` limits held for absent members.
    pub share: f64,
    pub cover: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Share {
    pub limit: String,
    pub key: String,
    #[schema(value_type = String)]
    pub kind: Kind,
    /// Tokens a second, loans included; 0 for stock.
    pub rate: f64,
    /// This node's part of the burst, or its base share of a stock.
    pub burst: f64,
    /// Tokens or free units; negative for a debt.
    pub balance: f64,
    pub used: u64,
    pub emergency_used: f64,
    /// False without a lease that the limit needs, or while some node is in debt.
    pub usable: bool,
    pub lease: Option<Lease>,
    pub loans: Vec<Loan>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Loan {
    pub peer: String,
    /// `lent` or `borrowed`.
    pub direction: String,
    pub rate: f64,
    pub burst: f64,
    pub session: u64,
    /// When it lapses unless a heartbeat arrives.
    pub until: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Transfer {
    pub peer: String,
    pub number: u64,
    pub limit: String,
    pub key: String,
    pub kind: String,
    pub state: String,
    pub rate: f64,
    pub burst: f64,
    pub tokens: f64,
}

fn rounded(number: f64) -> f64 {
    (number * 1e6).round() / 1e6
}

fn tokens(tokens: Tokens) -> f64 {
    rounded(tokens.approximately())
}

fn per_second(quantity: &Quantity, parts: Parts) -> f64 {
    match quantity {
        Quantity::Rate(rate) => {
            rounded(rate.count as f64 * f64::from(parts) / f64::from(WHOLE) / rate.period.as_secs_f64())
        }
        _ => 0.0,
    }
}

fn burst(quantity: &Quantity, parts: Parts) -> f64 {
    tokens(Tokens::share_of(quantity.size(), parts))
}

pub(super) fn on_the_wall(now: Now, time: Time) -> String {
    let ahead_ms = ((time - now.time).0 / 1_000) as i64 - ((now.time - time).0 / 1_000) as i64;
    Timestamp::from_millisecond(now.wall_ms.saturating_add(ahead_ms)).unwrap_or(Timestamp::MAX).to_string()
}

/// The key that `text` names under a limit with `labels` labels in its `per`.
fn parse_key(text: &str, labels: usize) -> Option<Key> {
    let listed = serde_json::from_str::<Vec<String>>(text).ok().filter(|values| values.len() == labels);
    let values = listed.unwrap_or_else(|| text.splitn(labels, ',').map(str::to_owned).collect());
    (values.len() == labels && (labels > 0 || text.is_empty())).then(|| Key::of(values.iter().map(String::as_str)))
}

impl Filter {
    fn admits_limit(&self, active: &ActiveLimit) -> bool {
        self.limit.as_ref().is_none_or(|name| *name == active.limit.name)
    }

    fn admits(&self, active: &ActiveLimit, key: &Key) -> bool {
        let names_key = |text: &String| parse_key(text, active.limit.per.len()).as_ref() == Some(key);
        self.admits_limit(active) && self.key.as_ref().is_none_or(names_key)
    }

    fn start(&self) -> Result<(LimitId, u64), Problem> {
        let Some(cursor) = &self.cursor else { return Ok((LimitId(0), 0)) };
        let parsed =
            cursor.split_once('.').and_then(|(limit, key)| Some((LimitId(limit.parse().ok()?), key.parse().ok()?)));
        parsed.ok_or_else(|| Problem::bad_request("cursor", "give the `next_cursor` of the page before"))
    }
}

impl Share {
    pub(super) fn of(
        charter: &Charter,
        active: &ActiveLimit,
        holding: Holding,
        lease: Option<Lease>,
        now: Now,
    ) -> Share {
        let quantity = &holding.quantity;
        let loan = |loan: &LoanView| Loan {
            peer: name_of(charter, loan.peer),
            direction: if loan.lent { "lent" } else { "borrowed" }.to_owned(),
            rate: per_second(quantity, loan.rate),
            burst: burst(quantity, loan.capacity),
            session: loan.session,
            until: on_the_wall(now, loan.until),
        };
        Share {
            limit: active.limit.name.clone(),
            key: holding.key.to_string(),
            kind: quantity.kind(),
            rate: per_second(quantity, holding.rate),
            burst: burst(quantity, holding.capacity),
            balance: tokens(holding.balance),
            used: holding.used,
            emergency_used: tokens(holding.emergency_used),
            usable: holding.usable,
            lease,
            loans: holding.loans.iter().map(loan).collect(),
        }
    }
}

impl Transfer {
    pub(super) fn of(charter: &Charter, active: &ActiveLimit, view: &TransferView) -> Transfer {
        let quantity = active.quantity_for(&view.key);
        Transfer {
            peer: name_of(charter, view.peer),
            number: view.number,
            limit: active.limit.name.clone(),
            key: view.key.to_string(),
            kind: view.kind.to_string(),
            state: view.state.to_string(),
            rate: per_second(quantity, view.rate),
            burst: burst(quantity, view.capacity),
            tokens: tokens(view.tokens),
        }
    }
}

impl Grant {
    pub(super) fn of(status: &Status, now: Now) -> Option<Grant> {
        let held = status.lease.as_ref()?;
        Some(Grant {
            lease: Lease {
                id: held.id,
                epoch: held.epoch,
                start: on_the_wall(now, held.start),
                end: on_the_wall(now, held.end),
            },
            generation: held.generation,
            live: now.time < held.end,
            share: fraction(status.base),
            cover: fraction(status.cover),
        })
    }
}

impl Ledger {
    pub async fn of(node: &Node, filter: Filter) -> Result<Ledger, Problem> {
        let (charter, page_size) = (node.charter(), filter.page_size.unwrap_or(DEFAULT_PAGE));
        if !(1..=MAX_PAGE).contains(&page_size) {
            return Err(Problem::bad_request("page_size", format_args!("a page holds 1 to {MAX_PAGE} shares")));
        }
        if let Some(name) = filter.limit.as_ref().filter(|name| charter.limit(name).is_none()) {
            return Err(Problem::not_found(format_args!("no limit is named {name:?}")).at("limit"));
        }
        let wanted = filter.clone();
        let seen = node.with_mesh(move |mesh, now| {
            let charter = mesh.charter();
            let mut matching = mesh.transfers().filter_map(|view| {
                Some((charter.limits.get(&view.limit).filter(|active| wanted.admits(active, &view.key))?, view))
            });
            let shown: Vec<_> =
                matching.by_ref().take(page_size).map(|(active, view)| Transfer::of(charter, active, &view)).collect();
            (Grant::of(&mesh.status(now), now), shown.len() + matching.count(), shown)
        });
        let (grant, transfer_count, transfers) =
            seen.await.ok_or_else(|| Problem::unavailable("the node is stopping"))?;
        let mut ledger = Ledger {
            node: node.identity().name.clone(),
            grants: grant.into_iter().collect(),
            shares: Vec::new(),
            transfers,
            transfer_count,
            next_cursor: None,
        };
        ledger.add_shares(node, &charter, &filter, page_size)?;
        Ok(ledger)
    }

    fn add_shares(&mut self, node: &Node, charter: &Charter, filter: &Filter, page_size: usize) -> Result<(), Problem> {
        let ((first_limit, first_key), now) = (filter.start()?, node.now());
        let lease = self.grants.first().map(|grant| grant.lease.clone());
        for active in charter.live_limits().filter(|active| active.id >= first_limit && filter.admits_limit(active)) {
            let (id, labels, room) = (active.id, active.limit.per.len(), page_size - self.shares.len());
            let (holdings, next) = match filter.key.as_deref().or((labels == 0).then_some("")) {
                _ if room == 0 => (Vec::new(), Some(0)),
                // One key is shown whether or not it has state.
                Some(text) => (
                    Vec::from_iter(parse_key(text, labels).and_then(|key| node.limiter().holding(now, id, &key))),
                    None,
                ),
                None => node.limiter().holdings(now, id, if id == first_limit { first_key } else { 0 }, room),
            };
            self.shares
                .extend(holdings.into_iter().map(|holding| Share::of(charter, active, holding, lease.clone(), now)));
            if let Some(next) = next {
                self.next_cursor = Some(format!("{}.{next}", id.0));
                break;
            }
        }
        Ok(())
    }
}

/// This node's grant, its share of each key, and its unacknowledged transfers
#[utoipa::path(get, path = "/debug/ledger", params(Filter), responses((status = 200, description = "One page", body = Ledger)))]
pub(super) async fn show(State(node): State<Node>, Query(filter): Query<Filter>) -> Result<Json<Ledger>, Problem> {
    Ledger::of(&node, filter).await.map(Json)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_with_commas_in_it_can_be_named() {
        assert_eq!(parse_key("a,b", 1), Some(Key::of(["a,b"])));
        assert_eq!(parse_key("a,b,c", 2), Some(Key::of(["a", "b,c"])));
        assert_eq!(parse_key(r#"["a,b","c"]"#, 2), Some(Key::of(["a,b", "c"])));
        assert_eq!((parse_key("a", 2), parse_key("a", 0), parse_key("", 0)), (None, None, Some(Key::default())));
    }
}
