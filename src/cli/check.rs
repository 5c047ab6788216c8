//! `crossrep check`.

#[derive(clap::Args)]
pub(super) struct Args {}

pub(super) fn run(_: Args) -> crate::Result<()> {
    Err(crate::error::error!(Internal, "this subcommand is not built yet"))
}
