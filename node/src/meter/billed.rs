//! Reads a billing system's CSV.

use anyhow::{Context, anyhow, bail, ensure};
use csv::{ReaderBuilder, StringRecord};
use jiff::tz::TimeZone;
use quotamesh_protocol::catalog::notation::parse_count;
use quotamesh_protocol::meter::{Billed, MAX_BILLED_ROWS};

use super::text::{parse_time, unguarded};

const COLUMNS: [&str; 4] = ["limit", "key", "window_start", "used"];
/// Rows of titles and notes that may come before the header.
const MAX_PREAMBLE_ROWS: usize = 20;

/// Times without an offset are in `zone`.
pub(crate) fn parse_billed(text: &str, zone: &TimeZone) -> anyhow::Result<Vec<Billed>> {
    for delimiter in *b",;\t|" {
        let reader =
            ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(text.as_bytes());
        let mut records = reader.into_records();
        let mut preamble = records.by_ref().take(MAX_PREAMBLE_ROWS).flatten();
        let Some((header, columns)) = preamble.find_map(|row| columns_of(&row).map(|columns| (row, columns))) else {
            continue;
        };
        let names: Vec<String> = header.iter().map(column_name).collect();
        if let Some(name) = COLUMNS.iter().find(|name| names.iter().filter(|other| other == name).count() > 1) {
            bail!("two columns are named {name}");
        }
        let mut rows = Vec::new();
        for record in records {
            let record = record?;
            if !record.iter().all(|cell| cell.trim().is_empty()) && columns_of(&record) != Some(columns) {
                let line = record.position().map_or(0, csv::Position::line);
                rows.push(parse_row(&record, header.len(), columns, zone).with_context(|| format!("line {line}"))?);
                ensure!(rows.len() <= MAX_BILLED_ROWS, "it has more than {MAX_BILLED_ROWS} rows; split it by window");
            }
        }
        ensure!(!rows.is_empty(), "it has a header and no rows");
        return Ok(rows);
    }
    bail!("no header names the columns {}", COLUMNS.join(", "))
}

fn column_name(cell: &str) -> String {
    cell.trim().to_lowercase().replace([' ', '-'], "_")
}

fn columns_of(row: &StringRecord) -> Option<[usize; 4]> {
    let [limit, key, start, used] = COLUMNS.map(|name| row.iter().position(|cell| column_name(cell) == name));
    Some([limit?, key?, start?, used?])
}

fn parse_row(row: &StringRecord, width: usize, columns: [usize; 4], zone: &TimeZone) -> anyhow::Result<Billed> {
    let is_spilled = row.iter().skip(width).any(|cell| !cell.trim().is_empty());
    ensure!(!is_spilled, "it has more cells than the header; quote a cell that holds the separator");
    let [limit, key, start, used] = columns.map(|column| unguarded(row.get(column).unwrap_or_default().trim()));
    ensure!(!limit.is_empty(), "limit is empty");
    let (sign, digits) = used.strip_prefix('-').map_or((1, used), |digits| (-1, digits));
    Ok(Billed {
        limit: limit.to_owned(),
        key: key.to_owned(),
        window_start_ms: parse_time(start, zone).map_err(|error| anyhow!("window_start: {error}"))?,
        used: sign * i64::try_from(parse_count(digits).map_err(|error| anyhow!("used: {error}"))?)?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Vec<(String, i64, i64)>, String> {
        let rows = parse_billed(text, &TimeZone::UTC).map_err(|error| format!("{error:#}"))?;
        Ok(rows.into_iter().map(|row| (row.key, row.window_start_ms, row.used)).collect())
    }

    #[test]
    fn files_as_spreadsheets_save_them_read_the_same() {
        for text in [
            "limit,key,window_start,used\ntokens,acme,1970-01-02T00:00:00Z,1200\n",
            "\u{feff}Used;Window Start;Key;Limit;Note\r\n1200;1970-01-02;acme;tokens;\r\n;;;;\r\n",
            "January\n\nlimit\tkey\twindow_start\tused\n tokens \t acme \t1970-01-02 00:00\t1,200",
        ] {
            assert_eq!(read(text), Ok(vec![("acme".to_owned(), 86_400_000, 1_200)]), "{text}");
        }
    }

    #[test]
    fn what_could_be_misread_is_refused_with_its_line() {
        for (row, cause) in [
            ("tokens,acme,01/02/2027,5", "line 2: window_start"),
            ("tokens,acme,2027-01,1.200", "line 2: used"),
            ("tokens,acme,2027-01,1,200", "line 2: it has more cells"),
            ("tokens,acme,2027-01", "line 2: used"),
        ] {
            let error = read(&format!("limit,key,window_start,used\n{row}\n")).unwrap_err();
            assert!(error.starts_with(cause), "{error}");
        }
        assert!(read("limit,key,used\n").unwrap_err().contains("window_start"));
    }
}
