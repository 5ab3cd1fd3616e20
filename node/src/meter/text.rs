//! Times, lists and tables as the meter's routes and commands read and write them.

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use quotamesh_protocol::request::MAX_LABELS;

use crate::http::Problem;

const DEFAULT_PAGE: usize = 1_000;
const MAX_PAGE: usize = 10_000;

/// Cells are text, but for the columns that hold only numbers.
pub(crate) struct Table {
    pub headings: Vec<String>,
    pub rows: Vec<Vec<String>>,
}

pub(crate) fn timestamp(ms: i64) -> Timestamp {
    Timestamp::from_millisecond(ms).unwrap_or(if ms < 0 { Timestamp::MIN } else { Timestamp::MAX })
}

/// RFC 3339; or a month, a date, or a date and time, in `zone`.
pub(super) fn parse_time(text: &str, zone: &TimeZone) -> Result<i64, String> {
    let civil = || text.parse::<DateTime>().or_else(|_| format!("{text}-01").parse()).ok();
    let time = text.parse::<Timestamp>().ok().or_else(|| zone.to_timestamp(civil()?).ok());
    time.map(Timestamp::as_millisecond)
        .ok_or_else(|| format!("{text:?} is not a time such as 2027-01, 2027-01-31 or 2027-01-31T12:00:00Z"))
}

/// The parameters `from` and `to`.
pub(super) fn parse_range(
    from: &Option<String>,
    to: &Option<String>,
    zone: &TimeZone,
) -> Result<(Option<i64>, Option<i64>), Problem> {
    let parse = |field, text: &Option<String>| {
        let with_hint = |error| Problem::bad_request(field, format_args!("{error}; in a URL, write + as %2B"));
        text.as_deref().map(|text| parse_time(text, zone)).transpose().map_err(with_hint)
    };
    match (parse("from", from)?, parse("to", to)?) {
        (Some(from), Some(to)) if from > to => Err(Problem::bad_request("to", "it is before `from`")),
        range => Ok(range),
    }
}

pub(super) fn page_size(count: Option<usize>) -> Result<usize, Problem> {
    Some(count.unwrap_or(DEFAULT_PAGE))
        .filter(|count| (1..=MAX_PAGE).contains(count))
        .ok_or_else(|| Problem::bad_request("count", format_args!("expected 1 to {MAX_PAGE}")))
}

pub(super) fn parse_cursor(text: &Option<String>) -> Result<quotamesh_protocol::meter::Cursor, Problem> {
    text.as_deref().map_or(Ok(Default::default()), str::parse).map_err(|error| Problem::bad_request("cursor", error))
}

/// Splits at commas. A backslash makes the next character plain.
pub(super) fn split_list(text: &str) -> Vec<String> {
    let (mut items, mut item, mut characters) = (Vec::new(), String::new(), text.chars());
    while let Some(character) = characters.next() {
        match character {
            ',' => items.push(std::mem::take(&mut item)),
            '\\' => item.push(characters.next().unwrap_or('\\')),
            _ => item.push(character),
        }
    }
    items.push(item);
    items
}

/// A parameter that lists labels.
pub(super) fn parse_labels(field: &str, text: &Option<String>) -> Result<Vec<String>, Problem> {
    let items = text.as_deref().filter(|text| !text.is_empty()).map(split_list).unwrap_or_default();
    let too_many = || Problem::bad_request(field, format_args!("it takes at most {MAX_LABELS} labels"));
    Some(items).filter(|items| items.len() <= MAX_LABELS).ok_or_else(too_many)
}

/// The parameter `where`.
pub(crate) fn parse_where(text: &Option<String>) -> Result<Vec<(String, String)>, Problem> {
    let filter = |item: &String| {
        let malformed =
            || Problem::bad_request("where", format_args!("{item:?} is not label:value; write a comma as \\,"));
        item.split_once(':').map(|(name, value)| (name.to_owned(), value.to_owned())).ok_or_else(malformed)
    };
    parse_labels("where", text)?.iter().map(filter).collect()
}

/// `text` as one item of a list.
pub(crate) fn escaped(text: &str) -> String {
    text.replace('\\', "\\\\").replace(',', "\\,")
}

/// Whether a spreadsheet would run the cell. Leading apostrophes are looked past, so that guarding can be undone.
fn is_formula(cell: &str) -> bool {
    let is_number = cell.strip_prefix('-').is_some_and(|digits| digits.parse::<u128>().is_ok());
    !is_number && cell.trim_start_matches(['\'', ' ']).starts_with(['=', '+', '-', '@', '\t', '\r', '\n'])
}

/// Undoes what [`Table::csv`] does to a cell.
pub(crate) fn unguarded(cell: &str) -> &str {
    cell.strip_prefix('\'').filter(|rest| is_formula(rest)).unwrap_or(cell)
}

impl Table {
    pub fn csv(&self) -> String {
        let guarded = |cell: &String| if is_formula(cell) { format!("'{cell}") } else { cell.clone() };
        let mut writer = csv::Writer::from_writer(Vec::new());
        for row in [&self.headings].into_iter().chain(&self.rows) {
            writer.write_record(row.iter().map(guarded)).expect("rows are as long as the headings, and go to memory");
        }
        String::from_utf8(writer.into_inner().expect("it goes to memory")).expect("the cells were text")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_cannot_be_a_formula_or_end_its_row() {
        let cells = ["=1+1", "-5", "-5+1", " @x", "'=x", "a,\"b\"\n", "it's"].map(str::to_owned).to_vec();
        let csv = Table { headings: cells.clone(), rows: Vec::new() }.csv();
        assert_eq!(csv, "'=1+1,-5,'-5+1,' @x,''=x,\"a,\"\"b\"\"\n\",it's\n");
        let read = csv::Reader::from_reader(csv.as_bytes()).headers().unwrap().clone();
        assert_eq!(read.iter().map(unguarded).collect::<Vec<_>>(), cells);
    }

    #[test]
    fn an_item_of_a_list_may_hold_commas() {
        assert_eq!(split_list(&format!("a:b,{}", escaped(r"c:d,e\"))), ["a:b", r"c:d,e\"]);
    }

    #[test]
    fn a_time_without_an_offset_is_in_the_zone_given() {
        let zone = TimeZone::fixed(jiff::tz::offset(1));
        let read = |text| parse_time(text, &zone).map(|ms| timestamp(ms).to_string());
        for text in ["2027-02", "2027-02-01", "2027-02-01 00:00", "2027-01-31T23:00:00Z"] {
            assert_eq!(read(text).unwrap(), "2027-01-31T23:00:00Z");
        }
        assert!(read("01/02/2027").is_err() && read("").is_err());
    }
}
