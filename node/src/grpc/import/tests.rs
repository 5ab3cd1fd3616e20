use super::*;

fn imported(rules: &str, windows: Windows) -> anyhow::Result<Imported> {
    import(&[("edge.yaml".to_owned(), format!("domain: edge\ndescriptors: {rules}"))], windows)
}

fn limits(rules: &str) -> Vec<Limit> {
    LimitsFile::parse(&imported(rules, Windows::Budgets).unwrap().limits_file).unwrap().limits
}

/// The size and the key of each counter that a descriptor such as `a=1 b=2` is charged to.
fn counters(limits: &[Limit], descriptor: &str) -> Vec<String> {
    let entries = descriptor.split(' ').map(|entry| entry.split_once('=').unwrap());
    let labels = descriptors::labels(entries.map(|(key, value)| (key.into(), value.into())));
    let label = |name: &str| labels.iter().find(|(label, _)| label == name).map(|(_, value)| &**value);
    let counter = |limit: &Limit| {
        let key = limit.key(label).ok()?;
        let own = limit.overrides.iter().find(|rule| rule.when.matches_key(&limit.per, &key));
        Some(format!("{} for {key}", own.map_or(&limit.quantity, |rule| &rule.quantity).size()))
    };
    limits.iter().filter(|limit| limit.applies(label)).filter_map(counter).collect()
}

fn hourly(count: u32) -> String {
    format!("rate_limit: {{unit: hour, requests_per_unit: {count}}}")
}

#[test]
fn an_exact_value_is_tried_first_then_patterns_in_order_then_the_bare_key() {
    let [bare, wide, narrow, exact, other] = [1, 2, 3, 4, 5].map(hourly);
    let limits = limits(&format!(
        "[{{key: a, {bare}}}, {{key: a, value: 'x*', {wide}}}, {{key: a, value: '*y', {narrow}}},
          {{key: a, value: xy, {exact}}}, {{key: a, value: 404, {other}}}]"
    ));
    assert_eq!(counters(&limits, "a=xy"), ["4 for "]);
    assert_eq!(counters(&limits, "a=xxy"), ["2 for xxy"]);
    assert_eq!(counters(&limits, "a=yy"), ["3 for yy"]);
    assert_eq!(counters(&limits, "a=z"), ["1 for z"]);
    assert_eq!(counters(&limits, "a=404"), ["5 for 404"]);
}

#[test]
fn only_the_rule_that_the_last_entry_reaches_applies() {
    let limits = limits(&format!("[{{key: a, {}, descriptors: [{{key: b, {}}}]}}]", hourly(1), hourly(2)));
    assert_eq!(counters(&limits, "a=1"), ["1 for 1"]);
    assert_eq!(counters(&limits, "a=1 b=2"), ["2 for 1,2"]);
    for unmatched in ["b=2", "b=2 a=1", "a=1 c=3", "a=1 b=2 c=3"] {
        assert_eq!(counters(&limits, unmatched), [""; 0], "{unmatched}");
    }
}

#[test]
fn values_are_read_as_written_and_files_of_one_domain_are_merged() {
    let file = |value| format!("domain: d\ndescriptors:\n- key: k\n  value: {value}\n  descriptors:\n  {}", hourly(1));
    let values = ["no", "007", "1.50", "true"];
    let imported = import(&values.map(|value| (String::new(), file(value))), Windows::Budgets).unwrap();
    let limits = LimitsFile::parse(&imported.limits_file).unwrap().limits;
    for value in values {
        assert_eq!(counters(&limits, &format!("k={value}")), ["1 for "]);
    }
}

#[test]
fn there_is_no_backtracking() {
    let limits = limits(&format!("[{{key: a, value: x}}, {{key: a, descriptors: [{{key: b, {}}}]}}]", hourly(1)));
    assert_eq!(counters(&limits, "a=y b=1"), ["1 for y,1"]);
    assert_eq!(counters(&limits, "a=x b=1"), [""; 0]);
}

#[test]
fn share_threshold_gives_a_pattern_one_counter() {
    let limits =
        limits(&format!("[{{key: a, value: 'x*', share_threshold: true, descriptors: [{{key: b, {}}}]}}]", hourly(1)));
    assert_eq!(counters(&limits, "a=x1 b=2"), ["1 for 2"]);
}

#[test]
fn unlimited_exempts_and_zero_blocks() {
    let limits = limits(&format!(
        "[{{key: a, {}}}, {{key: a, value: free, rate_limit: {{unlimited: true}}}}, {{key: a, value: banned, {}}}]",
        hourly(9),
        hourly(0)
    ));
    assert_eq!(counters(&limits, "a=free"), [""; 0]);
    assert_eq!(counters(&limits, "a=banned"), ["0 for banned"]);
}

#[test]
fn units_ignore_case_and_shadow_mode_is_kept() {
    let rules = "[{key: a, shadow_mode: true, rate_limit: {unit: MINUTE, requests_per_unit: 5}}]";
    let limit = &limits(rules)[0];
    assert_eq!(limit.quantity, Quantity::Budget { amount: 5, calendar: Calendar::utc(Period::Minute) });
    assert_eq!(limit.over, Over::Shadow);
    assert!(imported(rules, Windows::Rates).unwrap().limits_file.contains(r#"rate = "5/min""#));
}

#[test]
fn whatever_is_not_carried_over_is_named() {
    let rules = "[{key: a, quota_mode: true, detailed_metric: true, rate_limit: {unit: month, replaces: [{name: b}]}}]";
    let notes = imported(rules, Windows::Budgets).unwrap().notes;
    assert_eq!(notes.len(), 4);
    for (note, word) in notes.iter().zip(["quota_mode", "metrics", "replaces", "calendar month"]) {
        assert!(note.starts_with("edge.a: ") && note.contains(word), "{note}");
    }
}

#[test]
fn a_mistake_names_its_place() {
    for (rules, complaint) in [
        ("[{key: a, rate_limt: {}}]", "line 2"),
        ("[{key: a, rate_limit: {unit: fortnight}}]", "edge.a: the unit is \"fortnight\""),
        ("[{key: a}, {key: a}]", "two descriptors"),
    ] {
        let error = format!("{:#}", imported(rules, Windows::Budgets).err().unwrap());
        assert!(error.contains(complaint), "{error}");
    }
}

/// The tree walk itself: the size of the rule that a descriptor reaches.
fn walked(rules: &[Rule], entries: &[(&str, &str)]) -> Option<u32> {
    let ((key, value), rest) = entries.split_first()?;
    let of_key = || rules.iter().filter(|rule| rule.key == *key);
    let rule = (of_key().find(|rule| rule.value() == Some(value)))
        .or_else(|| of_key().find(|rule| rule.value().is_some_and(|text| Pattern::parse(text).matches(value))))
        .or_else(|| of_key().find(|rule| rule.value().is_none()))?;
    if rest.is_empty() { Some(rule.rate_limit.as_ref()?.requests_per_unit) } else { walked(&rule.descriptors, rest) }
}

fn random_rules(random: &mut fastrand::Rng, depth: usize) -> String {
    let mut choices: Vec<_> =
        ["a", "b"].into_iter().flat_map(|key| ["", "x", "xy", "y", "x*", "*y"].map(|value| (key, value))).collect();
    random.shuffle(&mut choices);
    choices.truncate(if depth == 0 { 0 } else { random.usize(..7) });
    let rules = choices.into_iter().map(|(key, value)| {
        let limit = if random.u8(..4) == 0 { "rate_limit: null".to_owned() } else { hourly(random.u32(..1_000_000)) };
        format!("{{key: {key}, value: '{value}', {limit}, descriptors: {}}}", random_rules(random, depth - 1))
    });
    format!("[{}]", rules.collect::<Vec<_>>().join(", "))
}

#[test]
fn random_trees_decide_as_the_walk_does() {
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..40 {
        let text = random_rules(&mut random, 3);
        let (rules, limits) = (serde_saphyr::from_str::<Vec<Rule>>(&text).unwrap(), limits(&text));
        for _ in 0..60 {
            let entries: Vec<_> = (0..random.usize(1..=3))
                .map(|_| (["a", "b"][random.usize(..2)], ["x", "xy", "y", "xxy", "z"][random.usize(..5)]))
                .collect();
            let descriptor = entries.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(" ");
            let sizes: Vec<u32> = counters(&limits, &descriptor)
                .iter()
                .map(|counter| counter.split(' ').next().unwrap().parse().unwrap())
                .collect();
            assert_eq!(sizes, Vec::from_iter(walked(&rules, &entries)), "{descriptor} in {text}");
        }
    }
}
