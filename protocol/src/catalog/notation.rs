//! Counts, periods and prices as people type them. Each error says what to write instead.

use crate::Span;
use crate::limit::{MAX_RATE_PERIOD, Period, Price};
use crate::units::MAX_AMOUNT;

const BILLION: u64 = 1_000_000_000;
const GROUP_MARKS: [char; 6] = [',', '_', '\'', ' ', '\u{a0}', '\u{202f}'];

/// Units of time in milliseconds, longest first. The first name of each is the one that we write.
const TIME_UNITS: [(u64, &[&str]); 6] = [
    (604_800_000, &["week", "weeks", "w", "wk"]),
    (86_400_000, &["day", "days", "d"]),
    (3_600_000, &["h", "hr", "hrs", "hour", "hours"]),
    (60_000, &["min", "mins", "minute", "minutes", "m"]),
    (1_000, &["s", "sec", "secs", "second", "seconds"]),
    (1, &["ms", "millisecond", "milliseconds"]),
];

const WINDOWS: [(Period, &[&str]); 8] = [
    (Period::Second, &["s", "sec", "second"]),
    (Period::Minute, &["min", "minute"]),
    (Period::Hour, &["h", "hr", "hour", "hourly"]),
    (Period::Day, &["day", "d", "daily"]),
    (Period::Week, &["week", "w", "wk", "weekly"]),
    (Period::Month, &["month", "mo", "monthly"]),
    (Period::Quarter, &["quarter", "quarterly"]),
    (Period::Year, &["year", "y", "yr", "yearly"]),
];

/// `text` in quotes, escaped and cut short, for a message.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// The digits with their marks, and the unit after them.
fn split_unit(text: &str) -> (&str, &str) {
    let is_numeric = |letter: char| letter.is_ascii_digit() || letter == '.' || GROUP_MARKS.contains(&letter);
    let (number, unit) = text.split_at(text.find(|letter| !is_numeric(letter)).unwrap_or(text.len()));
    (number.trim(), unit.trim())
}

/// `number` × `scale`, which must be whole.
fn scaled(number: &str, scale: u64) -> Result<u64, &'static str> {
    const TOO_LARGE: &str = "is too large";
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let groups: Vec<&str> = whole.split(GROUP_MARKS).collect();
    if whole.is_empty() || !fraction.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err("is not a number; write digits, such as 30000");
    }
    let leads_groups = (1..=3).contains(&groups[0].len()) && !groups[0].starts_with('0');
    if groups.len() > 1 && !(leads_groups && groups[1..].iter().all(|group| group.len() == 3)) {
        return Err("has a separator that does not mark thousands; write plain digits, with a point for decimals");
    }
    let fraction = fraction.trim_end_matches('0');
    let divisor = u32::try_from(fraction.len()).ok().and_then(|places| 10_u128.checked_pow(places)).ok_or(TOO_LARGE)?;
    let digits: u128 = (groups.concat() + fraction).parse().map_err(|_| TOO_LARGE)?;
    let product = digits.checked_mul(scale.into()).ok_or(TOO_LARGE)?;
    if product % divisor != 0 {
        return Err("is not a whole number of units; use a smaller unit or, for a rate, a longer period (\"3/2s\")");
    }
    u64::try_from(product / divisor).map_err(|_| TOO_LARGE)
}

/// Whether `number` is a thousand times larger in one country than in another, as 1.500 is.
fn has_one_group(number: &str, mark: char) -> bool {
    number.split_once(mark).is_some_and(|(head, tail)| {
        (1..=3).contains(&head.len()) && !head.starts_with('0') && tail.split(mark).all(|group| group.len() == 3)
    })
}

fn multiplier(unit: &str) -> Option<u64> {
    let lower = unit.to_ascii_lowercase();
    let (prefix, rest) = lower.split_at_checked(1).unwrap_or_default();
    let power = ["k", "m", "g", "t", "p"].iter().position(|known| *known == prefix).map(|at| at as u32 + 1);
    match (power, rest) {
        _ if unit.is_empty() => Some(1),
        // A small m is a thousandth to some and a million to others.
        _ if unit == "m" => None,
        (Some(power), "" | "b") => Some(1_000_u64.pow(power)),
        (Some(power), "i" | "ib") => Some(1_024_u64.pow(power)),
        _ => None,
    }
}

/// `30000`, `30,000`, `50M`, `1.5GiB`.
pub fn parse_count(text: &str) -> Result<u64, String> {
    let fail = |problem: &str| format!("{} {problem}", quoted(text));
    if text.trim().starts_with('-') {
        return Err(fail("is negative; write 0 to allow nothing"));
    }
    let (number, unit) = split_unit(text.trim());
    if number.is_empty() {
        return Err(fail("is not a number; write digits, such as 30000"));
    }
    let scale = multiplier(unit)
        .ok_or_else(|| fail("has an unknown unit; write plain digits, or use k, M, G, T, kB to PB, or KiB to PiB"))?;
    if has_one_group(number, '.') || (scale > 1 && has_one_group(number, ',')) {
        return Err(fail("could be thousands or a decimal; write it without the separator"));
    }
    match scaled(number, scale).map_err(fail)? {
        count @ ..=MAX_AMOUNT => Ok(count),
        _ => Err(fail(&format!("is too large; the most is {MAX_AMOUNT} (1PiB)"))),
    }
}

/// `500ms`, `1.5 s`, `2 hours`; with `bare_unit`, also `min` for one minute.
fn parse_time(text: &str, bare_unit: bool) -> Result<Span, String> {
    let fail = |problem: &str| format!("{} {problem}", quoted(text));
    let (number, unit) = split_unit(text.trim());
    if unit == "M" {
        return Err(fail("could be minutes or months; write \"min\""));
    }
    let lower = unit.to_ascii_lowercase();
    let (millis, _) = (TIME_UNITS.iter().find(|(_, names)| names.contains(&lower.as_str())))
        .ok_or_else(|| fail("is not a length of time; write a number and ms, s, min, h, day or week, as in \"30s\""))?;
    if *millis > 1 && has_one_group(number, ',') {
        return Err(fail("could be thousands or a decimal; write it without the separator"));
    }
    scaled(if number.is_empty() && bare_unit { "1" } else { number }, *millis).map(Span::from_millis).map_err(fail)
}

pub fn parse_span(text: &str) -> Result<Span, String> {
    if text.trim() == "0" { Ok(Span::ZERO) } else { parse_time(text, false) }
}

/// The two sides of `10/min` or `10 per min`.
fn split_per(text: &str) -> Option<(&str, &str)> {
    let in_words = || text.to_ascii_lowercase().find(" per ").map(|at| (&text[..at], &text[at + " per ".len()..]));
    text.split_once('/').or_else(in_words).map(|(count, period)| (count.trim(), period.trim()))
}

fn window_named(name: &str) -> Option<Period> {
    let name = name.to_ascii_lowercase();
    let name = name.strip_prefix('1').unwrap_or(&name).trim();
    WINDOWS.iter().find(|(_, names)| names.contains(&name)).map(|(period, _)| *period)
}

/// `30000/min`, `10/30s`: the count and the period.
pub fn parse_rate(text: &str) -> Result<(u64, Span), String> {
    let (count, period) =
        split_per(text).ok_or_else(|| format!("{} has no period; write it as in \"100/min\"", quoted(text)))?;
    if let Some(Period::Month | Period::Quarter | Period::Year) = window_named(period) {
        return Err(format!("{} varies in length; use `budget` for a calendar window, or \"30day\"", quoted(period)));
    }
    match parse_time(period, true)? {
        span if span > Span::ZERO && span <= MAX_RATE_PERIOD => Ok((parse_count(count)?, span)),
        _ => Err(format!("the period {} is not between 1ms and 31 days; use `budget` for longer", quoted(period))),
    }
}

/// `50000000/month`: the amount and the window.
pub fn parse_budget(text: &str) -> Result<(u64, Period), String> {
    let (amount, window) =
        split_per(text).ok_or_else(|| format!("{} has no window; write it as in \"1000/month\"", quoted(text)))?;
    let period = window_named(window).ok_or_else(|| {
        format!("{} is not a calendar window; write s, min, h, day, week, month, quarter or year", quoted(window))
    })?;
    Ok((parse_count(amount)?, period))
}

/// `0.002`, `0.002 USD`, `USD 2/1M`.
pub fn parse_price(text: &str) -> Result<Price, String> {
    let fail = |problem: &str| format!("{} {problem}", quoted(text));
    let (cost, per) = split_per(text).unwrap_or((text.trim(), "1"));
    let (before, rest) = cost.split_at(cost.find(|letter: char| letter.is_ascii_digit()).unwrap_or(0));
    let (number, after) = split_unit(rest);
    let currency = [before.trim(), after].concat().to_ascii_uppercase();
    let is_code = currency.len() == 3 && currency.bytes().all(|byte| byte.is_ascii_uppercase());
    if !(currency.is_empty() || is_code) || number.contains(',') {
        return Err(fail("is not a price; write a decimal point and a currency code, as in \"0.002 USD/1000\""));
    }
    let billionths = scaled(number, BILLION).map_err(|_| fail("is not a price with at most nine decimal places"))?;
    match parse_count(per)? {
        0 => Err(fail("is a price for no units; write 1 or more after the slash")),
        per => Ok(Price { billionths, per, currency: is_code.then_some(currency) }),
    }
}

/// In the longest unit that divides it: `90s`, `1min`.
pub fn span_text(span: Span) -> String {
    let millis = span.millis_rounded_up();
    match TIME_UNITS.iter().find(|(length, _)| millis > 0 && millis.is_multiple_of(*length)) {
        Some((length, names)) => format!("{}{}", millis / length, names[0]),
        None => "0s".to_owned(),
    }
}

pub fn rate_text(count: u64, period: Span) -> String {
    let period = span_text(period);
    let (number, unit) = split_unit(&period);
    format!("{count}/{}", if number == "1" { unit } else { &period })
}

pub fn window_text(period: Period) -> &'static str {
    WINDOWS.iter().find(|(known, _)| *known == period).expect("every period is listed").1[0]
}

pub fn price_text(price: &Price) -> String {
    let decimal = format!("{}.{:09}", price.billionths / BILLION, price.billionths % BILLION);
    let currency = price.currency.as_ref().map(|code| format!(" {code}")).unwrap_or_default();
    let per = if price.per == 1 { String::new() } else { format!("/{}", price.per) };
    format!("{}{currency}{per}", decimal.trim_end_matches('0').trim_end_matches('.'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_reads_the_same_however_it_is_typed() {
        for text in ["30000/min", "30,000/Min", "30_000 / minute", " 30 000 PER MINUTE ", "30k/m", "30000/60 s"] {
            assert_eq!(parse_rate(text), Ok((30_000, Span::from_secs(60))), "{text}");
        }
    }

    #[test]
    fn sizes_take_decimal_and_binary_units() {
        for (text, count) in [("100GiB", 100 << 30), ("1.5 kib", 1_536), ("2GB", 2_000_000_000), ("1PiB", MAX_AMOUNT)] {
            assert_eq!(parse_count(text), Ok(count), "{text}");
        }
    }

    #[test]
    fn what_could_mean_two_things_is_refused_with_the_cause() {
        for (text, cause) in [
            ("30.000/min", "thousands or a decimal"),
            ("1,500GB/s", "thousands or a decimal"),
            ("1,5/s", "does not mark thousands"),
            ("0,500/s", "does not mark thousands"),
            ("1.5/s", "longer period"),
            ("10/M", "minutes or months"),
            ("10m/s", "unknown unit"),
            ("10/month", "use `budget`"),
            ("10/0s", "between 1ms and 31 days"),
            ("10/32day", "between 1ms and 31 days"),
            ("-1/s", "negative"),
            ("2PiB/s", "too large"),
            ("100", "no period"),
        ] {
            assert!(parse_rate(text).unwrap_err().contains(cause), "{text}: {:?}", parse_rate(text));
        }
        assert!(parse_budget("10/m").unwrap_err().contains("not a calendar window"));
        assert!(parse_span("500").unwrap_err().contains("not a length of time"));
    }

    #[test]
    fn prices_are_exact() {
        let price = Price { billionths: 2_000_000, per: 1_000, currency: Some("USD".to_owned()) };
        for text in ["0.002 USD/1000", "usd 0.002 per 1k", &price_text(&price)] {
            assert_eq!(parse_price(text).as_ref(), Ok(&price), "{text}");
        }
        for text in ["$2", "0,002 EUR", "-1", "1/0", "0.0000000001", ".5"] {
            assert!(parse_price(text).is_err(), "{text}");
        }
    }

    #[test]
    fn no_text_panics() {
        let pieces =
            ["0", "1", "99999999999999999999", ".", ",", " ", "/", " per ", "é", "\u{a0}", "M", "s", "KiB", "-"];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let text: String = (0..random.usize(..7)).map(|_| pieces[random.usize(..pieces.len())]).collect();
            let _ = (parse_budget(&text), parse_price(&text), parse_span(&text));
            if let Ok((count, period)) = parse_rate(&text) {
                assert_eq!(parse_rate(&rate_text(count, period)), Ok((count, period)));
            }
        }
    }
}
