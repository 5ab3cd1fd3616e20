use fastrand::Rng;

use super::*;
use crate::Span;
use crate::limit::{Calendar, OnPartition, Over, Override, Pattern, Period, Price, Quantity, Rate, Selector};
use crate::units::MAX_AMOUNT;

const SAMPLE: &str = r#"[[limit]]
name = "calls"
resource = "api"
per = ["tenant"]
when = { plan = ["pro", "team-*"] }
rate = "30000/min"
burst = 6000

[[limit.override]]
when = { tenant = "acme" }
rate = "60000/min"

[[limit]]
name = "tokens"
resource = "tokens"
per = ["org"]
budget = "50000000/month"
timezone = "Asia/Tokyo"
soft = [0.8, 0.95]

[[limit.override]]
when = { org = 7 }
anchor_day = 15

[[resource]]
name = "api"
unmatched = "reject"
"#;

fn complaint(from: &str, to: &str) -> String {
    assert!(SAMPLE.contains(from), "{from}");
    LimitsFile::parse(&SAMPLE.replacen(from, to, 1)).unwrap_err().to_string()
}

#[test]
fn an_override_takes_what_it_leaves_out_from_its_limit_except_the_burst() {
    let file = LimitsFile::parse(SAMPLE).unwrap();
    let rate = |count, burst| Quantity::Rate(Rate { count, period: Span::from_secs(60), burst });
    assert_eq!(file.limits[0].quantity, rate(30_000, 6_000));
    assert_eq!(file.limits[0].overrides[0].quantity, rate(60_000, 60_000));
    let calendar = Calendar { period: Period::Month, timezone: Some("Asia/Tokyo".to_owned()), anchor_day: 15 };
    assert_eq!(file.limits[1].overrides[0].quantity, Quantity::Budget { amount: 50_000_000, calendar });
    assert_eq!(file.reject_unmatched, ["api"]);
}

#[test]
fn a_file_reads_the_same_however_it_was_saved_or_typed() {
    for variant in [
        format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n")),
        SAMPLE.replace('\n', "  \n\n\t"),
        SAMPLE.replace("30000/min", "30,000 / Minute").replace("= 6000", "= \"6k\"").replace("50000000", "50M"),
        SAMPLE.replace("[\"tenant\"]", "'tenant'").replace("Asia/Tokyo", "asia/tokyo").replace("0.8", "\"80%\""),
    ] {
        assert_eq!(LimitsFile::parse(&variant), LimitsFile::parse(SAMPLE), "{variant}");
    }
}

#[test]
fn a_mistake_is_reported_with_its_line_and_its_mend() {
    for (from, to, line, mend) in [
        ("burst", "brust", 7, "did you mean `burst`?"),
        ("[[resource]]", "[[resources]]", 25, "did you mean `resource`?"),
        ("\"30000/min\"", "30000/min", 6, "double quotes"),
        ("= 6000", "= 6,000", 7, "double quotes"),
        ("= 6000", "= 6.000", 7, "thousands or a decimal"),
        ("\"calls\"", "“calls”", 2, "curly quotes"),
        ("name = \"tokens\"\n", "", 13, "name: it is missing"),
        ("name = \"tokens\"", "name = \"calls\"", 14, "rename one"),
        ("rate = \"60000/min\"", "max_wait = \"1s\"", 11, "move it above"),
        ("rate = \"60000/min\"", "budget = \"1/day\"", 11, "one kind only"),
        ("tenant = \"acme\"", "plan = \"pro\"", 10, "not in the limit's `per`"),
        ("anchor_day = 15", "budget = \"1/day\"", 23, "keeps its limit's window"),
        ("Asia/Tokyo", "Tokyo", 18, "IANA"),
        ("0.8,", "80,", 19, "\"80%\""),
        ("soft = [0.8, 0.95]", "emergency = 5", 19, "rates only"),
        ("burst = 6000", "over = \"bill\"", 7, "needs `overage_cap`"),
        ("burst = 6000", "over = \"qeue\"", 7, "did you mean `queue`?"),
        ("burst = 6000", "price = 1", 7, "without `over = \"bill\"`"),
        ("burst = 6000", "auto_approve_up_to = 1", 7, "adjustable = true"),
        ("name = \"api\"", "name = \"apj\"", 26, "no limit has the resource"),
    ] {
        let complaint = complaint(from, to);
        assert!(complaint.starts_with(&format!("line {line}: ")) && complaint.contains(mend), "{to}: {complaint}");
    }
}

#[test]
fn a_caption_may_hold_any_spaces_and_joined_emoji() {
    let file = LimitsFile::parse(&SAMPLE.replace("burst = 6000", "unit = 'API\u{a0}calls 👩\u{200d}💻'")).unwrap();
    assert_eq!(file.limits[0].unit.as_deref(), Some("API calls 👩\u{200d}💻"));
}

#[test]
fn limits_on_one_resource_share_a_home() {
    let limit = |name, home| format!("[[limit]]\nname = '{name}'\nresource = 'r'\nconcurrent = 1\nhome = '{home}'\n");
    assert!(LimitsFile::parse(&(limit("a", "eu") + &limit("b", "eu"))).is_ok());
    let complaint = LimitsFile::parse(&(limit("a", "eu") + &limit("b", "us"))).unwrap_err().to_string();
    assert!(complaint.starts_with("line 10: home"), "{complaint}");
}

#[test]
fn a_hundred_thousand_overrides_load_and_as_many_mistakes_give_a_short_report() {
    let mut text = "[[limit]]\nname = 'a'\nresource = 'r'\nper = ['k']\nrate = '1/s'\n".to_owned();
    text.extend((0..100_000).map(|key| format!("[[limit.override]]\nwhen.k = {key}\nburst = 2\n")));
    assert_eq!(LimitsFile::parse(&text).unwrap().limits[0].overrides.len(), 100_000);
    assert_eq!(LimitsFile::parse(&text.replace("burst = 2", "burst = 0")).unwrap_err().0.len(), 20);
}

fn any_quantity(random: &mut Rng, kind: u8) -> Quantity {
    let size = (random.u64(..=MAX_AMOUNT) >> random.u32(..50)).max(1);
    let period = Span::from_millis([1, 1_000, 60_000, 86_400_000][random.usize(..4)] * random.u64(1..=31));
    let timezone = random.bool().then(|| "Europe/Berlin".to_owned());
    match kind {
        0 => Quantity::Rate(Rate { count: random.u64(..100), period, burst: size }),
        1 => Quantity::Budget {
            amount: size,
            calendar: Calendar { period: Period::Quarter, timezone, anchor_day: random.u8(1..=31) },
        },
        2 => Quantity::Allocation(size),
        _ => Quantity::Concurrent(size),
    }
}

fn any_limit(random: &mut Rng, name: &str) -> Limit {
    let when = |random: &mut Rng, mark: usize| {
        let letters = ['a', '*', '"', '\'', '\\', '\n', 'é', '\u{1b}', ' '];
        let text: String = (0..random.usize(..5)).map(|_| letters[random.usize(..letters.len())]).collect();
        Selector([("user.id".to_owned(), vec![Pattern::parse(&format!("{text}{mark}")); random.usize(1..3)])].into())
    };
    let kind = random.u8(..4);
    let price = Price { billionths: random.u64(..), per: random.u64(1..3), currency: Some("EUR".to_owned()) };
    let bill = Over::Bill { overage_cap: random.u64(..9), authorized_by: "sales".to_owned(), price };
    let adjustable = random.bool();
    Limit {
        per: vec!["user.id".to_owned()],
        when: if random.bool() { when(random, 0) } else { Selector::default() },
        unless: if random.bool() { when(random, 1) } else { Selector::default() },
        overrides: (0..random.usize(..4))
            .map(|mark| Override { when: when(random, mark), quantity: any_quantity(random, kind) })
            .collect(),
        on_partition: if kind == 0 && random.bool() { OnPartition::Stop } else { OnPartition::Auto },
        emergency: if kind == 0 { random.u64(..3) } else { 0 },
        max_wait: Span::from_millis(random.u64(..5) * 500),
        over: random.choice([Over::Reject, Over::Queue, Over::Degrade, Over::Shadow, bill]).unwrap(),
        charge_refused: random.bool(),
        home: random.bool().then(|| "eu".to_owned()),
        max_keys: random.u64(1..100),
        soft: vec![random.f64().max(0.01); usize::from(kind == 1)],
        unit: random.bool().then(|| "bytes".to_owned()),
        adjustable,
        auto_approve_up_to: adjustable.then(|| random.u64(..100)),
        ..Limit::new(name, "r", any_quantity(random, kind))
    }
}

#[test]
fn what_is_written_reads_back_the_same() {
    let mut random = Rng::with_seed(1);
    for _ in 0..300 {
        let limits = vec![any_limit(&mut random, "a \"b\""), any_limit(&mut random, "c")];
        let file = LimitsFile { limits, reject_unmatched: vec!["r".to_owned(); random.usize(..2)] };
        assert_eq!(LimitsFile::parse(&file.to_toml()).as_ref(), Ok(&file), "{}", file.to_toml());
    }
}

#[test]
fn a_misspelt_field_is_never_ignored() {
    let mut random = Rng::with_seed(2);
    for _ in 0..300 {
        let text = LimitsFile { limits: vec![any_limit(&mut random, "a")], ..LimitsFile::default() }.to_toml();
        let (at, _) = random.choice(text.match_indices(" = ").collect::<Vec<_>>()).unwrap();
        let line = text[..at].rsplit('\n').next().unwrap();
        if !line.contains(['{', '"']) {
            let complaint = LimitsFile::parse(&format!("{}x{}", &text[..at], &text[at..])).unwrap_err().to_string();
            assert!(complaint.contains(&format!("did you mean `{line}`?")), "{complaint}");
        }
    }
}

#[test]
fn a_damaged_file_is_refused_or_read_as_something_that_can_be_written() {
    let mut random = Rng::with_seed(3);
    for _ in 0..2_000 {
        let mut letters: Vec<char> = SAMPLE.chars().collect();
        for _ in 0..random.usize(1..4) {
            let (at, from) = (random.usize(..letters.len()), random.usize(..letters.len()));
            letters[at] = if random.bool() { letters[from] } else { random.char(..) };
        }
        match LimitsFile::parse(&letters.iter().collect::<String>()) {
            Ok(file) => assert_eq!(LimitsFile::parse(&file.to_toml()), Ok(file)),
            Err(error) => assert!(error.0.iter().all(|mistake| mistake.line <= SAMPLE.lines().count() + 4)),
        }
    }
}
