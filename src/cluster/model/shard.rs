//! Moving a tensor over a gRPC stream. The sender cuts its bytes into *pieces* of one message each, and the
//! receiver assembles them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use tonic::Streaming;

use crate::cluster::services::limits::PIECE_BYTES;
use crate::error::{Result, error, require};
use crate::tensor::{Shape, Storage, Tensor};

/// How long a transfer may stand still.
pub(crate) const STALL_MAX: Duration = Duration::from_secs(60);

/// How many separate runs of bytes an assembly keeps track of. A sender that cuts a shard in order needs a few for each
/// of its connections.
const RUNS_MAX: usize = 1 << 14;

/// Waits for a transfer's next step, but no longer than it may stand still.
pub(crate) async fn within_stall_limit<T>(step: impl Future<Output = T>) -> Result<T> {
    let stalled = |_| error!(Timeout, "no data came for {} seconds", STALL_MAX.as_secs());
    tokio::time::timeout(STALL_MAX, step).await.map_err(stalled)
}

/// The next message of a transfer, or `None` at its end.
pub(crate) async fn next_piece<T>(messages: &mut Streaming<T>) -> Result<Option<T>> {
    Ok(within_stall_limit(messages.message()).await??)
}

/// Where to cut this many bytes. There is always a first piece, to carry a header.
pub(crate) fn piece_ranges(bytes: usize) -> impl Iterator<Item = Range<usize>> {
    (0..bytes.max(1)).step_by(PIECE_BYTES).map(move |start| start..bytes.min(start + PIECE_BYTES))
}

/// The hash by which a version knows a shard's bytes.
pub(crate) fn hash_of(bytes: &[u8]) -> String {
    format!("{:032x}", xxhash_rust::xxh3::xxh3_128(bytes))
}

/// Joins pieces of any size, in any order, into a tensor, in place.
pub(crate) struct Assembly {
    shape: Shape,
    /// Outside `runs` it may hold another tensor's data.
    storage: Storage,
    /// The start and the end of each run of bytes that has come. No two touch.
    runs: BTreeMap<usize, usize>,
    /// How many bytes the runs have.
    filled: usize,
}

impl Assembly {
    pub(crate) fn new(shape: Shape) -> Result<Self> {
        Ok(Self {
            storage: Storage::to_overwrite(shape.byte_count())?,
            shape,
            runs: BTreeMap::new(),
            filled: 0,
        })
    }

    /// Appends the next piece of a tensor that comes in order. Fails if that is more than the shape takes.
    pub(crate) fn push(&mut self, piece: &[u8]) -> Result<()> {
        self.place(self.filled as u64, piece)
    }

    /// Puts a piece at its offset. Fails if it passes the tensor's end, or differs from bytes that have come before.
    pub(crate) fn place(&mut self, offset: u64, piece: &[u8]) -> Result<()> {
        let (expected, end) = (self.storage.len(), offset.saturating_add(piece.len() as u64));
        require!(
            end <= expected as u64,
            "{} takes {expected} bytes, but at least {end} were sent",
            self.shape
        );
        if piece.is_empty() {
            return Ok(());
        }
        let (start, end) = (offset as usize, end as usize);
        let earlier = self.runs.range(..=end).rev().map(|(&start, &end)| start..end);
        let touched = Vec::from_iter(earlier.take_while(|run| run.end >= start));
        require!(
            !touched.is_empty() || self.runs.len() < RUNS_MAX,
            "the pieces leave more than {RUNS_MAX} gaps; send them closer to their order"
        );
        for run in &touched {
            let (from, to) = (run.start.max(start), run.end.min(end));
            let is_same = self.storage[from..to] == piece[from - start..to - start];
            require!(is_same, "the bytes from {from} to {to} were sent twice, and differ");
        }
        self.storage[start..end].copy_from_slice(piece);
        let mut joined = start..end;
        for run in touched {
            self.runs.remove(&run.start);
            self.filled -= run.len();
            joined = joined.start.min(run.start)..joined.end.max(run.end);
        }
        self.filled += joined.len();
        self.runs.insert(joined.start, joined.end);
        Ok(())
    }

    pub(crate) fn missing_bytes(&self) -> usize {
        self.storage.len() - self.filled
    }

    /// The offset of the first byte that has not come.
    pub(crate) fn first_gap(&self) -> usize {
        self.runs.get(&0).copied().unwrap_or(0)
    }

    pub(crate) fn is_complete(&self) -> bool {
        self.missing_bytes() == 0
    }

    /// Fails unless all bytes have come.
    pub(crate) async fn finish(self) -> Result<Tensor> {
        let Self { shape, storage, filled, .. } = self;
        require!(
            filled == storage.len(),
            "{shape} takes {} bytes, but only {filled} were sent",
            storage.len()
        );
        if filled <= PIECE_BYTES {
            return Ok(Tensor::from_foreign_storage(shape, storage));
        }
        // A tensor of booleans is normalised in a pass over its data, which must not delay heartbeats.
        let finished = tokio::task::spawn_blocking(|| Tensor::from_foreign_storage(shape, storage)).await;
        finished.map_err(|cause| error!(Internal, "{cause}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::ElementType;

    fn assembly(bytes: usize) -> Assembly {
        Assembly::new(Shape::new(ElementType::U8, &[bytes]).unwrap()).unwrap()
    }

    #[tokio::test]
    async fn pieces_may_come_in_any_order_and_overlap() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let bytes = Vec::from_iter((0..random.usize(1..100)).map(|_| random.u8(..)));
            let (mut assembly, mut is_missing) = (assembly(bytes.len()), vec![true; bytes.len()]);
            while !assembly.is_complete() {
                let start = random.usize(..bytes.len());
                let end = bytes.len().min(start + random.usize(..12));
                assembly.place(start as u64, &bytes[start..end]).unwrap();
                is_missing[start..end].fill(false);
                assert_eq!(
                    assembly.missing_bytes(),
                    is_missing.iter().filter(|&&it| it).count(),
                    "seed {seed}"
                );
            }
            assert_eq!(assembly.finish().await.unwrap().as_bytes(), bytes, "seed {seed}");
        }
    }

    #[tokio::test]
    async fn a_piece_that_does_not_fit_is_refused_and_changes_nothing() {
        let mut assembly = assembly(3 * RUNS_MAX);
        for run in 0..RUNS_MAX as u64 {
            assembly.place(2 * run, &[1]).unwrap();
        }
        let end = 3 * RUNS_MAX as u64;
        for (offset, text) in
            [(end - 1, "at least"), (u64::MAX, "at least"), (1, "differ"), (end - 2, "gaps")]
        {
            let refusal = assembly.place(offset, &[2, 2]).unwrap_err().to_string();
            assert!(refusal.contains(text), "{refusal}");
        }
        assert!(
            assembly.finish().await.unwrap_err().to_string().ends_with(&format!("only {RUNS_MAX} were sent"))
        );
    }
}
