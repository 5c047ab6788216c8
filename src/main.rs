//! The `crossrep` command.

fn main() -> std::process::ExitCode {
    crossrep::cli::main(std::env::args_os()).into()
}
