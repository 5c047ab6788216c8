//! A part of a test that runs in processes of its own.

use std::process::Command;

use super::process::without_settings;

const MARK: &str = "RUNS_TEST_SCRIPT";

/// This binary, started again to run one closure of one test.
pub(crate) struct Script {
    test: &'static str,
}

impl Script {
    /// What the script writes to standard output follows a line with this.
    pub(crate) const FIRST_LINE: &str = "the script starts";

    /// Call it first in a test, with a closure written there. In a process that [`Self::command`] started, it
    /// runs the closure and exits.
    pub(crate) fn new<F: FnOnce()>(script: F) -> Self {
        if std::env::var_os(MARK).is_some() {
            println!("\n{}", Self::FIRST_LINE);
            script();
            std::process::exit(0);
        }
        let path = std::any::type_name::<F>().split("::{{closure}}").next().unwrap();
        Self { test: path.split_once("::").unwrap().1 }
    }

    pub(crate) fn command(&self) -> Command {
        self.under(without_settings("env"))
    }

    /// In a script, the same script once more.
    pub(crate) fn again() -> Command {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(std::env::args_os().skip(1));
        command
    }

    /// Adds the script to the arguments of a command that starts others.
    pub(crate) fn under(&self, mut starter: Command) -> Command {
        starter
            .arg(std::env::current_exe().unwrap())
            .args(["--exact", self.test, "--nocapture"])
            .env(MARK, "1");
        starter
    }
}
