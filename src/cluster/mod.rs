//! A coordinator, its pool of workers, and their client.

mod budget;
pub mod client;
pub(crate) mod coordinator;
pub(crate) mod model;
pub(crate) mod server;
pub(crate) mod services;
mod shares;
pub(crate) mod store;
mod transfer;
pub(crate) mod worker;
