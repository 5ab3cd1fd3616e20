//! One customer's numbers, singly and in bulk.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use jiff::Timestamp;
use quotamesh_protocol::Key;
use quotamesh_protocol::catalog::overrides::{Change, MAX_CHANGES, declared, find_limit, key_of, labels_of};
use quotamesh_protocol::catalog::table::suggest;
use quotamesh_protocol::catalog::{QuantityFields, Refused, Scalar};
use quotamesh_protocol::charter::{ActiveLimit, KeyOverride};
use quotamesh_protocol::limit::{Limit, Quantity};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{MAX_LARGE_BODY_BYTES, Progress, page_size, timestamp};
use crate::access::Actor;
use crate::catalog::peers::Task;
use crate::catalog::{Editor, aside};
use crate::http::{Json, Path, Problem, Query};

type Parameters = Vec<(String, String)>;

/// `rate`, `burst`, `budget`, `timezone`, `anchor_day`, `allocation` or `concurrent` as in the limits
/// file, and an optional `expires_at` in RFC 3339.
#[derive(Serialize, Deserialize, ToSchema)]
#[schema(value_type = Object)]
pub(crate) struct Numbers(pub BTreeMap<String, Option<Scalar>>);

#[derive(Deserialize, ToSchema)]
pub(super) struct OverrideBody {
    reason: Option<String>,
    wait_ms: Option<u64>,
    #[serde(flatten)]
    numbers: Numbers,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct BulkBody {
    /// Up to 100,000, made together or not at all.
    overrides: Vec<BulkItem>,
    reason: Option<String>,
    wait_ms: Option<u64>,
}

#[derive(Deserialize, ToSchema)]
struct BulkItem {
    #[serde(default)]
    labels: BTreeMap<String, String>,
    /// In place of numbers: remove the key's override.
    #[serde(default)]
    remove: bool,
    #[serde(flatten)]
    numbers: Numbers,
}

#[derive(Serialize, ToSchema)]
struct OverrideView {
    labels: BTreeMap<String, String>,
    #[serde(flatten)]
    numbers: Numbers,
}

#[derive(Serialize, ToSchema)]
struct OverridePage {
    overrides: Vec<OverrideView>,
    /// Pass it as `cursor` for the next page.
    next: Option<String>,
}

impl Numbers {
    pub(super) fn of(quantity: &Quantity, default: Option<&Quantity>, expires_ms: Option<i64>) -> Numbers {
        let expiry = expires_ms.map(|ms| ("expires_at".to_owned(), Some(Scalar::Text(timestamp(ms)))));
        let fields = QuantityFields::of(quantity, default);
        Numbers(fields.given().map(|(name, value)| (name.to_owned(), Some(value.clone()))).chain(expiry).collect())
    }

    /// An override of `default`. `siblings` are the other fields of the object, for suggestions.
    pub(super) fn read(mut self, default: &Quantity, siblings: &[&str], now_ms: i64) -> Result<KeyOverride, Refused> {
        let fields = QuantityFields::gather(|name| Ok::<_, Refused>(self.0.remove(name).flatten()))?;
        let expiry = self.0.remove("expires_at").flatten().map(|text| text.to_string().parse::<Timestamp>());
        if let Some(unknown) = self.0.keys().next() {
            let known = [&QuantityFields::NAMES[..], &["expires_at"], siblings].concat();
            return Err(Refused::invalid(unknown, format!("unknown field; {}", suggest(unknown, &known))));
        }
        let expires_ms = match expiry {
            None => None,
            Some(Ok(time)) if time.as_millisecond() > now_ms => Some(time.as_millisecond()),
            Some(Ok(_)) => return Err(Refused::invalid("expires_at", "it is in the past")),
            Some(Err(_)) => {
                return Err(Refused::invalid("expires_at", "write a time with its offset, as in 2030-01-31T00:00:00Z"));
            }
        };
        Ok(KeyOverride { quantity: fields.resolve(Some(default))?, expires_ms })
    }
}

/// A query string, divided into the limit's labels and the route's own `options`. A label wins over an option.
struct Address {
    labels: BTreeMap<String, String>,
    options: BTreeMap<String, String>,
}

impl Address {
    fn of(limit: &Limit, parameters: Parameters, options: &[&str]) -> Result<Address, Problem> {
        let mut address = Address { labels: BTreeMap::new(), options: BTreeMap::new() };
        for (name, value) in parameters {
            let is_option = options.contains(&name.as_str()) && !limit.per.contains(&name);
            if (if is_option { &mut address.options } else { &mut address.labels })
                .insert(name.clone(), value)
                .is_some()
            {
                return Err(Problem::bad_request(name, "it is given twice"));
            }
        }
        Ok(address)
    }

    fn number<T: std::str::FromStr>(&self, name: &str) -> Result<Option<T>, Problem> {
        let parsed = self.options.get(name).map(|text| text.parse()).transpose();
        parsed.map_err(|_| Problem::bad_request(name, "it is not a whole number"))
    }
}

fn view(limit: &Limit, key: &Key, rule: &KeyOverride) -> OverrideView {
    let numbers = Numbers::of(&rule.quantity, Some(&limit.quantity), rule.expires_ms);
    OverrideView { labels: labels_of(limit, key), numbers }
}

impl Editor {
    /// The limit as the leader has it.
    pub(super) async fn latest_limit(&self, name: &str) -> Result<Arc<ActiveLimit>, Refused> {
        self.confirm_leader().await?;
        find_limit(&self.node.charter(), name).cloned()
    }

    async fn change_overrides(
        &self,
        active: &ActiveLimit,
        changes: Vec<Change>,
        (actor, reason): (Actor, Option<String>),
        wait_ms: Option<u64>,
    ) -> Result<(StatusCode, Json<Progress>), Problem> {
        let (limit, author) = (active.limit.name.clone(), self.author(actor, reason)?);
        let done = self.ask_leader(Task::Override { limit, id: active.id, changes, author }).await?;
        let progress = self.progress(Some(done.index), wait_ms).await;
        Ok((progress.status(), Json(progress)))
    }
}

/// Read the override of the key that the query's labels name or, without labels, a page of them all
#[utoipa::path(get, path = "/v1/limits/{name}/overrides",
    params(("name" = String, Path), ("cursor" = Option<String>, Query), ("count" = Option<usize>, Query)),
    responses((status = 200, description = "A page, or one entry of it", body = OverridePage)))]
pub(super) async fn read(
    State(editor): State<Editor>,
    Path(name): Path<String>,
    Query(parameters): Query<Parameters>,
) -> Result<Response, Problem> {
    let active = find_limit(&editor.node.charter(), &name)?.clone();
    let address = Address::of(&active.limit, parameters, &["cursor", "count"])?;
    if !address.labels.is_empty() {
        let key = key_of(&active.limit, &address.labels)?;
        let rule = active
            .key_overrides
            .get(&key)
            .ok_or_else(|| Problem::not_found("the API has set no override for this key"))?;
        return Ok(Json(view(&active.limit, &key, rule)).into_response());
    }
    let cursor = address.options.get("cursor").map(hex::decode).transpose();
    let cursor = cursor.map_err(|_| Problem::bad_request("cursor", "it is not the `next` of a page"))?;
    let start = cursor.map_or(Bound::Unbounded, |bytes| Bound::Included(Key::from_bytes(&bytes)));
    let mut rest = active.key_overrides.range((start, Bound::Unbounded));
    let page = rest.by_ref().take(page_size(address.number("count")?)?);
    let overrides = page.map(|(key, rule)| view(&active.limit, key, rule)).collect();
    Ok(Json(OverridePage { overrides, next: rest.next().map(|(key, _)| hex::encode(key.as_bytes())) }).into_response())
}

/// Set the numbers of the key that the query's labels name
#[utoipa::path(put, path = "/v1/limits/{name}/overrides", params(("name" = String, Path)), request_body = OverrideBody,
    responses((status = 200, description = "In force at every node", body = Progress),
              (status = 202, description = "Pending", body = Progress)))]
pub(super) async fn set(
    State(editor): State<Editor>,
    actor: Actor,
    Path(name): Path<String>,
    Query(parameters): Query<Parameters>,
    Json(body): Json<OverrideBody>,
) -> Result<(StatusCode, Json<Progress>), Problem> {
    let active = editor.latest_limit(&name).await?;
    let key = key_of(&active.limit, &Address::of(&active.limit, parameters, &[])?.labels)?;
    let rule = body.numbers.read(&declared(&active, &key), &["reason", "wait_ms"], editor.node.now().wall_ms)?;
    editor.change_overrides(&active, vec![(key, Some(rule))], (actor, body.reason), body.wait_ms).await
}

/// Remove the override of the key that the query's labels name
#[utoipa::path(delete, path = "/v1/limits/{name}/overrides",
    params(("name" = String, Path), ("reason" = Option<String>, Query), ("wait_ms" = Option<u64>, Query)),
    responses((status = 200, description = "In force at every node", body = Progress),
              (status = 202, description = "Pending", body = Progress)))]
pub(super) async fn remove(
    State(editor): State<Editor>,
    actor: Actor,
    Path(name): Path<String>,
    Query(parameters): Query<Parameters>,
) -> Result<(StatusCode, Json<Progress>), Problem> {
    let active = editor.latest_limit(&name).await?;
    let mut address = Address::of(&active.limit, parameters, &["reason", "wait_ms"])?;
    let (key, reason) = (key_of(&active.limit, &address.labels)?, address.options.remove("reason"));
    editor.change_overrides(&active, vec![(key, None)], (actor, reason), address.number("wait_ms")?).await
}

/// Set or remove many overrides at once
#[utoipa::path(post, path = "/v1/limits/{name}/overrides", params(("name" = String, Path)), request_body = BulkBody,
    responses((status = 200, description = "In force at every node", body = Progress),
              (status = 202, description = "Pending", body = Progress)))]
pub(super) async fn bulk(
    State(editor): State<Editor>,
    actor: Actor,
    Path(name): Path<String>,
    Json(body): Json<BulkBody, MAX_LARGE_BODY_BYTES>,
) -> Result<(StatusCode, Json<Progress>), Problem> {
    if body.overrides.len() > MAX_CHANGES {
        return Err(Problem::bad_request("overrides", format_args!("one call takes at most {MAX_CHANGES}")));
    }
    let active = editor.latest_limit(&name).await?;
    let (limit, now_ms) = (active.clone(), editor.node.now().wall_ms);
    let changes = aside(move || read_bulk(&limit, body.overrides, now_ms)).await?;
    editor.change_overrides(&active, changes, (actor, body.reason), body.wait_ms).await
}

fn read_bulk(active: &ActiveLimit, items: Vec<BulkItem>, now_ms: i64) -> Result<Vec<Change>, Refused> {
    let mut seen = BTreeSet::new();
    let mut read = |item: BulkItem| {
        let key = key_of(&active.limit, &item.labels)?;
        let rule = match (item.remove, item.numbers.0.keys().next()) {
            (false, _) => Some(item.numbers.read(&declared(active, &key), &["labels", "remove"], now_ms)?),
            (true, Some(stray)) => return Err(Refused::invalid(stray, "a removal takes only `labels`")),
            (true, None) => None,
        };
        if seen.insert(key.clone()) {
            Ok((key, rule))
        } else {
            Err(Refused::invalid("labels", "this key is listed twice"))
        }
    };
    let located = |(at, item)| match read(item) {
        Err(Refused::Invalid { field, problem }) => Err(Refused::invalid(format!("overrides[{at}].{field}"), problem)),
        outcome => outcome,
    };
    items.into_iter().enumerate().map(located).collect()
}
