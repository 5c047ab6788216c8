//! Sparse pieces of a download, which have only the elements that differ from those of a *base* that the client holds.

use std::ops::Range;

use bytes::Bytes;

use crate::error::{Result, error};
use crate::wire::proto::v1;

/// The bytes that are compared at once. It is a multiple of every element's size.
const STRETCH_BYTES: usize = 32;

/// The piece for a range of `new`, whose ends lie between elements. It is dense if that is shorter.
pub(crate) fn piece(
    base: &[u8],
    new: &Bytes,
    range: Range<usize>,
    element_bytes: usize,
) -> v1::DownloadShardResponse {
    let offset = Some(range.start as u64);
    let (old, dense) = (&base[range.clone()], new.slice(range));
    let (mut gaps, mut values, mut next) = (Vec::new(), Vec::new(), 0);
    let stretches = old.chunks(STRETCH_BYTES).zip(dense.chunks(STRETCH_BYTES));
    for (number, (old, new)) in stretches.enumerate().filter(|(_, (old, new))| old != new) {
        let first = number * STRETCH_BYTES / element_bytes;
        for (index, (old, new)) in (first..).zip(old.chunks(element_bytes).zip(new.chunks(element_bytes))) {
            if old.iter().ne(new) {
                gaps.push((index - next) as u32);
                values.extend_from_slice(new);
                next = index + 1;
            }
        }
        // A gap takes about a byte.
        if values.len() + gaps.len() >= dense.len() {
            return v1::DownloadShardResponse { offset, data: dense, ..Default::default() };
        }
    }
    v1::DownloadShardResponse { offset, data: values.into(), is_sparse: true, gaps, shape: None }
}

/// Writes a piece over the base's bytes in `target`. `offset` is where it belongs.
pub(crate) fn apply(
    target: &mut [u8],
    offset: usize,
    piece: &v1::DownloadShardResponse,
    element_bytes: usize,
) -> Result<()> {
    let mut write = |start: usize, bytes: &[u8]| {
        let place = target.get_mut(start..).and_then(|rest| rest.get_mut(..bytes.len()));
        place
            .map(|place| place.copy_from_slice(bytes))
            .ok_or_else(|| error!(Internal, "a piece passes the shard's end"))
    };
    if !piece.is_sparse {
        return write(offset, &piece.data);
    }
    let mut start = offset;
    for (&gap, value) in piece.gaps.iter().zip(piece.data.chunks(element_bytes)) {
        start = start.saturating_add(gap as usize * element_bytes);
        write(start, value)?;
        start += element_bytes;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;

    #[test]
    fn a_piece_restores_the_new_bytes_and_is_never_much_longer_than_they_are() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (size, share) = (1 << random.usize(..5), random.f64().powi(3));
            let base = Vec::from_iter((0..size * random.usize(..400)).map(|_| random.u8(..)));
            let new = Bytes::from_iter(base.iter().map(|&it| if random.f64() < share { !it } else { it }));
            let (cut, mut restored) = (size * random.usize(..=base.len() / size), base.clone());
            for range in [0..cut, cut..base.len()] {
                let piece = piece(&base, &new, range.clone(), size);
                assert!(piece.encoded_len() <= range.len() + 16, "seed {seed}");
                apply(&mut restored, range.start, &piece, size).unwrap();
            }
            assert_eq!(restored, new, "seed {seed}");
        }
    }

    #[test]
    fn a_piece_that_passes_the_end_is_refused() {
        let piece = v1::DownloadShardResponse {
            is_sparse: true,
            gaps: vec![2],
            data: vec![1, 1].into(),
            ..Default::default()
        };
        assert!(apply(&mut [0; 6], 0, &piece, 2).is_ok());
        assert!(
            apply(&mut [0; 6], 2, &piece, 2).is_err() && apply(&mut [0; 6], usize::MAX, &piece, 2).is_err()
        );
    }
}
