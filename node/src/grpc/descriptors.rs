//! Envoy's ordered entries as labels.

use std::borrow::Cow;

use crate::check::Labels;

/// An extra label that lists a descriptor's keys in order, with commas. Through it a limit can ask for exactly
/// those entries, as envoyproxy/ratelimit's rules do, rather than for any descriptor that has them.
pub(super) const KEYS_LABEL: &str = "descriptor_keys";

/// [`KEYS_LABEL`], then one label for each entry. A key that is taken becomes `KEY_2`, then `KEY_3`.
pub(super) fn labels<'a>(entries: impl IntoIterator<Item = (Cow<'a, str>, Cow<'a, str>)>) -> Labels<'a> {
    let mut labels = Labels::new();
    labels.push((KEYS_LABEL.into(), "".into()));
    for (key, value) in entries {
        match &mut labels[..] {
            [(_, keys)] => *keys = key.clone(),
            [(_, keys), ..] => keys.to_mut().extend([",", &key]),
            [] => unreachable!("the first label was pushed above"),
        }
        let (mut name, mut number) = (key.clone(), 1);
        while labels.iter().any(|(taken, _)| *taken == name) {
            number += 1;
            name = format!("{key}_{number}").into();
        }
        labels.push((name, value));
    }
    labels
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_entry_hides_another_or_the_list_of_keys() {
        let entries = [("a", "1"), ("a", "2"), (KEYS_LABEL, "3")].map(|(key, value)| (key.into(), value.into()));
        assert_eq!(
            format!("{:?}", labels(entries)),
            r#"[("descriptor_keys", "a,a,descriptor_keys"), ("a", "1"), ("a_2", "2"), ("descriptor_keys_2", "3")]"#
        );
    }
}
