//! The audit trail.

use serde::{Deserialize, Serialize};

use super::log::{Body, LogId, Stream};
use super::{Cursor, View};

/// Records that one page may pass over.
const MAX_SCANNED: usize = 5_000;
/// Text in one page, past which it ends.
const MAX_PAGE_BYTES: usize = 4 << 20;
/// The longest text that an audit record keeps in one field. Longer text is cut, and says so.
pub const MAX_AUDIT_TEXT_BYTES: usize = 64 << 10;

/// Who did what, when and why.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Audit {
    pub time_ms: i64,
    /// A token's name, or what acted by itself.
    pub actor: String,
    /// A noun and a verb, such as `limit.change` or `increase.approve`.
    pub action: String,
    pub limit: Option<String>,
    /// The key, increase request or member concerned.
    pub subject: Option<String>,
    pub reason: Option<String>,
    pub before: Option<String>,
    pub after: Option<String>,
}

/// Each field that is given must match.
#[derive(Clone, Debug, Default)]
pub struct AuditQuery {
    pub actor: Option<String>,
    /// A whole action, or its noun.
    pub action: Option<String>,
    pub limit: Option<String>,
    pub subject: Option<String>,
    pub from_ms: Option<i64>,
    pub to_ms: Option<i64>,
}

/// A record and its place in a node's chain.
#[derive(Clone, Debug, PartialEq)]
pub struct Audited {
    pub node: String,
    pub number: u64,
    pub audit: Audit,
}

impl AuditQuery {
    fn matches(&self, audit: &Audit) -> bool {
        let is_action = |action: &String| audit.action == *action || audit.action.split('.').next() == Some(action);
        self.actor.as_ref().is_none_or(|actor| audit.actor == *actor)
            && self.action.as_ref().is_none_or(is_action)
            && (self.limit.is_none() || self.limit == audit.limit)
            && (self.subject.is_none() || self.subject == audit.subject)
            && (self.from_ms.unwrap_or(i64::MIN)..self.to_ms.unwrap_or(i64::MAX)).contains(&audit.time_ms)
    }
}

impl View<'_> {
    /// The records after `cursor`, which it moves on, and whether there are more. Each node's are in the order
    /// written, and they are interleaved by time.
    pub fn audit(&self, query: &AuditQuery, cursor: &mut Cursor, most: usize) -> (Vec<Audited>, bool) {
        let next = |log: LogId, first: u64| {
            (first..self.logs.head(log).blocks).find_map(|number| match &self.logs.read(self.disk, log, number)?.body {
                Body::Audit(audit) => Some((log, number, audit.clone())),
                _ => None,
            })
        };
        let logs = self.logs.of_stream(Stream::Audit);
        let mut fronts: Vec<_> = logs.filter_map(|(log, _)| next(log, cursor.of(log))).collect();
        let (mut records, mut bytes) = (Vec::new(), 0);
        for _ in 0..MAX_SCANNED {
            let earliest = (0..fronts.len()).min_by_key(|&front| (fronts[front].2.time_ms, fronts[front].0));
            let Some(earliest) = earliest.filter(|_| records.len() < most && bytes < MAX_PAGE_BYTES) else { break };
            let (log, number, mut audit) = fronts.swap_remove(earliest);
            cursor.0.insert(log.writer, number + 1);
            fronts.extend(next(log, number + 1));
            if query.matches(&audit) {
                bytes += audit.texts().map(|text| text.len()).sum::<usize>();
                records.push(Audited { node: self.name_of(log.writer), number, audit });
            }
        }
        (records, !fronts.is_empty())
    }
}

impl Audit {
    fn texts(&mut self) -> impl Iterator<Item = &mut String> {
        let optional = [&mut self.limit, &mut self.subject, &mut self.reason, &mut self.before, &mut self.after];
        optional.into_iter().flatten().chain([&mut self.actor, &mut self.action])
    }

    pub(super) fn bounded(mut self) -> Audit {
        for text in self.texts() {
            if text.len() > MAX_AUDIT_TEXT_BYTES {
                let kept = text.floor_char_boundary(MAX_AUDIT_TEXT_BYTES);
                *text = format!("{} [{} more bytes]", &text[..kept], text.len() - kept);
            }
        }
        self
    }
}
