//! Removes files from the store in the background, and keeps trying while the store is down.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::cluster::store::Store;
use crate::error::Quoted;

const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// Past so many waiting lists, the oldest are left for the next coordinator's start.
const BACKLOG_MAX: usize = 4096;

/// Takes lists of paths. A file is removed only once those before it in its list are gone. A path that ends in `/` is an
/// empty folder.
#[derive(Clone)]
pub(super) struct Janitor(mpsc::UnboundedSender<Vec<String>>);

impl Janitor {
    pub(super) fn start(store: Option<Store>, stopped: CancellationToken) -> Self {
        let (sender, lists) = mpsc::unbounded_channel();
        if let Some(store) = store {
            tokio::spawn(stopped.run_until_cancelled_owned(work(store, lists)));
        }
        Self(sender)
    }

    pub(super) fn remove(&self, paths: Vec<String>) {
        drop(self.0.send(paths));
    }
}

async fn work(store: Store, mut lists: mpsc::UnboundedReceiver<Vec<String>>) {
    let (mut backlog, mut has_warned) = (VecDeque::new(), false);
    loop {
        backlog.extend(std::iter::from_fn(|| lists.try_recv().ok()));
        backlog.drain(..backlog.len().saturating_sub(BACKLOG_MAX));
        let next = match backlog.pop_front() {
            None => lists.recv().await,
            next => next,
        };
        let Some(mut paths) = next.map(VecDeque::from) else { return };
        while let Some(path) = paths.front() {
            let removed = if path.ends_with('/') {
                store.remove_unfinished(path).await
            } else {
                store.delete(path).await
            };
            if let Err(cause) = removed {
                if !std::mem::replace(&mut has_warned, true) {
                    tracing::warn!("cannot remove {} yet: {cause}", Quoted(path));
                }
                backlog.push_back(paths.into());
                tokio::time::sleep(RETRY_INTERVAL).await;
                break;
            }
            has_warned = false;
            paths.pop_front();
        }
    }
}
