//! The JSON body of a check or a reservation, borrowed from the bytes that arrived.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;

use quotamesh_protocol::Span;
use quotamesh_protocol::request::{Charge, Invalid, MAX_CHARGES, MAX_LABELS, Request};
use serde::de::{Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use smallvec::SmallVec;
use utoipa::ToSchema;

/// What to charge. Give `resource`, or `amounts` for several resources at once.
#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "an object with a `resource`")]
#[schema(as = Check, examples(json!({"resource": "api", "labels": {"tenant": "acme"}})))]
pub struct CheckBody<'a> {
    #[serde(borrow)]
    #[schema(value_type = Option<String>)]
    pub resource: Option<Text<'a>>,
    /// They pick the limits that apply, and the counter of each.
    #[serde(borrow, default)]
    #[schema(value_type = HashMap<String, String>)]
    pub labels: Pairs<'a, Text<'a>, MAX_LABELS>,
    /// Defaults to 1. An amount of 0 spends nothing, and is refused when nothing remains.
    pub amount: Option<u64>,
    /// An amount for each resource, charged together or not at all.
    #[serde(borrow)]
    #[schema(value_type = Option<HashMap<String, u64>>)]
    pub amounts: Option<Box<Pairs<'a, u64, MAX_CHARGES>>>,
    /// Shortens the limits' own `max_wait`.
    pub max_wait_ms: Option<u64>,
    #[serde(borrow)]
    #[schema(value_type = Option<String>)]
    pub request_id: Option<Text<'a>>,
    /// Answer 409 unless this version of the limits is the active one.
    pub config_version: Option<u64>,
    /// Only a reservation may have one.
    #[schema(ignore)]
    pub ttl_ms: Option<u64>,
}

/// A JSON string, copied only if it holds an escape.
#[derive(Debug, Deserialize)]
#[serde(transparent)]
pub struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// A JSON object of at most `MAX` distinct names, in the order given.
///
/// They are on the heap, because copying a larger body from one step of parsing to the next costs more.
#[derive(Debug)]
pub struct Pairs<'a, V, const MAX: usize>(Vec<(Text<'a>, V)>);

impl CheckBody<'_> {
    /// Lends the request that this body describes to `then`.
    pub fn with_request<T>(&self, then: impl FnOnce(&Request<'_>) -> T) -> Result<T, Invalid> {
        self.lend(|request| request.map(then))
    }

    /// The same, without moving a large outcome into a `Result` and out again.
    #[inline]
    pub(super) fn lend<T>(&self, then: impl FnOnce(Result<&Request<'_>, Invalid>) -> T) -> T {
        let labels: SmallVec<[(&str, &str); 8]> = self.labels.iter().map(|(name, value)| (&**name, &**value)).collect();
        let charge = |resource, amount| Charge { resource, labels: &labels, amount };
        let (one, several): ([Charge; 1], Vec<Charge>);
        let charges = match (&self.resource, &self.amounts) {
            (Some(resource), None) => {
                one = [charge(resource, self.amount.unwrap_or(1))];
                &one[..]
            }
            (None, None) => return then(Err(invalid("resource", "name the resource to charge, or give `amounts`"))),
            (None, Some(amounts)) if self.amount.is_none() => {
                several = amounts.iter().map(|(resource, amount)| charge(resource, *amount)).collect();
                &several[..]
            }
            (_, Some(_)) => return then(Err(invalid("amounts", "give either `amounts`, or `resource` and `amount`"))),
        };
        if charges.is_empty() {
            return then(Err(invalid("amounts", "name at least one resource")));
        }
        then(Ok(&Request {
            charges,
            max_wait: self.max_wait_ms.map(Span::from_millis),
            request_id: self.request_id.as_deref(),
            config_version: self.config_version,
            ..Request::default()
        }))
    }
}

pub(super) fn invalid(field: &str, problem: &str) -> Invalid {
    Invalid::Field { field: field.to_owned(), problem: problem.to_owned() }
}

impl Deref for Text<'_> {
    type Target = str;
    fn deref(&self) -> &str {
        &self.0
    }
}

impl<'a, V, const MAX: usize> Deref for Pairs<'a, V, MAX> {
    type Target = [(Text<'a>, V)];
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<V, const MAX: usize> Default for Pairs<'_, V, MAX> {
    fn default() -> Self {
        Pairs(Vec::new())
    }
}

impl<'de: 'a, 'a, V: Deserialize<'de>, const MAX: usize> Deserialize<'de> for Pairs<'a, V, MAX> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(PairsVisitor(PhantomData))
    }
}

struct PairsVisitor<'a, V, const MAX: usize>(PhantomData<Pairs<'a, V, MAX>>);

impl<'de: 'a, 'a, V: Deserialize<'de>, const MAX: usize> Visitor<'de> for PairsVisitor<'a, V, MAX> {
    type Value = Pairs<'a, V, MAX>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut pairs = Pairs::default();
        while let Some(name) = map.next_key::<Text>()? {
            if pairs.len() == MAX {
                return Err(A::Error::custom(format_args!("more than {MAX} entries")));
            }
            if pairs.iter().any(|(seen, _)| **seen == *name) {
                return Err(A::Error::custom(format_args!("duplicate field `{}`", &*name)));
            }
            pairs.0.push((name, map.next_value()?));
        }
        Ok(pairs)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::http::{Problem, parse_json};

    fn charges(body: &str) -> Result<String, Problem> {
        let describe = |charge: &Charge| format!("{} {} {:?}", charge.amount, charge.resource, charge.labels);
        let all = |request: &Request| request.charges.iter().map(describe).collect::<Vec<_>>().join("; ");
        Ok(parse_json::<CheckBody>(body.as_bytes())?.with_request(all)?)
    }

    #[test]
    fn a_body_names_one_resource_or_several() {
        assert_eq!(charges(r#"{"resource": "api"}"#).unwrap(), "1 api []");
        assert_eq!(
            charges(r#"{"amounts": {"api": 0, "tokens": 900}, "labels": {"t": "\u00e9"}}"#).unwrap(),
            r#"0 api [("t", "é")]; 900 tokens [("t", "é")]"#
        );
    }

    #[test]
    fn each_mistake_names_its_field() {
        let labels: Vec<String> = (0..=MAX_LABELS).map(|number| format!(r#""{number}": """#)).collect();
        let too_many = format!(r#"{{"resource": "api", "labels": {{{}}}}}"#, labels.join(","));
        for (body, field) in [
            ("{}", "resource"),
            (r#"{"resource": "api", "amount": -1}"#, "amount"),
            (r#"{"resource": "api", "amount": 1.5}"#, "amount"),
            (r#"{"resource": "api", "cost": 1}"#, "cost"),
            (r#"{"resource": "api", "labels": {"tenant": 7}}"#, "labels.tenant"),
            (r#"{"resource": "api", "labels": {"tenant": "a", "tenant": "b"}}"#, "labels.tenant"),
            (r#"{"resource": "api", "amounts": {"api": 1}}"#, "amounts"),
            (r#"{"amount": 1, "amounts": {"api": 1}}"#, "amounts"),
            (r#"{"amounts": {}}"#, "amounts"),
            (&too_many, "labels"),
        ] {
            let problem = charges(body).unwrap_err();
            assert_eq!((problem.status, problem.field.as_deref()), (400, Some(field)), "{body}");
        }
    }
}
