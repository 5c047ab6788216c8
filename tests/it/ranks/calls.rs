//! Every call, against what plain loops compute from all ranks' inputs.

use crossrep::LocalCollective;

use super::*;

/// What is in memory that a call must overwrite.
const STALE: u32 = u32::MAX;

/// No two values of any two ranks are alike.
fn input(rank: usize, len: usize) -> Vec<u32> {
    (0..len).map(|index| ((rank + 1) << 24 | index) as u32).collect()
}

#[track_caller]
fn check_output(expected: &[u32], call: impl FnOnce(&mut [u32]) -> Result<()>) {
    check_in_place(vec![STALE; expected.len()], expected, call);
}

#[track_caller]
fn check_in_place(mut values: Vec<u32>, expected: &[u32], call: impl FnOnce(&mut [u32]) -> Result<()>) {
    call(&mut values).unwrap();
    let wrong = values.iter().zip(expected).position(|(value, expected)| value != expected);
    assert_eq!((wrong, values.len()), (None, expected.len()));
}

pub(super) fn check_every_call(group: &dyn Collective, len: usize) -> Result<()> {
    let (rank, size) = (group.rank(), group.world_size());
    let sum = |len| -> Vec<u32> {
        let add = |total: Vec<u32>, from| {
            total.iter().zip(input(from, len)).map(|(a, b)| a.wrapping_add(b)).collect()
        };
        (0..size).fold(vec![0; len], add)
    };
    let (own, blocks, block) = (input(rank, len), input(rank, len * size), rank * len..(rank + 1) * len);
    let (total, gathered) = (sum(len), (0..size).flat_map(|from| input(from, len)).collect::<Vec<_>>());
    let with_block = |mut whole: Vec<u32>, part: &[u32]| {
        whole[block.clone()].copy_from_slice(part);
        whole
    };
    let own_among_stale = with_block(vec![STALE; len * size], &own);

    check_in_place(own.clone(), &total, |values| group.all_reduce(values, Reduction::Sum));
    check_output(&total, |output| group.all_reduce_into(&own, output, Reduction::Sum));
    let share = &sum(len * size)[block.clone()];
    let expected = with_block(blocks.clone(), share);
    check_in_place(blocks.clone(), &expected, |values| group.reduce_scatter(values, Reduction::Sum));
    check_output(share, |output| group.reduce_scatter_into(&blocks, output, Reduction::Sum));
    check_in_place(own_among_stale.clone(), &gathered, |values| group.all_gather(values));
    check_output(&gathered, |output| group.all_gather_into(&own, output));
    let swapped: Vec<_> =
        (0..size).flat_map(|from| input(from, len * size)[block.clone()].to_vec()).collect();
    check_in_place(blocks.clone(), &swapped, |values| group.all_to_all(values));
    check_output(&swapped, |output| group.all_to_all_into(&blocks, output));
    group.barrier()?;

    // Some ranks have nothing.
    let lens: Vec<usize> = (0..size).map(|from| (from + 2) % 3 * len).collect();
    let ragged: Vec<u32> = (0..size).flat_map(|from| input(from, lens[from])).collect();
    assert!(group.all_gather_ragged(&input(rank, lens[rank]))? == (ragged.clone(), lens.clone()));
    let count = |from: usize, to: usize| (from + 2 * to + 1) % 3 * len;
    let sends = |from| (0..size).map(|to| count(from, to)).collect::<Vec<_>>();
    let outgoing = |from| input(from, sends(from).iter().sum());
    let part = |from| outgoing(from)[sends(from)[..rank].iter().sum()..][..count(from, rank)].to_vec();
    let receives: Vec<usize> = (0..size).map(|from| count(from, rank)).collect();
    check_output(&(0..size).flat_map(part).collect::<Vec<_>>(), |output| {
        group.all_to_all_ragged(&outgoing(rank), &sends(rank), output, &receives)
    });

    let ring: Vec<_> = (0..size).map(|from| (from, (from + 1) % size)).collect();
    for pairs in [&ring[..], &ring[1..], &[(0, 0)], &[]] {
        let source = pairs.iter().find(|pair| pair.1 == rank);
        let expected = source.map_or(vec![0; len], |&(from, _)| input(from, len));
        check_in_place(own.clone(), &expected, |values| group.permute(values, pairs));
        check_output(&expected, |output| group.permute_into(&own, output, pairs));
    }

    for root in 0..size {
        let only_root = |values: &[u32]| if rank == root { values.to_vec() } else { Vec::new() };
        let expected = if rank == root { &total } else { &own };
        check_in_place(own.clone(), expected, |values| group.reduce(values, Reduction::Sum, root));
        check_output(&only_root(&total), |output| group.reduce_into(&own, output, Reduction::Sum, root));
        check_in_place(own.clone(), &input(root, len), |values| group.broadcast(values, root));
        check_output(&input(root, len), |output| group.broadcast_into(&only_root(&own), output, root));
        let (before, after) = if rank == root { (&own_among_stale, &gathered) } else { (&own, &own) };
        check_in_place(before.clone(), after, |values| group.gather(values, root));
        check_output(&only_root(&gathered), |output| group.gather_into(&own, output, root));
        assert!(group.gather_ragged(&input(rank, lens[rank]), root)? == (only_root(&ragged), lens.clone()));
        let share = &input(root, len * size)[block.clone()];
        let (before, after) = if rank == root { (&blocks, &blocks[..]) } else { (&own, share) };
        check_in_place(before.clone(), after, |values| group.scatter(values, root));
        check_output(share, |output| group.scatter_into(&only_root(&blocks), output, root));
    }
    Ok(())
}

#[test]
fn every_call_gives_what_plain_loops_do() {
    for links in Links::ALL {
        for (size, longest) in [(1, 100), (2, 70_001), (3, 20_001), (5, 9_001)] {
            in_group(size, links, |group| {
                [7, longest].into_iter().try_for_each(|len| check_every_call(group, len))
            });
        }
    }
    check_every_call(&LocalCollective, 7).unwrap();
}

#[test]
fn every_call_takes_no_elements_or_fewer_than_there_are_ranks() {
    for links in Links::ALL {
        in_group(5, links, |group| [0, 1, 3].into_iter().try_for_each(|len| check_every_call(group, len)));
    }
    check_every_call(&LocalCollective, 0).unwrap();
}

#[test]
fn a_group_too_large_for_all_ranks_to_watch_each_other_works_alike() {
    in_group(19, Links::Mixed, |group| check_every_call(group, 3));
}

#[test]
fn fused_calls_treat_each_tensor_as_a_call_of_its_own_would() {
    in_group(3, Links::Shm, |group| {
        // Empty, small, too large to pack, and enough for several buckets.
        let lens = [0, 1, 40_000, 5].into_iter().chain([15_000; 10]);
        let tensors =
            |rank| lens.clone().zip(0..).map(|(len, at)| input(rank, len + at)[at..].to_vec()).collect();
        let (mut fused, mut single): (Vec<_>, Vec<_>) = (tensors(group.rank()), tensors(group.rank()));
        group.all_reduce_fused(&mut fused, Reduction::Sum)?;
        single.iter_mut().try_for_each(|tensor| group.all_reduce(tensor, Reduction::Sum))?;
        assert!(fused == single);
        fused = tensors(group.rank());
        group.broadcast_fused(&mut fused, 2)?;
        assert!(fused == tensors(2));
        group.all_reduce_fused::<u32>(&mut [[]; 0], Reduction::Sum)
    });
}

#[test]
fn a_root_that_never_waits_can_make_thousands_of_calls() {
    in_group(3, Links::Mixed, |group| {
        for call in 0..3000 {
            let mut value = [if group.rank() == 0 { call } else { -1 }];
            group.broadcast(&mut value, 0)?;
            assert_eq!(value, [call]);
        }
        Ok(())
    });
}

#[test]
fn arguments_that_all_ranks_get_wrong_are_refused_and_break_nothing() {
    let check = |group: &dyn Collective| {
        let (size, ones) = (group.world_size(), vec![1; group.world_size()]);
        for (outcome, text) in [
            (group.broadcast(&mut [0u8], size), "the root is rank"),
            (group.gather_ragged(&[0u8], usize::MAX).map(drop), "the root is rank"),
            (group.all_reduce(&mut [0u8], Reduction::Mean), "mean"),
            (group.all_reduce_fused(&mut [[0f32]], Reduction::Xor), "xor"),
            (
                group.all_reduce_into(&[0u8; 2], &mut [0], Reduction::Sum),
                "needs an output of 2 elements, but it has 1",
            ),
            (group.all_gather_into(&[0u8], &mut []), "all_gather needs an output of"),
            (group.permute(&mut [0u8], &[(0, 0), (0, 0)]), "rank 0 is a source twice"),
            (group.permute(&mut [0u8], &[(0, size)]), "the target is rank"),
            (group.all_to_all_ragged(&[0u8], &[], &mut [], &[]), "send_counts has 0 counts"),
            (group.all_to_all_ragged(&[0u8; 9], &ones, &mut [], &ones), "but the input has 9 elements"),
            (group.sub_group(&[crossrep::ReplicaGroup::new([0, 0])]).map(drop), "these are not sub-groups"),
            (group.send(&[0u8], group.rank(), 0), "cannot pass a message to itself"),
            (group.start_receive(vec![0u8], size, 0).wait().map(drop), "rank"),
        ] {
            assert_error(&outcome.unwrap_err(), ErrorKind::InvalidArgument, &[text]);
        }
        check_every_call(group, 2)
    };
    check(&LocalCollective).unwrap();
    in_group(2, Links::Shm, |group| {
        let uneven = group.all_to_all(&mut [0u8; 3]).unwrap_err();
        assert_error(&uneven, ErrorKind::InvalidArgument, &["cannot cut 3 elements into 2 equal blocks"]);
        check(group)
    });
}
