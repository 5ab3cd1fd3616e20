//! Reads a CSV file of adjustments.

use std::collections::BTreeMap;

use anyhow::{Context, anyhow, bail};
use clap::ValueEnum;
use quotamesh_protocol::catalog::notation::parse_count;
use quotamesh_protocol::reservation::MAX_REQUEST_ID_BYTES;

use super::adjustments::{AdjustmentAction, AdjustmentBody};
use crate::sheet::{Sheet, SheetRow};

/// What the command line says of the rows that do not say it themselves.
pub(crate) struct Defaults<'a> {
    pub action: AdjustmentAction,
    pub reason: Option<&'a str>,
    pub request_id: Option<&'a str>,
}

/// Each adjustment with its line. `per` gives the labels of each limit that exists; other columns are ignored.
pub(crate) fn parse_adjustments(
    text: &str,
    defaults: &Defaults<'_>,
    per: &BTreeMap<String, Vec<String>>,
) -> anyhow::Result<Vec<(u64, AdjustmentBody)>> {
    let required: &[&str] = if defaults.action == AdjustmentAction::Reset { &["limit"] } else { &["limit", "amount"] };
    let sheet = Sheet::parse(text, required)?;
    let (mut adjustments, mut lines) = (Vec::new(), BTreeMap::new());
    for row in &sheet.rows {
        let body = parse_row(&sheet, row, defaults, per).with_context(|| format!("line {}", row.line))?;
        // Rows are carried out at the same time, so two for one key would have no order.
        if let Some(earlier) = lines.insert((body.limit.clone(), body.labels.clone()), row.line) {
            bail!("lines {earlier} and {} adjust the same key; add them up, or put them in two files", row.line);
        }
        adjustments.push((row.line, body));
    }
    Ok(adjustments)
}

fn parse_row(
    sheet: &Sheet,
    row: &SheetRow,
    defaults: &Defaults<'_>,
    per: &BTreeMap<String, Vec<String>>,
) -> anyhow::Result<AdjustmentBody> {
    let cell = |name: &str| Some(row.cell(sheet.column(name))).filter(|cell| !cell.is_empty());
    let limit = cell("limit").context("limit is empty")?;
    let label = |name: &String| {
        let value = cell(name).with_context(|| format!("{limit:?} counts per {name:?}, and the row has none"))?;
        anyhow::Ok((name.clone(), value.to_owned()))
    };
    let labels = per.get(limit).with_context(|| format!("no limit is named {limit:?}"))?.iter().map(label);
    let action = cell("action").map_or(Ok(defaults.action), |text| {
        AdjustmentAction::from_str(text, true).map_err(|_| anyhow!("action: {text:?} is not import, credit or reset"))
    })?;
    let reason = cell("reason").or(defaults.reason).context("give --reason, or a column named reason")?;
    // The id leaves out the amount, so a file that is corrected and run again is refused, not added twice.
    let derived = format!("file {action:?} {reason}");
    let derived = &derived[..derived.floor_char_boundary(MAX_REQUEST_ID_BYTES)];
    let body = AdjustmentBody {
        request_id: cell("request_id").or(defaults.request_id).unwrap_or(derived).to_owned(),
        limit: limit.to_owned(),
        labels: labels.collect::<Result<_, _>>()?,
        action,
        amount: cell("amount").map(parse_count).transpose().map_err(|error| anyhow!("amount: {error}"))?,
        reason: reason.to_owned(),
    };
    body.change()?;
    Ok(body)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Vec<String>, String> {
        let defaults = Defaults { action: AdjustmentAction::Import, reason: Some("migration"), request_id: None };
        let per = [("tokens".to_owned(), vec!["org".to_owned()])].into();
        let describe = |(line, body): (u64, AdjustmentBody)| {
            format!("{line} {:?} {} {:?}", body.action, body.labels["org"], body.amount)
        };
        let rows = parse_adjustments(text, &defaults, &per).map_err(|error| format!("{error:#}"))?;
        Ok(rows.into_iter().map(describe).collect())
    }

    #[test]
    fn a_spreadsheets_export_is_read_as_meant() {
        let text = "\u{feff}Usage in May\r\nLimit;Org;Amount;Action;Notes\r\ntokens;acme;1,200;;big\r\n;;;;\r\ntokens; 007 ;;Reset;\r\n";
        let rows = parse(text).unwrap();
        assert!(rows[0].ends_with("Import acme Some(1200)") && rows[1].ends_with("Reset 007 None"), "{rows:?}");
    }

    #[test]
    fn each_mistake_names_its_line() {
        for (rows, complaint) in [
            ("tokens,acme,", "line 2: amount: an import"),
            ("tokens,,5", "line 2: \"tokens\" counts per \"org\""),
            ("token,acme,5", "line 2: no limit is named"),
            ("tokens,acme,-5", "line 2: amount:"),
            ("tokens,acme,1,200", "line 2: it has more cells"),
            ("tokens,acme,5\ntokens,acme,6", "lines 2 and 3"),
        ] {
            let error = parse(&format!("limit,org,amount\n{rows}\n")).unwrap_err();
            assert!(error.starts_with(complaint), "{error}");
        }
    }
}
