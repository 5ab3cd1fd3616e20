//! Strict reading of a TOML file, with errors that give the line, the cause and the mend.

use std::fmt;

use serde::Serialize;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::notation::quoted;

/// Mistakes reported at once. More are usually the same one again.
const MAX_MISTAKES: usize = 20;
/// Names of limits, resources, labels, regions and tokens.
pub const MAX_NAME_BYTES: usize = 200;

/// Everything found wrong with a file, in the order of its lines.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct FileError(pub Vec<Mistake>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Mistake {
    pub line: usize,
    /// The cause, then what to write instead.
    pub problem: String,
}

/// A mistake at a byte of the file. Lines are counted only for those that are reported.
#[derive(Debug)]
pub struct Fault {
    at: usize,
    problem: String,
}

/// A table whose field names have been checked.
#[derive(Clone, Copy)]
pub struct Table<'a> {
    fields: &'a DeTable<'a>,
    at: usize,
}

/// A value, with the name that messages about it use.
#[derive(Clone, Copy)]
pub struct Field<'a> {
    pub name: &'a str,
    value: &'a Spanned<DeValue<'a>>,
}

impl std::error::Error for FileError {}

impl fmt::Display for FileError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines: Vec<_> = self.0.iter().map(|Mistake { line, problem }| format!("line {line}: {problem}")).collect();
        f.write_str(&lines.join("\n"))
    }
}

/// Parses `text`, and gives its top level to `read`, which notes in its second argument the faults that it can go on past.
pub fn read_file<T>(
    text: &str,
    max_bytes: usize,
    known: &[&str],
    read: impl FnOnce(Table<'_>, &mut Vec<Fault>) -> Result<T, Fault>,
) -> Result<T, FileError> {
    let text = text.strip_prefix('\u{feff}').unwrap_or(text);
    let mut faults = Vec::new();
    let outcome = if text.len() > max_bytes {
        Err(Fault { at: 0, problem: format!("the file is larger than {} MiB, the most that is read", max_bytes >> 20) })
    } else {
        (DeTable::parse(text).map_err(|error| syntax_fault(text, &error)))
            .and_then(|top| read(Table::checked(top.get_ref(), 0, known, |_| None)?, &mut faults))
    };
    match outcome {
        Ok(value) if faults.is_empty() => return Ok(value),
        Ok(_) => {}
        Err(fault) => faults.push(fault),
    }
    faults.sort_by_key(|fault| fault.at);
    let locate = |Fault { at, problem }| Mistake {
        line: 1 + text.bytes().take(at).filter(|byte| *byte == b'\n').count(),
        problem,
    };
    Err(FileError(faults.into_iter().take(MAX_MISTAKES).map(locate).collect()))
}

fn syntax_fault(text: &str, error: &toml::de::Error) -> Fault {
    let at = text.floor_char_boundary(error.span().map_or(0, |span| span.start));
    let line = text[text[..at].rfind('\n').map_or(0, |end| end + 1)..].lines().next().unwrap_or_default();
    let is_bare = |value: &str| !value.trim().is_empty() && !value.trim().starts_with(['"', '\'', '[', '{']);
    let mend = match line.split_once('=') {
        _ if error.message().contains("duplicate") => "give each field once, and start each entry with [[its heading]]",
        _ if line.contains(['“', '”', '‘', '’', '„']) => "replace the curly quotes with straight ones",
        _ if line.contains(['\u{a0}', '\u{200b}', '\u{feff}']) => "retype the line, which holds an invisible character",
        _ if line.contains('\r') => "save the file with LF or CRLF line ends",
        _ if line.contains('\0') => "save the file as UTF-8",
        Some((_, value)) if is_bare(value) => "put the value in double quotes",
        _ => "the file is TOML: write `field = value`, and start a comment with #",
    };
    Fault { at, problem: format!("{}; {mend}", error.message().trim_end()) }
}

/// What to write in place of `word`: the nearest of `known`, or else all of them.
pub fn suggest(word: &str, known: &[&str]) -> String {
    let plain: String = word.chars().take(MAX_NAME_BYTES).flat_map(char::to_lowercase).collect();
    let nearest = known.iter().map(|name| (strsim::osa_distance(&plain, name), name)).min();
    match nearest.filter(|(distance, name)| *distance <= name.len().div_ceil(3)) {
        Some((_, name)) => format!("did you mean `{name}`?"),
        None => format!("use one of: {}", known.join(", ")),
    }
}

/// Refuses names that would be hard to tell apart or to show.
pub fn check_name(name: &str) -> Result<(), String> {
    match name {
        "" => Err("it is empty; give it a name".to_owned()),
        _ if name.len() > MAX_NAME_BYTES => Err(format!("it is longer than {MAX_NAME_BYTES} bytes; shorten it")),
        _ if name.trim() != name || name.contains(|letter: char| letter.is_control() || is_invisible(letter)) => {
            Err(format!("{} has a space at one end or an invisible character; remove it", quoted(name)))
        }
        _ => Ok(()),
    }
}

fn is_invisible(letter: char) -> bool {
    matches!(letter, '\u{a0}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{feff}')
}

impl<'a> Table<'a> {
    fn checked(
        fields: &'a DeTable<'a>,
        at: usize,
        known: &[&str],
        advise: impl Fn(&str) -> Option<&'static str>,
    ) -> Result<Table<'a>, Fault> {
        let unknown = fields.keys().filter(|name| !known.contains(&name.get_ref().as_ref()));
        let Some(name) = unknown.min_by_key(|name| name.span().start) else { return Ok(Table { fields, at }) };
        let mend = advise(name.get_ref()).map_or_else(|| suggest(name.get_ref(), known), str::to_owned);
        Err(Fault { at: name.span().start, problem: format!("unknown field {}; {mend}", quoted(name.get_ref())) })
    }

    pub fn get(&self, name: &'a str) -> Option<Field<'a>> {
        self.fields.get(name).map(|value| Field { name, value })
    }

    pub fn require(&self, name: &'a str) -> Result<Field<'a>, Fault> {
        self.get(name).ok_or_else(|| self.fault(name, "it is missing; add it under this heading"))
    }

    pub fn optional<T>(
        &self,
        name: &'a str,
        read: impl FnOnce(&Field<'a>) -> Result<T, Fault>,
    ) -> Result<Option<T>, Fault> {
        self.get(name).as_ref().map(read).transpose()
    }

    /// The items of a list that may be absent.
    pub fn items(&self, name: &'a str) -> Vec<Field<'a>> {
        self.get(name).map(|field| field.items()).unwrap_or_default()
    }

    /// A fault at the field `name`, or at the table's heading if there is none.
    pub fn fault(&self, name: &str, problem: impl fmt::Display) -> Fault {
        let at = self.fields.get(name).map_or(self.at, |value| value.span().start);
        Fault { at, problem: format!("{name}: {problem}") }
    }
}

impl<'a> Field<'a> {
    pub fn fault(&self, problem: impl fmt::Display) -> Fault {
        Fault { at: self.value.span().start, problem: format!("{}: {problem}", self.name.escape_debug()) }
    }

    fn mismatch(&self, wanted: &str) -> Fault {
        self.fault(format!("this is a TOML {}; write {wanted}", self.value.get_ref().type_str()))
    }

    /// The items of a list; a lone value counts as a list of one.
    pub fn items(&self) -> Vec<Field<'a>> {
        match self.value.get_ref() {
            DeValue::Array(items) => items.iter().map(|value| Field { value, ..*self }).collect(),
            _ => vec![*self],
        }
    }

    /// A table with only `known` fields. `advise` may explain a stray one better than its spelling does.
    pub fn table(&self, known: &[&str], advise: impl Fn(&str) -> Option<&'static str>) -> Result<Table<'a>, Fault> {
        let fields = self.value.get_ref().as_table().ok_or_else(|| self.mismatch("a [[heading]] with fields"))?;
        Table::checked(fields, self.value.span().start, known, advise)
    }

    /// The fields of a table whose names are the user's own.
    pub fn entries(&self) -> Result<Vec<Field<'a>>, Fault> {
        let fields = self.value.get_ref().as_table().ok_or_else(|| self.mismatch("{ label = \"value\" }"))?;
        Ok(fields.iter().map(|(name, value)| Field { name: name.get_ref(), value }).collect())
    }

    /// Any single value as text, so that `5` and `"5"` read alike.
    pub fn text(&self) -> Result<String, Fault> {
        match self.value.get_ref() {
            DeValue::String(text) => Ok(text.to_string()),
            DeValue::Integer(number) => (i128::from_str_radix(number.as_str(), number.radix()))
                .map(|number| number.to_string())
                .map_err(|_| self.fault("the number is too large")),
            DeValue::Float(number) => Ok(number.as_str().to_owned()),
            DeValue::Boolean(flag) => Ok(flag.to_string()),
            DeValue::Table(_) => Err(self.mismatch("one value, and put a name that holds a dot in quotes")),
            _ => Err(self.mismatch("one value in double quotes")),
        }
    }

    pub fn parse<T>(&self, parse: impl FnOnce(&str) -> Result<T, String>) -> Result<T, Fault> {
        parse(&self.text()?).map_err(|problem| self.fault(problem))
    }

    pub fn as_name(&self) -> Result<String, Fault> {
        self.parse(|name| check_name(name).map(|()| name.to_owned()))
    }

    /// Text that is only shown, never matched, so its kind of spaces does not matter.
    pub fn as_caption(&self) -> Result<String, Fault> {
        let caption = self.text()?.split_whitespace().collect::<Vec<_>>().join(" ");
        check_name(&caption).map_err(|problem| self.fault(problem)).map(|()| caption)
    }

    /// One of a few words, in any case.
    pub fn choice<T: Clone>(&self, choices: &[(&str, T)]) -> Result<T, Fault> {
        self.parse(|text| match choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text.trim())) {
            Some((_, choice)) => Ok(choice.clone()),
            None => {
                let words: Vec<&str> = choices.iter().map(|(word, _)| *word).collect();
                Err(format!("{} is not a choice; {}", quoted(text), suggest(text, &words)))
            }
        })
    }

    pub fn flag(&self) -> Result<bool, Fault> {
        self.choice(&[("true", true), ("false", false)])
    }
}
