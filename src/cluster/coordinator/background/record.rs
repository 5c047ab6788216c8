//! A background run's file in the store. It is written when the run starts, and again when it has finished.

use futures_util::{StreamExt, TryStreamExt, stream};
use prost::Message;

use super::BackgroundRun;
use crate::cluster::model::id::RunId;
use crate::cluster::store::Store;
use crate::error::{Error, Quoted, Result};
use crate::security::Owner;
use crate::wire::proto::pool::v1 as pool;
use crate::wire::proto::v1;

const FORMAT: u32 = 1;
/// A request and its programs are far smaller.
const BYTES_MAX: u64 = 1 << 30;
const READS_AT_ONCE: usize = 16;

fn folder(owner: Owner) -> String {
    format!("{owner}/runs")
}

pub(super) fn path(owner: Owner, id: RunId) -> String {
    format!("{}/{id}.binpb", folder(owner))
}

/// The record of a run that has this description. It has no request yet.
pub(super) fn of(run: &BackgroundRun, description: v1::Run) -> pool::StoredRun {
    pool::StoredRun {
        format: FORMAT,
        run: Some(v1::Run { timelines: Vec::new(), ..description }),
        started_unix_nanos: run.started_unix_nanos,
        request_digest: run.request_digest.clone(),
        ..Default::default()
    }
}

pub(super) async fn write(store: &Store, run: &BackgroundRun, record: &pool::StoredRun) -> Result<()> {
    store.put(&path(run.owner, run.id), record.encode_to_vec()).await
}

/// All of an owner's records. A file that makes no sense is passed over.
pub(super) async fn read_all(store: &Store, owner: Owner) -> Result<Vec<(RunId, pool::StoredRun)>> {
    store.remove_unfinished(&folder(owner)).await?;
    let reads = Vec::from_iter(store.list(&folder(owner)).await?.0.into_iter().map(|file| async move {
        let id = file.path.rsplit('/').next().and_then(|name| name.strip_suffix(".binpb")?.parse().ok());
        let Some(id) = id else { return Ok(None) };
        let bytes = store.get(&file.path, 0..file.bytes.min(BYTES_MAX)).await?;
        let record = pool::StoredRun::decode(&bytes[..]).ok().filter(|record| record.format == FORMAT);
        if record.is_none() {
            tracing::warn!(
                "the store's file {} is no run of format {FORMAT}, and is passed over",
                Quoted(&file.path)
            );
        }
        Ok::<_, Error>(record.map(|record| (id, record)))
    }));
    let records: Vec<_> = stream::iter(reads).buffer_unordered(READS_AT_ONCE).try_collect().await?;
    Ok(records.into_iter().flatten().collect())
}
