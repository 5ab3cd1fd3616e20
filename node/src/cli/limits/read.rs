//! `limits show`, `history` and `conflicts`.

use crate::catalog::api::views::{AtVersion, CatalogView, ConflictView, Conflicts, History, HistoryPage};
use crate::cli::client::Admin;
use crate::cli::output;

pub(super) async fn show(admin: &Admin, version: Option<u64>) -> anyhow::Result<()> {
    admin.show(&admin.get(&["v1", "catalog"], &AtVersion { version }).await?, |view: &CatalogView| {
        output::line(format_args!("# Version {}", view.config_version))?;
        for (what, names) in [
            ("The latest change is pending, waiting for", &view.waiting_for),
            ("Held until the leader is reached", &view.held),
            ("In conflict (see `quotamesh limits conflicts`)", &view.conflicts),
        ] {
            if !names.is_empty() {
                output::line(format_args!("# {what}: {}", names.join(", ")))?;
            }
        }
        output::line("")?;
        view.file.lines().try_for_each(output::line)
    })
}

pub(super) async fn history(admin: &Admin, before: Option<u64>, count: usize) -> anyhow::Result<()> {
    let page = HistoryPage { before, count: Some(count) };
    admin.show(&admin.get(&["v1", "catalog", "history"], &page).await?, |history: &History| {
        let rows = history.versions.iter().map(|version| {
            let [authors, reasons, changes] =
                [&version.authors, &version.reasons, &version.changes].map(|all| all.join(", "));
            vec![version.version.to_string(), version.time.clone(), authors, reasons, changes]
        });
        output::table(&["version", "time", "by", "reason", "changes"], rows)
    })
}

pub(super) async fn conflicts(admin: &Admin) -> anyhow::Result<()> {
    admin.show(&admin.get(&["v1", "catalog", "conflicts"], &()).await?, |Conflicts { conflicts }: &Conflicts| {
        conflicts.iter().try_for_each(print_conflict)?;
        output::line(match conflicts.is_empty() {
            true => "No conflicts.",
            false => "Choose with `quotamesh limits settle NAME --keep active`, or `--keep ID`.",
        })
    })
}

fn print_conflict(conflict: &ConflictView) -> anyhow::Result<()> {
    let column = |heading: [String; 4], value: &str| -> Vec<String> {
        let value = if value.is_empty() { "(no such limit)" } else { value };
        heading.into_iter().chain(value.lines().map(str::to_owned)).collect()
    };
    let mut columns = vec![column(["active", "", "", ""].map(str::to_owned), &conflict.active)];
    columns.extend(conflict.edits.iter().map(|edit| {
        let id = format!("{}{}", edit.id, if edit.reset { " (with a reset)" } else { "" });
        column([id, edit.author.clone(), edit.time.clone(), edit.reason.clone().unwrap_or_default()], &edit.value)
    }));
    let height = columns.iter().map(Vec::len).max().unwrap_or(0);
    let row = |at: usize| {
        let label = ["keep", "by", "time", "reason"].get(at).copied().unwrap_or_default().to_owned();
        [label].into_iter().chain(columns.iter().map(|column| column.get(at).cloned().unwrap_or_default())).collect()
    };
    output::line(format_args!("{}: {}", conflict.name, conflict.cause))?;
    output::table(&[vec!["", "now"], vec!["edit"; conflict.edits.len()]].concat(), (0..height).map(row))?;
    output::line("")
}
