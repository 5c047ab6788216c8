//! Groups of ranks. The coordinator introduces their members and shows what they report, but never breaks one.

mod registry;
mod service;

pub(super) use self::service::Groups;
