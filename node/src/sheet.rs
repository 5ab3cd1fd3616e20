//! Tables as spreadsheets save them: any usual separator, titles above the header, empty rows.

use anyhow::{bail, ensure};
use csv::{ReaderBuilder, StringRecord};

use crate::meter::unguarded;

/// Rows of titles and notes that may come before the header.
const MAX_PREAMBLE_ROWS: usize = 20;

pub(crate) struct Sheet {
    /// As written, without the space around them.
    pub headings: Vec<String>,
    pub rows: Vec<SheetRow>,
}

pub(crate) struct SheetRow {
    pub line: u64,
    cells: StringRecord,
}

fn column_name(heading: &str) -> String {
    heading.trim().to_lowercase().replace([' ', '-'], "_")
}

fn is_header(row: &StringRecord, required: &[&str]) -> bool {
    required.iter().all(|name| row.iter().any(|cell| column_name(cell) == *name))
}

impl Sheet {
    /// The header is the first row that names every one of `required`.
    pub fn parse(text: &str, required: &[&str]) -> anyhow::Result<Sheet> {
        let from_header = |delimiter: u8| {
            let mut reader = ReaderBuilder::new();
            let mut records = reader
                .delimiter(delimiter)
                .has_headers(false)
                .flexible(true)
                .from_reader(text.as_bytes())
                .into_records();
            let header = records.by_ref().take(MAX_PREAMBLE_ROWS).flatten().find(|row| is_header(row, required))?;
            Some((header, records))
        };
        let Some((header, records)) = b",;\t|".iter().copied().find_map(from_header) else {
            bail!("no header names the columns {}", required.join(", "));
        };
        let mut sheet =
            Sheet { headings: header.iter().map(|cell| cell.trim().to_owned()).collect(), rows: Vec::new() };
        let mut names: Vec<String> = header.iter().map(column_name).filter(|name| !name.is_empty()).collect();
        names.sort();
        if let Some([name, _]) = names.array_windows().find(|[one, other]| one == other) {
            bail!("two columns are named {name}");
        }
        for record in records {
            let cells = record?;
            let (line, is_filled) =
                (cells.position().map_or(0, csv::Position::line), |cell: &str| !cell.trim().is_empty());
            ensure!(
                !cells.iter().skip(header.len()).any(is_filled),
                "line {line}: it has more cells than the header; quote a cell that holds the separator"
            );
            if cells.iter().any(is_filled) && !cells.iter().map(column_name).eq(header.iter().map(column_name)) {
                sheet.rows.push(SheetRow { line, cells });
            }
        }
        ensure!(!sheet.rows.is_empty(), "it has a header and no rows");
        Ok(sheet)
    }

    /// Where the column is, however its heading is capitalised or spaced.
    pub fn column(&self, name: &str) -> Option<usize> {
        self.headings.iter().position(|heading| column_name(heading) == column_name(name))
    }
}

impl SheetRow {
    /// Empty if there is no such column.
    pub fn cell(&self, column: Option<usize>) -> &str {
        unguarded(column.and_then(|column| self.cells.get(column)).unwrap_or_default().trim())
    }
}
