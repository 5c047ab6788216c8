//! Measures parts that have no public interface, by compiling their modules into this program.
//!
//! `cargo bench --bench internals -- [kernels] [simulate] [--quick]`

#[path = "../../src"]
#[allow(dead_code, unused_imports, unreachable_pub)]
mod library {
    pub(crate) mod collective;
    pub(crate) mod error;
    pub(crate) mod kernel;
    pub(crate) mod system;
    pub(crate) mod tensor;
}
mod kernels;
mod simulate;

use library::{collective, error, kernel, system, tensor};

fn main() -> error::Result<()> {
    let has = |word: &str| std::env::args().any(|argument| argument == word);
    let runs_all = !has("kernels") && !has("simulate");
    if runs_all || has("kernels") {
        kernels::report(has("--quick"))?;
    }
    if runs_all || has("simulate") {
        simulate::report(has("--quick"));
    }
    Ok(())
}
