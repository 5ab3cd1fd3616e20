//! Reads a billing system's CSV.

use anyhow::{Context, anyhow, ensure};
use jiff::tz::TimeZone;
use quotamesh_protocol::catalog::notation::parse_count;
use quotamesh_protocol::meter::{Billed, MAX_BILLED_ROWS};

use super::text::parse_time;
use crate::sheet::Sheet;

const COLUMNS: [&str; 4] = ["limit", "key", "window_start", "used"];

/// Times without an offset are in `zone`.
pub(crate) fn parse_billed(text: &str, zone: &TimeZone) -> anyhow::Result<Vec<Billed>> {
    let sheet = Sheet::parse(text, &COLUMNS)?;
    ensure!(sheet.rows.len() <= MAX_BILLED_ROWS, "it has more than {MAX_BILLED_ROWS} rows; split it by window");
    let columns = COLUMNS.map(|name| sheet.column(name));
    let is_total = |[limit, key, start, _]: &[&str; 4]| {
        start.is_empty() && [limit, key].iter().any(|cell| cell.eq_ignore_ascii_case("total"))
    };
    (sheet.rows.iter().map(|row| (row.line, columns.map(|column| row.cell(column)))))
        .filter(|(_, cells)| !is_total(cells))
        .map(|(line, cells)| parse_row(cells, zone).with_context(|| format!("line {line}")))
        .collect()
}

/// The other ways of writing a date that cannot be misread. `01/02/2027` is not one of them.
fn iso_date(text: &str) -> String {
    let forms = ["%Y/%m/%d", "%d.%m.%Y", "%d %b %Y", "%d-%b-%Y", "%b %d, %Y"];
    let date =
        forms.iter().find_map(|form| jiff::civil::Date::strptime(form, text).ok().filter(|date| date.year() >= 1970));
    date.map_or_else(|| text.to_owned(), |date| date.to_string())
}

fn parse_row([limit, key, start, used]: [&str; 4], zone: &TimeZone) -> anyhow::Result<Billed> {
    ensure!(!limit.is_empty(), "limit is empty");
    let (sign, digits) = used.strip_prefix('-').map_or((1, used), |digits| (-1, digits));
    Ok(Billed {
        limit: limit.to_owned(),
        key: key.to_owned(),
        window_start_ms: parse_time(&iso_date(start), zone).map_err(|error| anyhow!("window_start: {error}"))?,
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
            "limit,key,window_start,used\ntokens,acme,02.01.1970,1200\nTotal,,,1200\n",
            "limit,key,window_start,used\ntokens,acme,2 Jan 1970,1200\n",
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
