//! A request that outlives its caller's buffer: to wait, or to go to another node.

use serde::{Deserialize, Serialize};

use crate::Span;
use crate::request::{Charge, Request};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct OwnedRequest {
    charges: Vec<OwnedCharge>,
    max_wait: Option<Span>,
    request_id: Option<String>,
    reserve_for: Option<Span>,
    config_version: Option<u64>,
    lenient: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct OwnedCharge {
    resource: String,
    labels: Vec<(String, String)>,
    amount: u64,
}

impl OwnedRequest {
    pub fn of(request: &Request<'_>) -> OwnedRequest {
        let own = |charge: &Charge<'_>| OwnedCharge {
            resource: charge.resource.to_owned(),
            labels: charge.labels.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect(),
            amount: charge.amount,
        };
        let &Request { charges, max_wait, request_id, reserve_for, config_version, lenient } = request;
        OwnedRequest {
            charges: charges.iter().map(own).collect(),
            max_wait,
            request_id: request_id.map(str::to_owned),
            reserve_for,
            config_version,
            lenient,
        }
    }

    pub fn has_id(&self) -> bool {
        self.request_id.is_some()
    }

    pub fn with<T>(&self, act: impl FnOnce(&Request<'_>) -> T) -> T {
        let labels: Vec<Vec<(&str, &str)>> = self
            .charges
            .iter()
            .map(|charge| charge.labels.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect())
            .collect();
        let charges: Vec<Charge<'_>> = self
            .charges
            .iter()
            .zip(&labels)
            .map(|(charge, labels)| Charge { resource: &charge.resource, labels, amount: charge.amount })
            .collect();
        let &OwnedRequest { max_wait, reserve_for, config_version, lenient, .. } = self;
        let request_id = self.request_id.as_deref();
        act(&Request { charges: &charges, max_wait, request_id, reserve_for, config_version, lenient })
    }
}
