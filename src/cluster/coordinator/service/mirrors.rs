//! Connections to workers that close when a client's connection does.
//!
//! A hosted rank can [depend](crate::cluster::model::member::HostedMember::depends_on_connection) on its client's
//! connection. Its worker then sees the same through the relay as without it.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::cluster::coordinator::attachments::WorkerHandle;
use crate::error::Result;
use crate::security::Owner;
use crate::wire::GrpcChannel;
use crate::wire::tuning::Window;

/// The token of the end of a client's connection, that of a worker's leaving the pool, and the client's owner.
type MirrorKey = (CancellationToken, CancellationToken, Owner);

/// A *mirror* is a connection to one worker that stands for one connection from a client.
#[derive(Default)]
pub(super) struct Mirrors(Arc<Mutex<HashMap<MirrorKey, GrpcChannel>>>);

impl Mirrors {
    pub(super) fn channel(
        &self,
        connection_end: CancellationToken,
        worker: &WorkerHandle,
        owner: Owner,
    ) -> Result<GrpcChannel> {
        let (mut open, key) = (self.0.lock(), (connection_end, worker.lost.clone(), owner));
        if let Some(channel) = open.get(&key) {
            return Ok(channel.clone());
        }
        let channel = worker.address.acting_for(owner).connect_lazily(Window::Narrow)?;
        open.insert(key.clone(), channel.clone());
        let mirrors = Arc::clone(&self.0);
        tokio::spawn(async move {
            let (connection_end, worker_lost, _) = &key;
            connection_end.run_until_cancelled(worker_lost.cancelled()).await;
            mirrors.lock().remove(&key);
        });
        Ok(channel)
    }
}
