//! The audit trail.

use serde::{Deserialize, Serialize};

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

impl Audit {
    pub(super) fn bounded(mut self) -> Audit {
        let optional = [&mut self.limit, &mut self.subject, &mut self.reason, &mut self.before, &mut self.after];
        for text in optional.into_iter().flatten().chain([&mut self.actor, &mut self.action]) {
            if text.len() > MAX_AUDIT_TEXT_BYTES {
                let kept = text.floor_char_boundary(MAX_AUDIT_TEXT_BYTES);
                *text = format!("{} [{} more bytes]", &text[..kept], text.len() - kept);
            }
        }
        self
    }
}
