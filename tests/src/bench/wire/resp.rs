//! Redis's protocol, for commands that answer with a list of integers whose first is 1 for an admission.

use anyhow::Context;

use super::{Protocol, Template};

impl Template {
    pub fn command(words: &[&str]) -> Template {
        let list: String = words.iter().map(|word| format!("${}\r\n{word}\r\n", word.len())).collect();
        Template::new(Protocol::Resp, format!("*{}\r\n{list}", words.len()).into())
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }
}

/// The length of the first reply, and 1 if it is a refusal.
pub(super) fn read(input: &[u8]) -> anyhow::Result<Option<(usize, u64)>> {
    let mut ends = memchr::memchr_iter(b'\n', input).map(|at| at + 1);
    let Some(head) = ends.next() else { return Ok(None) };
    let line = std::str::from_utf8(&input[..head])?.trim_end();
    let count = line.strip_prefix('*').and_then(|count| count.parse::<usize>().ok()?.checked_sub(1));
    let last = count.with_context(|| format!("the server answered {line}"))?;
    Ok(ends.nth(last).map(|end| (end, u64::from(!input[head..].starts_with(b":1\r")))))
}
