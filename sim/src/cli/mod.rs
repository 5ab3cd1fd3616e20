//! The `quotamesh-sim` command.

mod compare;
mod seeds;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

/// Runs quotamesh's protocol in a deterministic simulation.
#[derive(Parser)]
#[command(name = "quotamesh-sim", version)]
enum Command {
    /// Run a range of seeds under faults, and exit non-zero if any breaks a promise
    Fuzz(seeds::Fuzz),
    /// Run one seed again, and print what happens
    Replay(seeds::Replay),
    /// Feed mutated messages, log entries, disks and files to every decoder and parser
    Garble(seeds::Garble),
    /// Run the same arrivals through quotamesh and four rival designs
    Compare(compare::Compare),
    /// Count the bytes that the mesh sends: idle, with many quiet keys, and for each key that borrows
    Traffic(compare::Traffic),
    /// Measure what each fault costs: what is admitted, what is wasted, and how long recovery takes
    Faults,
}

pub fn main() -> ExitCode {
    let out = &mut io::stdout();
    let outcome = match Command::parse() {
        Command::Fuzz(command) => command.run(out),
        Command::Replay(command) => command.run(&mut io::BufWriter::new(out)),
        Command::Garble(command) => command.run(out),
        Command::Compare(command) => command.run(out),
        Command::Traffic(command) => command.run(out),
        Command::Faults => compare::faults(out),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe) {
        eprintln!("error: {error:#}");
    }
    ExitCode::FAILURE
}

/// Prints a Markdown table, with the first column to the left and the others to the right.
fn table(out: &mut dyn Write, headings: &[&str], rows: &[Vec<String>]) -> io::Result<()> {
    let headings: Vec<_> = headings.iter().map(|heading| heading.to_string()).collect();
    let width = |column: usize| rows.iter().chain([&headings]).map(|row| row[column].chars().count()).max();
    let widths: Vec<_> = (0..headings.len()).filter_map(width).collect();
    let rule =
        widths.iter().enumerate().map(|(column, width)| "-".repeat(width - 1) + if column == 0 { "-" } else { ":" });
    for row in [&headings, &rule.collect()].into_iter().chain(rows) {
        for (column, (cell, &width)) in row.iter().zip(&widths).enumerate() {
            if column == 0 { write!(out, "| {cell:<width$} |") } else { write!(out, " {cell:>width$} |") }?;
        }
        writeln!(out)?;
    }
    Ok(())
}
