//! Groups of ranks. The coordinator introduces the members of a group to each other, and shows what they report. It
//! never breaks a group, and a group works on without it.
//!
//! The `registry` forms a group's first epoch, and `succession` forms the later ones. The `directory` puts one owner's under
//! one lock, and the `service` connects that to the ranks' streams.

mod directory;
mod leads;
mod lineages;
mod owners;
mod past_jobs;
mod probe;
mod registry;
mod repeats;
mod service;
#[cfg(test)]
mod simulation;
mod succession;
#[cfg(test)]
mod tests;

pub(crate) use self::owners::Groups;
