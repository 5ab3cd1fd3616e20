//! Changing the catalog as a whole.

use axum::extract::State;
use http::StatusCode;
use quotamesh_protocol::catalog::{Catalog, Difference, Edit, Effect, LimitsFile, Refused, worst_case};
use quotamesh_protocol::charter::Charter;
use quotamesh_protocol::limit::Limit;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{MAX_LARGE_BODY_BYTES, Progress};
use crate::access::Actor;
use crate::catalog::editing::{Conditions, Edited};
use crate::catalog::overdrawn::Overdrawn;
use crate::catalog::{Editor, aside};
use crate::http::{Json, Problem};

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct EditBody {
    /// The text of a limits file, which replaces every limit.
    pub file: Option<String>,
    /// In place of `file`: an earlier version to go back to.
    pub version: Option<u64>,
    /// Limits that start again with no usage and no overrides set through the API.
    pub reset: Vec<String>,
    pub reason: Option<String>,
    /// Refuse the edit unless this is still the active version.
    pub config_version: Option<u64>,
    /// If the leader is out of reach, keep the edit until it is back.
    pub hold: bool,
    /// Accept a file without limits.
    pub allow_empty: bool,
    /// How long to wait for the change to be in force; default 5000.
    pub wait_ms: Option<u64>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct SettleBody {
    pub name: String,
    /// `active`, or the id of one of the edits.
    pub keep: String,
    pub reason: Option<String>,
    pub wait_ms: Option<u64>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct ChangeView {
    pub name: String,
    /// `add`, `change`, `reset`, `remove`, or `withdraw` for a held edit that is taken back.
    #[schema(value_type = String)]
    pub effect: Effect,
    /// As TOML, without the overrides that stay the same.
    pub before: Option<String>,
    pub after: Option<String>,
    /// The change is refused unless `reset` names the limit.
    pub needs_reset: bool,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct Diff {
    pub config_version: u64,
    pub changes: Vec<ChangeView>,
    /// About limits that this mesh would serve badly.
    pub warnings: Vec<String>,
    pub overdrawn: Overdrawn,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct Applied {
    #[serde(flatten)]
    pub progress: Progress,
    pub changes: Vec<ChangeView>,
}

fn warnings(charter: &Charter, limit: &Limit) -> Vec<String> {
    let is_empty = |home: &&String| charter.present().all(|member| member.identity.region != **home);
    let homeless = limit.home.as_ref().filter(is_empty).map(|home| format!("no node is in its home, {home:?}"));
    let small = worst_case::warning(limit, charter.present().count() as u64);
    homeless.into_iter().chain(small).map(|warning| format!("{}: {warning}", limit.name)).collect()
}

fn views(differences: &[Difference]) -> Vec<ChangeView> {
    let view = |difference: &Difference| {
        let ([before, after], Difference { subject, effect, needs_reset, .. }) = (difference.excerpts(), difference);
        ChangeView { name: subject.to_string(), effect: *effect, before, after, needs_reset: *needs_reset }
    };
    differences.iter().map(view).collect()
}

impl EditBody {
    /// Parses the file now, so that a bad one is refused at once, and looks an old version up later.
    async fn edit(&mut self) -> Result<impl FnOnce(&Catalog, &Charter) -> Result<Edit, Refused> + use<>, Problem> {
        let (version, reset) = (self.version, self.reset.drain(..).collect());
        let parsed = match (self.file.take(), version) {
            (Some(text), None) => aside(move || LimitsFile::parse(&text)).await,
            (None, Some(_)) => Ok(LimitsFile::default()),
            _ => return Err(Problem::bad_request("file", "give either `file` or `version`")),
        };
        let parsed = parsed.map_err(|error| Problem::bad_request("file", error))?;
        Ok(move |catalog: &Catalog, charter: &Charter| {
            Ok(Edit { file: version.map_or(Ok(parsed), |number| catalog.file_at(charter, number))?, reset })
        })
    }
}

async fn answer(editor: &Editor, edited: Edited, wait_ms: Option<u64>) -> (StatusCode, Json<Applied>) {
    let Edited { differences, index } = edited;
    let (progress, changes) = tokio::join!(editor.progress(index, wait_ms), aside(move || views(&differences)));
    (progress.status(), Json(Applied { progress, changes }))
}

/// Show what an edit would change, and the keys that already use more than it allows
#[utoipa::path(post, path = "/v1/catalog/diff", request_body = EditBody,
    responses((status = 200, description = "Nothing was changed", body = Diff)))]
pub(super) async fn diff(
    State(editor): State<Editor>,
    Json(mut body): Json<EditBody, MAX_LARGE_BODY_BYTES>,
) -> Result<Json<Diff>, Problem> {
    let edit = body.edit().await?;
    let differences = editor.with(|catalog, charter| {
        let differences = catalog.differences(charter, &edit(catalog, charter)?)?;
        Ok::<_, Refused>((charter.version, views(&differences), differences))
    });
    let (config_version, changes, differences) = differences.await?;
    let charter = editor.node.charter();
    let limits = differences.iter().flat_map(|difference| &difference.after.limits);
    let warnings = limits.flat_map(|limit| warnings(&charter, limit)).collect();
    let changed = differences.into_iter().filter(|difference| difference.effect == Effect::Change);
    let overdrawn = editor.overdrawn(changed.flat_map(|difference| difference.after.limits).collect()).await;
    Ok(Json(Diff { config_version, changes, warnings, overdrawn }))
}

/// Replace the limits with a file's, or with an earlier version's
#[utoipa::path(post, path = "/v1/catalog/apply", request_body = EditBody, responses(
    (status = 200, description = "In force at every node", body = Applied),
    (status = 202, description = "Pending, or held", body = Applied)))]
pub(super) async fn apply(
    State(editor): State<Editor>,
    actor: Actor,
    Json(mut body): Json<EditBody, MAX_LARGE_BODY_BYTES>,
) -> Result<(StatusCode, Json<Applied>), Problem> {
    let edit = body.edit().await?;
    let reason = body.reason.or(body.version.map(|number| format!("rollback to version {number}")));
    let conditions = Conditions { hold: body.hold, allow_empty: body.allow_empty, config_version: body.config_version };
    let edited = editor.apply(conditions, editor.author(actor, reason)?, edit).await?;
    Ok(answer(&editor, edited, body.wait_ms).await)
}

/// Settle a conflict
#[utoipa::path(post, path = "/v1/catalog/settle", request_body = SettleBody, responses(
    (status = 200, description = "In force at every node", body = Applied),
    (status = 202, description = "Pending", body = Applied)))]
pub(super) async fn settle(
    State(editor): State<Editor>,
    actor: Actor,
    Json(body): Json<SettleBody>,
) -> Result<(StatusCode, Json<Applied>), Problem> {
    let keep = Some(body.keep).filter(|keep| keep != "active");
    let edited = editor.settle(body.name, keep, editor.author(actor, body.reason)?).await?;
    Ok(answer(&editor, edited, body.wait_ms).await)
}
