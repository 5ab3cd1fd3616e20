//! One SVG for a shape: a panel for each design, with what was asked and what it admitted over time.

use quotamesh_protocol::{Span, Time};

use super::{Score, Shape};

const BINS: usize = 150;
const WIDTH: f64 = 900.0;
const PLOT_LEFT: f64 = 250.0;
const PLOT_WIDTH: f64 = 630.0;
const PLOT_HEIGHT: f64 = 72.0;
const HEADER: f64 = 72.0;
const PANEL: f64 = 96.0;
const STYLE: &str = "text{font-family:sans-serif;font-size:12px;fill:#444}.title{font-size:16px;font-weight:bold;fill:#111}\
    .design{font-size:13px;font-weight:bold;fill:#111}.end{text-anchor:end}.over{fill:#b3261e;font-weight:bold}\
    .asked{fill:#dedede}.rival{fill:#7f9bb5}.ours{fill:#2a9d6f}.central{fill:none;stroke:#111;stroke-width:1}";

/// Limits' names come from the user.
fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace(char::is_control, " ")
}

pub fn text(x: f64, y: f64, class: &str, content: &str) -> String {
    format!("<text x=\"{x}\" y=\"{y}\" class=\"{class}\">{}</text>\n", escaped(content))
}

/// The opening of a chart, up to its contents.
pub fn frame(height: f64, title: &str, legend: &str) -> String {
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{WIDTH}\" height=\"{height}\" viewBox=\"0 0 {WIDTH} {height}\">\n\
         <style>{STYLE}</style>\n<rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n{}{}",
        text(20.0, 28.0, "title", title),
        text(20.0, 48.0, "", legend),
    )
}

/// Tokens a second, in each of [`BINS`] equal stretches.
fn binned(amounts: impl Iterator<Item = (Time, f64)>, duration: Span) -> Vec<f64> {
    let (mut bins, seconds) = (vec![0.0; BINS], duration.as_secs_f64() / BINS as f64);
    for (at, tokens) in amounts {
        bins[((at - Time(0)).as_secs_f64() / seconds).min(BINS as f64 - 1.0) as usize] += tokens / seconds;
    }
    bins
}

fn curve(bins: &[f64], highest: f64, floor: f64, class: &str) -> String {
    let point = |(bin, value): (usize, &f64)| {
        let x = PLOT_LEFT + PLOT_WIDTH * bin as f64 / (BINS - 1) as f64;
        format!("{x:.1},{:.1} ", floor - PLOT_HEIGHT * value / highest)
    };
    let points: String = bins.iter().enumerate().map(point).collect();
    let right = PLOT_LEFT + PLOT_WIDTH;
    match class {
        "central" => format!("<polyline class=\"central\" points=\"{points}\"/>\n"),
        _ => format!("<polygon class=\"{class}\" points=\"{PLOT_LEFT},{floor} {points}{right},{floor}\"/>\n"),
    }
}

pub fn draw(shape: &Shape, scores: &[Score]) -> String {
    let duration = shape.duration();
    let asked = binned(shape.arrivals.iter().map(|arrival| (arrival.at, arrival.tokens())), duration);
    let admitted: Vec<_> = scores.iter().map(|score| binned(score.admissions.iter().copied(), duration)).collect();
    let highest = admitted.iter().flatten().chain(&asked).fold(1e-9, |highest, value| value.max(highest));
    let bottom = HEADER + PANEL * scores.len() as f64;
    let legend = "Tokens a second. Grey: asked for. Colour: admitted. Line: admitted by the central bucket.";
    let mut svg = frame(bottom + 12.0, &shape.name, legend);
    for (row, (score, bins)) in scores.iter().zip(&admitted).enumerate() {
        let top = HEADER + PANEL * row as f64;
        let floor = top + PLOT_HEIGHT;
        svg += &curve(&asked, highest, floor, "asked");
        svg += &curve(bins, highest, floor, if row + 1 == scores.len() { "ours" } else { "rival" });
        svg += &curve(&admitted[0], highest, floor, "central");
        svg += &text(PLOT_LEFT - 6.0, top + 8.0, "end", &format!("{highest:.*}", if highest < 10.0 { 2 } else { 0 }));
        svg += &text(PLOT_LEFT - 6.0, floor, "end", "0");
        svg += &text(20.0, top + 14.0, "design", score.design);
        svg += &text(20.0, top + 32.0, "", &format!("{:.2}% served", 100.0 * score.served));
        svg += &text(20.0, top + 48.0, "", &format!("{:.1}% decided locally", 100.0 * score.local));
        svg += &match score.overshoot > 0.0 {
            true => text(20.0, top + 64.0, "over", &format!("over by {:.1}% of the burst", 100.0 * score.overshoot)),
            false => text(20.0, top + 64.0, "", "never over the limit"),
        };
    }
    for fifth in 0..=5 {
        let (fraction, class) = (f64::from(fifth) / 5.0, if fifth == 5 { "end" } else { "" });
        svg += &text(
            PLOT_LEFT + PLOT_WIDTH * fraction,
            bottom - 6.0,
            class,
            &format!("{:.0} s", duration.as_secs_f64() * fraction),
        );
    }
    svg + "</svg>\n"
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::compare::geography::Geography;

    #[test]
    fn a_name_stays_text() {
        let name = "<script>&\u{1b}".to_owned();
        let svg = draw(&Shape { name, limits: Vec::new(), geography: Geography::default(), arrivals: Vec::new() }, &[]);
        assert!(svg.contains(">&lt;script&gt;&amp; </text>"), "{svg}");
    }
}
