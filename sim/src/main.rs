use std::process::ExitCode;

fn main() -> ExitCode {
    quotamesh_sim::cli::main()
}
