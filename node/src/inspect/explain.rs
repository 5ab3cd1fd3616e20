//! `/debug/explain`: what every node would do with a request, and why. It spends nothing.

use std::collections::BTreeMap;

use axum::extract::State;
use jiff::Timestamp;
use quotamesh_protocol::catalog::QuantityFields;
use quotamesh_protocol::charter::{ActiveLimit, Member};
use quotamesh_protocol::limit::{Kind, Limit, Over, Pattern, Quantity, Selector};
use quotamesh_protocol::limiter::{Forecast, Outlook, RecentRefusal};
use quotamesh_protocol::request::{Charge, Invalid, Refusal, Request};
use quotamesh_protocol::{Key, Now};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::ledger::{Share, on_the_wall};
use super::mesh::name_of;
use super::survey::{Footing, Question, ask_all, silent};
use super::verdict;
use crate::Node;
use crate::http::{Json, Problem, Query};

/// Marks a parameter as a label, for labels named `resource` or `amount`.
pub const LABEL_PREFIX: &str = "label.";
/// Of the resource's limits that do not apply, how many are named.
const MAX_SKIPPED: usize = 20;

/// The request to explain.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Asked {
    pub resource: String,
    pub labels: BTreeMap<String, String>,
    pub amount: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Explanation {
    #[serde(flatten)]
    pub asked: Asked,
    /// The node that was asked.
    pub node: String,
    pub config_version: u64,
    /// The whole mesh's answer, in a sentence.
    pub verdict: String,
    pub nodes: Vec<NodeVerdict>,
    /// The limits that apply.
    pub limits: Vec<Matched>,
    /// The resource's limits that do not.
    pub skipped: Vec<Skipped>,
    /// Members that did not answer, and so are missing from `limits`.
    pub unreachable_nodes: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct NodeVerdict {
    pub node: String,
    pub region: String,
    pub outcome: Expected,
    #[schema(value_type = Option<String>)]
    pub reason: Option<Refusal>,
    /// Why, in plain words.
    pub verdict: String,
}

/// What a node would do now. Where limits disagree, the latest in this list is the node's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Expected {
    Allow,
    /// It would wait for a peer to make up what it lacks.
    Borrow,
    /// It would wait its turn, under `over = "queue"`, and be refused if that takes longer than `max_wait`.
    Queue,
    Refuse,
    /// The node did not answer.
    Unknown,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Matched {
    pub name: String,
    #[schema(value_type = String)]
    pub kind: Kind,
    pub key: String,
    /// What the key may have in the whole mesh, as the limits file says it.
    pub quantity: String,
    /// The burst of a rate, or the whole of a stock.
    pub size: u64,
    /// Of a rate, tokens a second.
    pub rate: Option<f64>,
    /// The override that sets `quantity`, if one does.
    pub r#override: Option<Winner>,
    /// What each node holds of the key.
    pub nodes: Vec<Held>,
    pub recent_refusals: Vec<Refused>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Winner {
    /// `api` or `file`.
    pub source: String,
    pub when: String,
    /// The limit's own quantity.
    pub instead_of: String,
    pub expires_at: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Held {
    pub node: String,
    #[serde(flatten)]
    pub share: Share,
    pub outcome: Expected,
    #[schema(value_type = Option<String>)]
    pub reason: Option<Refusal>,
    pub retry_after_ms: Option<u64>,
    /// It would be allowed from the emergency allowance.
    pub emergency: bool,
    /// The refusal that `over = "degrade"` or `"shadow"` would set aside.
    #[schema(value_type = Option<String>)]
    pub waived: Option<Refusal>,
}

/// A run of refusals of one key at one node, with no pause of over a minute.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Refused {
    pub node: String,
    pub limit: String,
    pub key: String,
    /// Labels that select this limit and key; null for a key too long to have been kept whole.
    pub labels: Option<BTreeMap<String, String>>,
    #[schema(value_type = String)]
    pub reason: Refusal,
    pub count: u64,
    pub first_at: String,
    pub last_at: String,
    pub last_ms_ago: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Skipped {
    pub name: String,
    pub why: String,
}

/// One node's own account.
#[derive(Serialize, Deserialize)]
pub(super) struct Report {
    pub footing: Footing,
    /// The node that would decide a request made here; none if the limits' home has no member.
    pub decider: Option<String>,
    pub held: Vec<Held>,
    pub refusals: Vec<Refused>,
}

pub(super) type Reports = [(Member, Result<Report, String>)];

impl Asked {
    fn parse(parameters: Vec<(String, String)>) -> Result<Asked, Problem> {
        let (mut resource, mut amount, mut labels) = (None, None, BTreeMap::new());
        for (name, value) in parameters {
            let earlier = match name.as_str() {
                "resource" => resource.replace(value),
                "amount" => amount.replace(value),
                _ => labels.insert(name.strip_prefix(LABEL_PREFIX).unwrap_or(&name).to_owned(), value),
            };
            if earlier.is_some() {
                return Err(Problem::bad_request(name, "it is given twice"));
            }
        }
        let missing = || Problem::bad_request("resource", "name one, as in /debug/explain?resource=api&tenant=acme");
        let amount = amount.map_or(Ok(1), |amount| amount.parse());
        let amount =
            amount.map_err(|_| Problem::bad_request("amount", "expected a whole number that is not negative"))?;
        Ok(Asked { resource: resource.ok_or_else(missing)?, labels, amount })
    }

    fn label(&self, name: &str) -> Option<&str> {
        self.labels.get(name).map(String::as_str)
    }

    fn foresee(&self, node: &Node, now: Now) -> Result<Forecast, Invalid> {
        let labels: Vec<_> = self.labels.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect();
        let charges = [Charge { resource: &self.resource, labels: &labels, amount: self.amount }];
        node.limiter().foresee(now, &Request { charges: &charges, ..Request::default() })
    }
}

fn pattern_text((Pattern::Exactly(text) | Pattern::Glob(text)): &Pattern) -> &str {
    text
}

fn selector_text(selector: &Selector, between: &str) -> String {
    let test = |(label, patterns): (&String, &Vec<Pattern>)| {
        format!("{label}={}", patterns.iter().map(pattern_text).collect::<Vec<_>>().join("|"))
    };
    selector.0.iter().map(test).collect::<Vec<_>>().join(between)
}

pub(super) fn quantity_text(quantity: &Quantity) -> String {
    QuantityFields::of(quantity, None).to_string()
}

/// Labels with which a request meets `limit`, and is counted under `key`. A pattern matches its own text.
pub(super) fn labels_of(limit: &Limit, key: &Key) -> BTreeMap<String, String> {
    let wanted = limit.when.0.iter().filter_map(|(label, patterns)| Some((label, pattern_text(patterns.first()?))));
    wanted.chain(limit.per.iter().zip(key.values())).map(|(label, value)| (label.clone(), value.to_owned())).collect()
}

impl Winner {
    fn of(active: &ActiveLimit, key: &Key) -> Option<Winner> {
        let (limit, chosen) = (&active.limit, active.quantity_for(key));
        let (source, when, expires_ms) = match active.key_overrides.get(key) {
            Some(rule) => {
                let labels = limit.per.iter().zip(key.values()).map(|(label, value)| format!("{label}={value}"));
                ("api", labels.collect::<Vec<_>>().join(" and "), rule.expires_ms)
            }
            // Found by its address, so that the order of precedence is written in one place only.
            None => {
                let rule = limit.overrides.iter().find(|rule| std::ptr::eq(&rule.quantity, chosen))?;
                ("file", selector_text(&rule.when, " and "), None)
            }
        };
        let expires_at = expires_ms.and_then(|ms| Timestamp::from_millisecond(ms).ok()).map(|time| time.to_string());
        Some(Winner { source: source.to_owned(), when, instead_of: quantity_text(&limit.quantity), expires_at })
    }
}

impl Refused {
    pub(super) fn of(node: &Node, limit: &Limit, run: &RecentRefusal, now: Now) -> Refused {
        Refused {
            node: node.identity().name.clone(),
            limit: limit.name.clone(),
            key: format!("{}{}", run.key, if run.is_cut { "…" } else { "" }),
            labels: (!run.is_cut).then(|| labels_of(limit, &run.key)),
            reason: run.reason,
            count: run.count,
            first_at: on_the_wall(now, run.first),
            last_at: on_the_wall(now, run.last),
            last_ms_ago: (now.time - run.last).millis_rounded_up(),
        }
    }
}

impl Report {
    pub(super) async fn of(node: &Node, asked: &Asked) -> Result<Report, Problem> {
        let (footing, charter, now) = (Footing::of(node).await?, node.charter(), node.now());
        let Forecast { decider, prospects } = asked.foresee(node, now)?;
        let decider = decider.map(|id| name_of(&charter, id));
        let mut report = Report { footing, decider, held: Vec::new(), refusals: Vec::new() };
        let lease = report.footing.grant.as_ref().map(|grant| grant.lease.clone());
        for prospect in prospects {
            let Some(active) = charter.limits.get(&prospect.limit) else { continue };
            let (outcome, reason) = match prospect.outlook {
                Outlook::Fits | Outlook::Emergency => (Expected::Allow, None),
                // The asker, which hears what the peers hold, decides whether there is anything to borrow.
                Outlook::Short(reason) => (Expected::Borrow, Some(reason)),
                Outlook::Refused(reason) => (Expected::Refuse, Some(reason)),
            };
            report.refusals.extend(prospect.refusals.iter().map(|run| Refused::of(node, &active.limit, run, now)));
            report.held.push(Held {
                node: node.identity().name.clone(),
                share: Share::of(&charter, active, prospect.holding, lease.clone(), now),
                outcome,
                reason,
                retry_after_ms: prospect.retry_after.map(|wait| wait.millis_rounded_up()),
                waived: None,
                emergency: prospect.outlook == Outlook::Emergency,
            });
        }
        Ok(report)
    }
}

impl Held {
    /// What comes of a shortage, given the limit's policy and whether the nodes within reach have enough.
    fn settled(self, limit: &Limit, is_coverable: bool) -> Held {
        let (is_short, patience_ms) = (self.outcome == Expected::Borrow, limit.max_wait.millis_rounded_up());
        let (outcome, waived) = match self.outcome {
            Expected::Allow => return self,
            _ if is_short && is_coverable && limit.over == Over::Shadow => (Expected::Allow, None),
            _ if is_short && is_coverable && patience_ms > 0 => (Expected::Borrow, None),
            _ if !limit.over.refuses() => (Expected::Allow, self.reason),
            _ if is_short && limit.over == Over::Queue && self.retry_after_ms.unwrap_or(1) <= patience_ms => {
                (Expected::Queue, None)
            }
            _ => return Held { outcome: Expected::Refuse, ..self },
        };
        Held { outcome, waived, reason: None, retry_after_ms: None, ..self }
    }
}

impl Matched {
    fn of(active: &ActiveLimit, key: &Key, amount: u64, reports: &Reports) -> Matched {
        let (name, quantity) = (&active.limit.name, active.quantity_for(key));
        let answered = || reports.iter().filter_map(|(_, report)| report.as_ref().ok());
        let holders = || {
            answered().filter_map(|report| Some((report, report.held.iter().find(|held| held.share.limit == *name)?)))
        };
        let settle = |(report, held): (&Report, &Held)| {
            let within_reach = holders()
                .filter(|(_, other)| other.node == held.node || report.footing.reaches(&other.node))
                .map(|(_, other)| if other.share.usable { other.share.balance } else { 0.0 });
            held.clone().settled(&active.limit, within_reach.sum::<f64>() >= amount as f64)
        };
        Matched {
            name: name.clone(),
            kind: quantity.kind(),
            key: key.to_string(),
            quantity: quantity_text(quantity),
            size: quantity.size(),
            rate: match quantity {
                Quantity::Rate(rate) => Some(rate.count as f64 / rate.period.as_secs_f64()),
                _ => None,
            },
            r#override: Winner::of(active, key),
            nodes: holders().map(settle).collect(),
            recent_refusals: (answered().flat_map(|report| &report.refusals))
                .filter(|run| run.limit == *name)
                .cloned()
                .collect(),
        }
    }
}

impl Skipped {
    fn of(limit: &Limit, asked: &Asked) -> Skipped {
        let why = match limit.when.matches(|name| asked.label(name)) {
            true => format!("it does not apply where {}", selector_text(&limit.unless, " or ")),
            false => format!("it applies only where {}", selector_text(&limit.when, " and ")),
        };
        Skipped { name: limit.name.clone(), why }
    }
}

impl Explanation {
    pub async fn of(node: &Node, asked: Asked) -> Result<Explanation, Problem> {
        let charter = node.charter();
        if !charter.is_founded() {
            return Err(Problem::unavailable("the node is in no mesh yet, and refuses every check; see /debug/mesh"));
        }
        let prospects = asked.foresee(node, node.now())?.prospects;
        let reports = ask_all::<Report>(node, &Question::Explain(asked.clone())).await;
        let matched = prospects.iter().filter_map(|prospect| {
            let active = charter.limits.get(&prospect.limit)?;
            Some((&**active, Matched::of(active, &prospect.holding.key, asked.amount, &reports)))
        });
        let matched: Vec<_> = matched.collect();
        let case = verdict::Case {
            charter: &charter,
            asked: &asked,
            limits: &matched,
            reports: &reports,
            asker: &node.identity().name,
        };
        let nodes: Vec<_> = reports.iter().map(|(member, report)| case.at(member, report.as_ref())).collect();
        let skipped = (charter.live_limits().map(|active| &active.limit))
            .filter(|limit| limit.resource == asked.resource && !limit.applies(|name| asked.label(name)));
        Ok(Explanation {
            node: node.identity().name.clone(),
            config_version: charter.version,
            verdict: case.summary(&nodes),
            nodes,
            skipped: skipped.take(MAX_SKIPPED).map(|limit| Skipped::of(limit, &asked)).collect(),
            limits: matched.into_iter().map(|(_, matched)| matched).collect(),
            unreachable_nodes: silent(&reports),
            asked,
        })
    }
}

/// What every node would do with a request, and why; it spends nothing
///
/// Every other parameter is a label. Write `label.amount` or `label.resource` for a label of that name.
#[utoipa::path(get, path = "/debug/explain",
    params(("resource" = String, Query), ("amount" = Option<u64>, Query, description = "1 if absent")),
    responses((status = 200, description = "The explanation", body = Explanation)))]
pub(super) async fn show(
    State(node): State<Node>,
    Query(parameters): Query<Vec<(String, String)>>,
) -> Result<Json<Explanation>, Problem> {
    Explanation::of(&node, Asked::parse(parameters)?).await.map(Json)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(query: &str) -> Result<Asked, Problem> {
        Asked::parse(serde_urlencoded::from_str(query).unwrap())
    }

    #[test]
    fn any_other_parameter_is_a_label_and_each_mistake_names_its_field() {
        let labels = [("amount", "x"), ("tenant", "acme")].map(|(name, value)| (name.into(), value.into())).into();
        assert_eq!(
            parse("resource=api&tenant=acme&label.amount=x&amount=5"),
            Ok(Asked { resource: "api".into(), labels, amount: 5 })
        );
        for (query, field) in [("a=1", "resource"), ("resource=r&amount=-1", "amount"), ("a=1&label.a=2", "label.a")] {
            assert_eq!(parse(query).unwrap_err().field.as_deref(), Some(field));
        }
    }
}
