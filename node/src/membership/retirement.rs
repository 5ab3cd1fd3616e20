//! What retiring a member would cost, worked out before it is done.

use quotamesh_protocol::charter::{Charter, Member};
use quotamesh_protocol::limit::Kind;
use quotamesh_protocol::units::{Parts, WHOLE};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::inspect::mesh::fraction;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Retirement {
    pub name: String,
    pub id: String,
    /// Its base share, and any on its way to it, as a fraction of every limit.
    pub share: f64,
    /// False for a drained member, which has no share to lose.
    pub needs_confirmation: bool,
    pub unknown: Vec<String>,
    pub worst_case: Vec<String>,
    pub write_offs: Vec<WriteOff>,
}

/// Stock that will count as spent, for each key that has no override.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct WriteOff {
    pub limit: String,
    pub size: u64,
    /// The member's base share; what it had been sent is lost besides.
    pub base: u64,
    pub until: String,
}

impl Retirement {
    pub fn of(charter: &Charter, member: &Member) -> Retirement {
        let id = member.identity.id;
        let arriving = charter.handovers.values().filter(|handover| handover.to == id && handover.done.is_none());
        let parts = member.base + arriving.map(|handover| handover.parts).sum::<Parts>();
        let stock = charter.live_limits().filter(|active| parts > 0 && active.limit.quantity.kind() != Kind::Rate);
        let write_offs: Vec<_> = stock
            .map(|active| {
                let quantity = &active.limit.quantity;
                let until = if quantity.kind() == Kind::Budget { "the window ends" } else { "it is forgiven" };
                WriteOff {
                    limit: active.limit.name.clone(),
                    size: quantity.size(),
                    base: (u128::from(quantity.size()) * u128::from(parts)).div_ceil(WHOLE.into()) as u64,
                    until: until.to_owned(),
                }
            })
            .collect();
        let mut unknown = vec!["Whether it is destroyed, or only cut off and still admitting requests.".to_owned()];
        unknown.push("The usage events and audit records that no other node had received from it.".to_owned());
        let mut worst_case = vec![format!(
            "If it is still running, rates can be exceeded by {:.1}% until it is stopped or hears that it is retired.",
            fraction(parts) * 100.0
        )];
        worst_case.push("Usage that only it knew of is never billed.".to_owned());
        if !write_offs.is_empty() {
            unknown
                .push("How much it had spent or reserved of each budget, allocation and concurrency limit.".to_owned());
            worst_case.push(
                "All that it held counts as spent: its base share of every key, and up to the whole of a key \
                 that was busy there. `quotamesh member forgive LIMIT` frees the base share."
                    .to_owned(),
            );
        }
        Retirement {
            name: member.identity.name.clone(),
            id: id.to_string(),
            share: fraction(parts),
            needs_confirmation: !charter.is_drained(id),
            unknown,
            worst_case,
            write_offs,
        }
    }
}
