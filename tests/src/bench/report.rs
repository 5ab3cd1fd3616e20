//! The benchmark's table and chart.

use std::time::Duration;

use quotamesh::cli::output;
use quotamesh_sim::compare::chart::{frame, text};

const BAR_LEFT: f64 = 270.0;
const BAR_WIDTH: f64 = 440.0;
const LINE: f64 = 20.0;
const HEADER: f64 = 60.0;

#[derive(Clone, Debug)]
pub struct Figures {
    pub name: String,
    /// Microseconds of the server's CPU for each decision.
    pub cpu: f64,
    pub per_second: f64,
    /// p50, p99 and p99.9 of a request, at half of `per_second`.
    pub latency: Option<[Duration; 3]>,
}

/// What one row of the benchmark compares.
pub struct Group {
    pub title: String,
    pub figures: Vec<Figures>,
}

pub fn print_table(groups: &[Group]) -> anyhow::Result<()> {
    let row = |Figures { name, cpu, per_second, latency }: &Figures| {
        let busy = format!("{:.0}%", cpu * per_second / 1e4);
        let mut row = vec![name.clone(), format!("{cpu:.2}µs"), format!("{per_second:.0}"), busy];
        row.extend(latency.iter().flatten().map(|latency| format!("{latency:.1?}")));
        row
    };
    let rows = groups.iter().flat_map(|group| &group.figures).map(row);
    output::table(&["server", "cpu each", "a second", "core used", "p50", "p99", "p99.9"], rows)
}

pub fn chart(groups: &[Group]) -> String {
    let (mut body, mut y) = (String::new(), HEADER);
    for group in groups.iter().filter(|group| !group.figures.is_empty()) {
        y += 1.5 * LINE;
        body += &text(20.0, y, "design", &group.title);
        let longest = group.figures.iter().fold(1e-9, |longest, figures| figures.cpu.max(longest));
        for Figures { name, cpu, per_second, .. } in &group.figures {
            y += LINE;
            let (width, top) = (BAR_WIDTH * cpu / longest, y - 11.0);
            let class = if name.starts_with("quotamesh") { "ours" } else { "rival" };
            body += &text(BAR_LEFT - 8.0, y, "end", name);
            body +=
                &format!("<rect class=\"{class}\" x=\"{BAR_LEFT}\" y=\"{top}\" width=\"{width:.1}\" height=\"14\"/>\n");
            body += &text(BAR_LEFT + width + 6.0, y, "", &format!("{cpu:.2} µs, {per_second:.0} a second"));
        }
    }
    frame(y + LINE, "CPU for each decision", "Shorter is better. Each group has its own scale.") + &body + "</svg>\n"
}
