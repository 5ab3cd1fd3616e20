//! Reading the catalog. Each node answers from what it has, even when it is cut off.

use std::collections::BTreeMap;

use axum::extract::State;
use quotamesh_protocol::Index;
use quotamesh_protocol::catalog::overrides::find_limit;
use quotamesh_protocol::catalog::{Conflict, Draft, LimitsFile, QuantityFields, Version, worst_case};
use quotamesh_protocol::charter::{ActiveLimit, Charter};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{page_size, timestamp};
use crate::catalog::Editor;
use crate::catalog::editing::waiting_for;
use crate::http::{Json, Path, Problem, Query};

#[derive(Serialize, ToSchema)]
pub(super) struct LimitList {
    config_version: u64,
    limits: Vec<LimitSummary>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct LimitSummary {
    name: String,
    resource: String,
    per: Vec<String>,
    /// `rate` and `burst`, `budget`, `allocation` or `concurrent`, as in the limits file.
    #[serde(flatten)]
    #[schema(value_type = Object)]
    quantity: QuantityFields,
    unit: Option<String>,
    adjustable: bool,
    worst_case: String,
    file_overrides: usize,
    api_overrides: usize,
    /// The nodes that have yet to confirm the limit's last change.
    waiting_for: Vec<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct CatalogView {
    /// The version shown.
    pub config_version: u64,
    /// That version, as a limits file.
    pub file: String,
    /// The nodes that have yet to confirm the latest change.
    pub waiting_for: Vec<String>,
    /// Limits with an edit that the leader has not activated yet.
    pub held: Vec<String>,
    /// Limits with a conflict to settle.
    pub conflicts: Vec<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct History {
    /// The newest first.
    pub versions: Vec<VersionView>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct VersionView {
    pub version: u64,
    pub time: String,
    pub authors: Vec<String>,
    pub reasons: Vec<String>,
    /// Such as `change tenant-api`.
    pub changes: Vec<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct Conflicts {
    pub conflicts: Vec<ConflictView>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct ConflictView {
    pub name: String,
    pub cause: String,
    /// The value that stays active meanwhile, as TOML; empty if there is none.
    pub active: String,
    pub edits: Vec<DraftView>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct DraftView {
    pub id: String,
    pub author: String,
    pub time: String,
    pub reason: Option<String>,
    pub reset: bool,
    /// As TOML; empty for a removal.
    pub value: String,
}

#[derive(Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(crate) struct AtVersion {
    /// The active one if absent.
    pub version: Option<u64>,
}

#[derive(Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(crate) struct HistoryPage {
    /// Only versions older than this one.
    pub before: Option<u64>,
    pub count: Option<usize>,
}

/// `awaited` saves working out the same answer for every limit of one edit.
fn summary(charter: &Charter, active: &ActiveLimit, awaited: &mut BTreeMap<Index, Vec<String>>) -> LimitSummary {
    let limit = &active.limit;
    let is_settled = active.changed <= charter.in_force && active.next_mode.is_none();
    let mut pending = || awaited.entry(active.changed).or_insert_with(|| waiting_for(charter, active.changed)).clone();
    LimitSummary {
        name: limit.name.clone(),
        resource: limit.resource.clone(),
        per: limit.per.clone(),
        quantity: QuantityFields::of(&limit.quantity, None),
        unit: limit.unit.clone(),
        adjustable: limit.adjustable,
        worst_case: worst_case::describe(limit, &limit.quantity, Some(charter.present().count() as u64)),
        file_overrides: limit.overrides.len(),
        api_overrides: active.key_overrides.len(),
        waiting_for: if is_settled { Vec::new() } else { pending() },
    }
}

/// List the active limits
#[utoipa::path(get, path = "/v1/limits", responses((status = 200, description = "The limits", body = LimitList)))]
pub(super) async fn limits(State(editor): State<Editor>) -> Json<LimitList> {
    let charter = editor.node.charter();
    let mut awaited = BTreeMap::new();
    let limits = charter.live_limits().map(|active| summary(&charter, active, &mut awaited)).collect();
    Json(LimitList { config_version: charter.version, limits })
}

/// Read one active limit
#[utoipa::path(get, path = "/v1/limits/{name}", params(("name" = String, Path)),
    responses((status = 200, description = "The limit", body = LimitSummary)))]
pub(super) async fn limit(
    State(editor): State<Editor>,
    Path(name): Path<String>,
) -> Result<Json<LimitSummary>, Problem> {
    let charter = editor.node.charter();
    Ok(Json(summary(&charter, find_limit(&charter, &name)?, &mut BTreeMap::new())))
}

/// Read a version of the catalog as a limits file, and what is not yet in force
#[utoipa::path(get, path = "/v1/catalog", params(AtVersion),
    responses((status = 200, description = "The catalog", body = CatalogView)))]
pub(super) async fn catalog(
    State(editor): State<Editor>,
    Query(at): Query<AtVersion>,
) -> Result<Json<CatalogView>, Problem> {
    if at.version.is_some() {
        editor.refresh().await;
    }
    let view = editor.with(move |catalog, charter| {
        let file =
            at.version.map_or_else(|| Ok(LimitsFile::active(charter)), |number| catalog.file_at(charter, number))?;
        let review = catalog.review(charter);
        Ok(Json(CatalogView {
            config_version: at.version.unwrap_or(charter.version),
            file: file.to_toml(),
            waiting_for: waiting_for(charter, charter.to_settle.catalog),
            held: review.ready.keys().map(ToString::to_string).collect(),
            conflicts: review.conflicts.keys().map(ToString::to_string).collect(),
        }))
    });
    view.await
}

/// List the catalog's versions
#[utoipa::path(get, path = "/v1/catalog/history", params(HistoryPage),
    responses((status = 200, description = "The versions", body = History)))]
pub(super) async fn history(
    State(editor): State<Editor>,
    Query(page): Query<HistoryPage>,
) -> Result<Json<History>, Problem> {
    let count = page_size(page.count)?;
    let view = |version: Version| VersionView {
        version: version.number,
        time: timestamp(version.time_ms),
        authors: version.authors.iter().map(|author| author.name.clone()).collect(),
        reasons: version.authors.into_iter().filter_map(|author| author.reason).collect(),
        changes: version.changes.iter().map(|(subject, effect)| format!("{} {subject}", effect.as_str())).collect(),
    };
    editor.refresh().await;
    let versions = editor.with(move |catalog, charter| {
        let older = catalog.history(charter).skip_while(|version| page.before.is_some_and(|end| version.number >= end));
        older.take(count).map(view).collect()
    });
    Ok(Json(History { versions: versions.await }))
}

/// List the conflicting edits that wait for a person
#[utoipa::path(get, path = "/v1/catalog/conflicts",
    responses((status = 200, description = "The conflicts", body = Conflicts)))]
pub(super) async fn conflicts(State(editor): State<Editor>) -> Json<Conflicts> {
    editor.refresh().await;
    let side = |draft: Draft| DraftView {
        id: draft.id(),
        value: draft.value.to_toml(),
        reset: draft.reset,
        author: draft.author.name,
        time: timestamp(draft.author.time_ms),
        reason: draft.author.reason,
    };
    let view = move |conflict: Conflict| ConflictView {
        name: conflict.subject.to_string(),
        cause: conflict.cause,
        active: conflict.active.to_toml(),
        edits: conflict.drafts.into_iter().map(side).collect(),
    };
    let conflicts =
        editor.with(move |catalog, charter| catalog.review(charter).conflicts.into_values().map(view).collect());
    Json(Conflicts { conflicts: conflicts.await })
}
