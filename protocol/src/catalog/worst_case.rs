//! The most that a limit can admit, in plain words.

use super::notation::{price_text, span_text, window_text};
use crate::limit::{Kind, Limit, OnPartition, Over, Quantity};

/// `nodes` is the size of the mesh, if it is known.
pub fn describe(limit: &Limit, quantity: &Quantity, nodes: Option<u64>) -> String {
    let extra = if let Over::Bill { overage_cap, .. } = limit.over { overage_cap } else { 0 };
    let size = quantity.size().saturating_add(extra);
    let mut text = match quantity {
        Quantity::Rate(rate) => {
            let (most, period) = (size.saturating_add(rate.count), in_words(&span_text(rate.period)));
            format!("up to {most} in any {period} ({size} at once, then {} each {period})", rate.count)
        }
        Quantity::Budget { calendar, .. } => {
            let (window, zone) =
                (in_words(window_text(calendar.period)), calendar.timezone.as_deref().unwrap_or("UTC"));
            let from =
                if calendar.anchor_day == 1 { String::new() } else { format!(", from day {}", calendar.anchor_day) };
            format!(
                "up to {size} in each calendar {window} ({zone}{from}), so {} around the turn of one",
                size.saturating_mul(2)
            )
        }
        Quantity::Allocation(_) => format!("up to {size} held at once"),
        Quantity::Concurrent(_) => format!("up to {size} running at once"),
    };
    match (limit.emergency, nodes) {
        (0, _) => {}
        (each, None) => text += &format!(", plus {each} for each node that is cut off"),
        (each, Some(nodes)) => {
            text += &format!(", plus {} if all {nodes} nodes are cut off", each.saturating_mul(nodes))
        }
    }
    match &limit.over {
        Over::Bill { price, .. } => {
            text += &format!("; the last {extra} of the {size} are billed at {}", price_text(price))
        }
        Over::Degrade => return format!("no bound: it never refuses, and marks as degraded what is past {size}"),
        Over::Shadow => return format!("no bound: it never refuses, and only counts against {size}"),
        Over::Reject | Over::Queue => {}
    }
    if limit.charge_refused {
        text += "; costs reported after the response are charged beyond that";
    }
    text
}

/// `1h` as "hour", and `30s` as "30 seconds".
fn in_words(span: &str) -> String {
    let (count, unit) = span.split_at(span.find(char::is_alphabetic).unwrap_or(0));
    let words = [("ms", "millisecond"), ("s", "second"), ("min", "minute"), ("h", "hour")];
    let word = words.iter().find(|(short, _)| *short == unit).map_or(unit, |(_, word)| word);
    if count.is_empty() || count == "1" { word.to_owned() } else { format!("{count} {word}s") }
}

/// What follows for a limit of which each of `nodes` nodes holds less than one token.
pub fn warning(limit: &Limit, nodes: u64) -> Option<String> {
    let sizes = limit.overrides.iter().map(|rule| &rule.quantity).chain([&limit.quantity]).map(Quantity::size);
    let smallest = sizes.filter(|size| (1..nodes).contains(size)).min()?;
    let is_tiny = (1..nodes).contains(&limit.quantity.size());
    let stops = limit.on_partition == OnPartition::Stop || (limit.on_partition == OnPartition::Auto && is_tiny);
    let consequence = if limit.max_wait.0 == 0 {
        "with `max_wait = \"0s\"` a first request is refused; let it wait"
    } else if limit.quantity.kind() == Kind::Rate && stops && nodes >= 3 {
        "a first request waits for a peer, and a node that is cut off serves nothing"
    } else {
        "a first request waits for a peer, and the last token is out of reach while a node is cut off"
    };
    Some(format!("each of {nodes} nodes holds {smallest}/{nodes} of a token: {consequence}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::LimitsFile;

    fn limit(fields: &str) -> Limit {
        LimitsFile::parse(&format!("[[limit]]\nname = 'a'\nresource = 'r'\n{fields}")).unwrap().limits.remove(0)
    }

    #[test]
    fn the_worst_case_counts_the_burst_the_emergency_tokens_and_the_overage() {
        for (fields, expected) in [
            ("rate = '5/h'", "up to 10 in any hour (5 at once, then 5 each hour)"),
            (
                "rate = '9/30s'\nburst = 1\nemergency = 2",
                "in any 30 seconds (1 at once, then 9 each 30 seconds), plus 6",
            ),
            ("budget = '7/day'", "up to 7 in each calendar day (UTC), so 14"),
            ("concurrent = 4\nover = 'bill'\noverage_cap = 2\nprice = 1\nauthorized_by = 'sales'", "up to 6 running"),
            ("allocation = 4\nover = 'shadow'", "no bound"),
        ] {
            let limit = limit(fields);
            let text = describe(&limit, &limit.quantity, Some(3));
            assert!(text.contains(expected), "{text}");
        }
    }

    #[test]
    fn only_a_share_under_one_token_is_warned_of() {
        assert!(warning(&limit("rate = '2/min'"), 3).unwrap().contains("2/3 of a token"));
        assert_eq!(warning(&limit("rate = '3/min'"), 3).or(warning(&limit("rate = '0/min'"), 3)), None);
    }
}
