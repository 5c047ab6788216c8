//! What a worker holds and runs, as a state machine with no I/O.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use bytesize::ByteSize;

use super::programs::LoadedPrograms;
use crate::cluster::model::buffer::{BufferSpec, Holding};
use crate::cluster::model::id::{BufferId, RunId, SeatId};
use crate::cluster::model::ledger::{Claimant, Ledger, Resources, Unplanned, in_whole_mebibytes};
use crate::error::{Culprit, Error, Result, error};
use crate::security::{Caller, Owner};
use crate::system::heap;
use crate::tensor::{Shape, Tensor};
use crate::wire::proto::pool::v1 as pool;

/// What the graphs in a `Hello` may take. The coordinator does not count those, and a proxy may limit a request to 1 MiB.
const HELLO_GRAPH_BYTES_MAX: u64 = 256 << 10;

/// The state of one shard on this worker.
enum Shard {
    /// Its memory is reserved, and it waits for an upload.
    Empty,
    Uploading,
    /// It is being copied from another worker.
    Arriving,
    Filled(Tensor),
}

/// The shards that this worker has of one buffer, by their numbers.
struct HeldBuffer {
    spec: BufferSpec,
    shards: BTreeMap<usize, Shard>,
}

/// This worker's part of a run that has not ended here.
struct LocalRun {
    /// For each result, the buffer that keeps it, if any.
    destinations: Vec<Option<Holding>>,
    /// Why the coordinator has stopped it, if it has.
    aborted: Option<Error>,
}

/// A worker's shards and runs, and its own ledger of them.
pub(crate) struct LocalState {
    ledger: Ledger,
    buffers: BTreeMap<BufferId, HeldBuffer>,
    runs: BTreeMap<RunId, LocalRun>,
    /// The buffers with a transfer since the last heartbeat.
    used: BTreeSet<BufferId>,
    /// The programs that it keeps for the next coordinator, by their handles.
    kept_programs: BTreeMap<String, pool::KeptProgram>,
    /// What the graphs of those take.
    kept_bytes: u64,
    pub(super) programs: LoadedPrograms,
    /// For the owners that have a cap, the most that their hosted ranks and queued sends may take.
    pub(super) allowances: BTreeMap<Owner, u64>,
    /// Whether it has refused unplanned memory since the last heartbeat.
    pub(super) has_lacked_memory: bool,
}

impl LocalState {
    pub(crate) fn new(capacity: Resources) -> Self {
        Self {
            ledger: Ledger::new(capacity),
            buffers: BTreeMap::new(),
            runs: BTreeMap::new(),
            used: BTreeSet::new(),
            kept_programs: BTreeMap::new(),
            kept_bytes: 0,
            programs: LoadedPrograms::default(),
            allowances: BTreeMap::new(),
            has_lacked_memory: false,
        }
    }

    pub(crate) fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub(crate) fn resize(&mut self, bytes: u64) {
        self.ledger.resize(bytes);
    }

    /// Says whether there are several owners.
    pub(crate) fn set_shared(&mut self, is_shared: bool) {
        self.ledger.shares.is_shared = is_shared;
    }

    /// The kept programs that fit in a `Hello`, and the handles of the others.
    pub(crate) fn kept_programs(&self) -> (Vec<pool::KeptProgram>, Vec<String>) {
        let (mut carried, mut further, mut room) = (Vec::new(), Vec::new(), HELLO_GRAPH_BYTES_MAX);
        for (handle, program) in &self.kept_programs {
            match room.checked_sub(graph_bytes(program)) {
                Some(left) => {
                    room = left;
                    carried.push(program.clone());
                }
                None => further.push(handle.clone()),
            }
        }
        (carried, further)
    }

    /// The answer to a `Recall`.
    pub(crate) fn recall(&self, handle: &str) -> pool::KeptProgram {
        self.kept_programs.get(handle).cloned().unwrap_or_default()
    }

    pub(crate) fn keep_program(&mut self, program: pool::KeptProgram) {
        let handle = program.load.as_ref().map(|load| load.program.clone()).unwrap_or_default();
        self.stop_keeping(&handle);
        self.kept_bytes += graph_bytes(&program);
        self.kept_programs.insert(handle, program);
    }

    pub(crate) fn stop_keeping(&mut self, handle: &str) {
        self.kept_bytes -= self.kept_programs.remove(handle).as_ref().map_or(0, graph_bytes);
    }

    /// What the graphs of its programs take. Only the coordinator's ledger has those, with their owners.
    fn graph_bytes(&self) -> u64 {
        in_whole_mebibytes(self.kept_bytes + self.programs.graph_bytes())
    }

    /// What it has in use, with its programs.
    pub(crate) fn used(&self) -> Resources {
        self.ledger.used()
            + Resources::memory(self.graph_bytes() + in_whole_mebibytes(self.programs.idle_bytes()))
    }

    /// Drops the compiled programs whose memory a claim has taken. Freed arrays may wait for reuse in a quarter of the rest,
    /// and the heap may keep as much.
    fn make_room(&mut self) {
        let free = self.ledger.free().bytes.saturating_sub(self.graph_bytes());
        self.programs.shrink_to(free);
        let quarter = free.saturating_sub(self.programs.idle_bytes()) / 4;
        crate::tensor::allow_spare_bytes(quarter);
        heap::limit_unreturned_bytes(quarter);
    }

    /// Adds to a claim that the coordinator has planned, if it fits in `room`. The coordinator alone decides about slots and shares.
    fn admit(&mut self, claimant: Claimant, owner: Owner, needed: Resources, room: Resources) -> Result<()> {
        // The coordinator may have planned before it counted the latest records.
        let room = room.bytes.saturating_add(self.ledger.records());
        if needed.bytes > room {
            return Err(shortage(needed.bytes, room));
        }
        self.ledger.claim(claimant, owner, self.ledger.claim_of(claimant) + needed);
        self.make_room();
        Ok(())
    }

    fn add_shards(&mut self, holding: Holding, room: Resources, state: fn() -> Shard) -> Result<()> {
        let Holding { spec, shards, .. } = holding;
        let needed = Resources::memory(spec.shard_bytes() * shards.len() as u64);
        self.admit(Claimant::Buffer(spec.id), spec.owner, needed, room)?;
        let buffer = self.buffers.entry(spec.id).or_insert(HeldBuffer { spec, shards: BTreeMap::new() });
        buffer.shards.extend(shards.into_iter().map(|shard| (shard, state())));
        Ok(())
    }

    /// Sets memory aside for shards that a client will upload.
    pub(crate) fn reserve(&mut self, holding: Holding) -> Result<()> {
        let room = self.ledger.free();
        self.add_shards(holding, room, || Shard::Empty)
    }

    /// Sets memory aside for shards that will be fetched. The caller must call [`Self::end_copy`].
    pub(crate) fn begin_copy(&mut self, holding: Holding) -> Result<()> {
        // To save a shard's last copy, an owner may pass its share.
        self.add_shards(holding, self.ledger.free(), || Shard::Arriving)
    }

    /// Fills the shards. Without tensors the copy has failed, and their memory is freed.
    pub(crate) fn end_copy(&mut self, id: BufferId, shards: &[usize], tensors: Option<Vec<Tensor>>) {
        let Some(buffer) = self.buffers.get_mut(&id) else { return };
        match tensors {
            Some(tensors) => {
                buffer.shards.extend(shards.iter().copied().zip(tensors.into_iter().map(Shard::Filled)))
            }
            None => {
                for shard in shards {
                    buffer.shards.remove(shard);
                }
            }
        }
        match buffer.shards.len() as u64 {
            0 => drop(self.forget(id)),
            count => self.ledger.claim(
                Claimant::Buffer(id),
                buffer.spec.owner,
                Resources::memory(buffer.spec.shard_bytes() * count),
            ),
        }
    }

    /// Whether nothing would be lost with this worker.
    pub(crate) fn is_vacant(&self) -> bool {
        self.ledger.claimants().all(|claimant| matches!(claimant, Claimant::Unplanned(..)))
    }

    /// Drops a buffer. It returns the tensors, so that the caller can choose the thread that frees them.
    pub(crate) fn forget(&mut self, buffer: BufferId) -> Vec<Tensor> {
        self.ledger.release(Claimant::Buffer(buffer));
        self.used.remove(&buffer);
        let shards = self.buffers.remove(&buffer).into_iter().flat_map(|buffer| buffer.shards.into_values());
        shards
            .filter_map(|shard| if let Shard::Filled(tensor) = shard { Some(tensor) } else { None })
            .collect()
    }

    /// Describes all shards, for a `Hello`. No copy may be under way.
    pub(crate) fn holdings(&self) -> Vec<pool::Holding> {
        let holding = |HeldBuffer { spec, shards }: &HeldBuffer| {
            let empty = shards.iter().filter(|(_, shard)| !matches!(shard, Shard::Filled(_)));
            pool::Holding {
                empty_shards: empty.map(|(&it, _)| it as u32).collect(),
                ..spec.holding(shards.keys().copied())
            }
        };
        self.buffers.values().map(holding).collect()
    }

    /// Whether the buffer has more than one copy, so that an upload to it must wait for them.
    pub(crate) fn is_copied(&self, buffer: BufferId) -> bool {
        self.buffers.get(&buffer).is_some_and(|buffer| buffer.spec.replication.copies > 1)
    }

    /// The owner of a buffer. To a caller that may not see the buffer, it is unknown.
    pub(crate) fn owner_of(&self, caller: Caller, buffer: BufferId) -> Result<Owner> {
        let owner = self.buffers.get(&buffer).map(|buffer| buffer.spec.owner);
        owner.filter(|&owner| caller.sees(owner)).ok_or_else(|| unknown(buffer))
    }

    /// Notes that a transfer is making progress. Fails if the buffer is gone.
    pub(crate) fn touch(&mut self, buffer: BufferId) -> Result<()> {
        self.buffers.get(&buffer).ok_or_else(|| unknown(buffer))?;
        self.used.insert(buffer);
        Ok(())
    }

    /// The buffers that have had a transfer since the last call.
    pub(crate) fn take_used(&mut self) -> BTreeSet<BufferId> {
        std::mem::take(&mut self.used)
    }

    fn shard(&mut self, id: BufferId, shard: usize) -> Result<(&Shape, &mut Shard)> {
        let buffer = self.buffers.get_mut(&id).ok_or_else(|| unknown(id))?;
        let absent = || error!(NotFound, "this worker does not hold shard {shard} of buffer {id}");
        Ok((&buffer.spec.sharded.shape, buffer.shards.get_mut(&shard).ok_or_else(absent)?))
    }

    /// The tensor of a shard that is filled. It shares the shard's memory.
    pub(crate) fn read(&mut self, buffer: BufferId, shard: usize) -> Result<Tensor> {
        match self.shard(buffer, shard)?.1 {
            Shard::Filled(tensor) => Ok(tensor.clone()),
            Shard::Empty => {
                Err(error!(FailedPrecondition, "shard {shard} of buffer {buffer} has not been uploaded"))
            }
            Shard::Uploading | Shard::Arriving => {
                Err(error!(FailedPrecondition, "shard {shard} of buffer {buffer} is still being uploaded"))
            }
        }
    }

    /// Gives the shard to one uploader, who must call [`Self::end_upload`], and returns its shape. `None`
    /// means that another uploader has it.
    pub(crate) fn begin_upload(&mut self, buffer: BufferId, shard: usize) -> Result<Option<Shape>> {
        let (shape, state) = self.shard(buffer, shard)?;
        match state {
            Shard::Empty => *state = Shard::Uploading,
            Shard::Uploading => return Ok(None),
            Shard::Filled(_) | Shard::Arriving => {
                return Err(error!(FailedPrecondition, "shard {shard} of buffer {buffer} is already filled"));
            }
        }
        Ok(Some(shape.clone()))
    }

    /// Fills the shard, or without a tensor leaves it empty for another try.
    pub(crate) fn end_upload(
        &mut self,
        buffer: BufferId,
        shard: usize,
        tensor: Option<Tensor>,
    ) -> Result<()> {
        *self.shard(buffer, shard)?.1 = tensor.map_or(Shard::Empty, Shard::Filled);
        Ok(())
    }

    /// Claims the slot of a hosted rank. There is no check, since the coordinator has set it aside.
    pub(crate) fn take_seat(&mut self, seat: SeatId, owner: Owner) {
        self.ledger.claim(Claimant::Seat(seat), owner, Resources::SLOT);
    }

    pub(crate) fn free_seat(&mut self, seat: SeatId) {
        self.ledger.release(Claimant::Seat(seat));
    }

    /// Claims memory that the coordinator has not planned, so there may be no room.
    pub(crate) fn claim_unplanned(&mut self, owner: Owner, purpose: Unplanned, bytes: u64) -> Result<()> {
        let room = self.ledger.room_for(owner).bytes.saturating_sub(self.graph_bytes());
        if bytes > room {
            self.has_lacked_memory = true;
            return Err(shortage(bytes, room));
        }
        if let Some(allowance) = self.allowances.get(&owner).filter(|_| purpose != Unplanned::Calls) {
            let left = allowance.saturating_sub(self.ledger.capped_unplanned(owner));
            if bytes > left {
                self.has_lacked_memory = true;
                let (bytes, left) = (ByteSize(bytes), ByteSize(left));
                return Err(error!(
                    ResourceExhausted,
                    "it needs {bytes}, but the cap of owner {owner} leaves {left} here"
                ));
            }
        }
        self.ledger.set_unplanned(owner, purpose, self.ledger.unplanned(owner, purpose) + bytes);
        self.make_room();
        // The other purposes take tensors, which can reuse freed ones.
        if purpose == Unplanned::Calls {
            crate::tensor::make_way(bytes as usize);
        }
        Ok(())
    }

    pub(crate) fn release_unplanned(&mut self, owner: Owner, purpose: Unplanned, bytes: u64) {
        self.ledger.set_unplanned(owner, purpose, self.ledger.unplanned(owner, purpose) - bytes);
    }

    /// Describes all unplanned memory, for the coordinator.
    pub(crate) fn unplanned(&self) -> Vec<pool::UnplannedMemory> {
        let describe = |owner: Owner| {
            let all @ [hosted_rank_bytes, queued_send_bytes, call_bytes] =
                [Unplanned::HostedRanks, Unplanned::QueuedSends, Unplanned::Calls]
                    .map(|it| self.ledger.unplanned(owner, it));
            (all != [0; 3]).then(|| pool::UnplannedMemory {
                owner: owner.to_string(),
                hosted_rank_bytes,
                queued_send_bytes,
                call_bytes,
            })
        };
        self.ledger.owners().filter_map(describe).collect()
    }

    /// Claims what a run needs. The caller must call [`Self::end_run`].
    pub(crate) fn begin_run(
        &mut self,
        run: RunId,
        owner: Owner,
        needed: Resources,
        destinations: Vec<Option<Holding>>,
    ) -> Result<()> {
        self.admit(Claimant::Run(run), owner, needed, self.ledger.free())?;
        self.runs.insert(run, LocalRun { destinations, aborted: None });
        Ok(())
    }

    /// Makes sure that the run leaves nothing behind, even if its devices have just succeeded.
    pub(crate) fn abort_run(&mut self, run: RunId, cause: &Error) {
        if let Some(run) = self.runs.get_mut(&run) {
            run.aborted.get_or_insert_with(|| cause.clone());
        }
    }

    /// Takes each device's results, keeps the resident ones, and returns the bytes of the others.
    pub(crate) fn end_run(&mut self, id: RunId, outcome: Result<Vec<Vec<Tensor>>>) -> Result<Vec<Bytes>> {
        self.ledger.release(Claimant::Run(id));
        let run = self.runs.remove(&id).ok_or_else(|| error!(Internal, "run {id} ended twice"))?;
        let devices = outcome?;
        if let Some(cause) = run.aborted {
            return Err(cause);
        }
        let inline = devices.iter().flat_map(|results| results.iter().zip(&run.destinations));
        let inline =
            inline.filter(|(_, kept)| kept.is_none()).map(|(tensor, _)| tensor.to_shared_bytes()).collect();
        for (index, destination) in run.destinations.into_iter().enumerate() {
            let Some(Holding { spec, shards, .. }) = destination else { continue };
            self.ledger.claim(
                Claimant::Buffer(spec.id),
                spec.owner,
                Resources::memory(spec.shard_bytes() * shards.len() as u64),
            );
            let tensors = devices.iter().map(|results| Shard::Filled(results[index].clone()));
            self.buffers
                .insert(spec.id, HeldBuffer { spec, shards: shards.into_iter().zip(tensors).collect() });
        }
        Ok(inline)
    }
}

fn graph_bytes(program: &pool::KeptProgram) -> u64 {
    program.load.as_ref().map_or(0, |load| load.graph.len() as u64)
}

fn shortage(needed: u64, room: u64) -> Error {
    let (needed, room) = (ByteSize(needed), ByteSize(room));
    error!(ResourceExhausted, "it needs {needed}, but the worker has {room} free").caused_by(Culprit::Load)
}

fn unknown(buffer: BufferId) -> Error {
    error!(NotFound, "buffer {buffer} is unknown to this worker; it may have been released or have expired")
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::error::ErrorKind;
    use crate::system::id::Id;

    const CAPACITY: Resources = Resources { slots: 2, bytes: 100 };

    fn id<T: From<Id>>(number: u128) -> T {
        format!("{number:032x}").parse::<Id>().unwrap().into()
    }

    fn tensor(value: u64) -> Tensor {
        Tensor::new(&[5], &[value; 5]).unwrap()
    }

    fn holding(number: u128, shards: &[usize]) -> Holding {
        let spec =
            BufferSpec::new(id(number), tensor(0).shape().clone().into(), 4, Duration::from_secs(1)).unwrap();
        Holding { spec, shards: shards.into(), empty_shards: Vec::new() }
    }

    #[test]
    fn a_shard_has_one_uploader_and_is_read_only_when_whole() {
        let mut state = LocalState::new(CAPACITY);
        state.reserve(holding(1, &[2])).unwrap();
        assert_eq!(state.begin_upload(id(1), 0).unwrap_err().kind(), ErrorKind::NotFound);
        assert!(state.begin_upload(id(1), 2).unwrap().is_some());
        assert!(state.begin_upload(id(1), 2).unwrap().is_none());
        assert!(state.read(id(1), 2).unwrap_err().to_string().ends_with("is still being uploaded"));
        state.end_upload(id(1), 2, None).unwrap();
        assert!(state.read(id(1), 2).unwrap_err().to_string().ends_with("has not been uploaded"));
        assert!(state.begin_upload(id(1), 2).unwrap().is_some());
        state.end_upload(id(1), 2, Some(tensor(7))).unwrap();
        assert_eq!(state.read(id(1), 2).unwrap(), tensor(7));
        assert!(state.begin_upload(id(1), 2).unwrap_err().to_string().ends_with("is already filled"));
    }

    #[test]
    fn runs_and_buffers_share_the_memory() {
        let mut state = LocalState::new(CAPACITY);
        state.reserve(holding(1, &[0, 1])).unwrap();
        let needed = Resources { slots: 1, bytes: 21 };
        let refusal = state.begin_run(id(2), Owner::DEFAULT, needed, Vec::new()).unwrap_err();
        assert_eq!(refusal.to_string(), "it needs 21 B, but the worker has 20 B free");
        state.forget(id(1));
        state.begin_run(id(2), Owner::DEFAULT, needed, Vec::new()).unwrap();
        assert_eq!(state.reserve(holding(3, &[0, 1])).unwrap_err().kind(), ErrorKind::ResourceExhausted);
    }

    #[test]
    fn results_are_kept_or_reported_unless_the_run_was_aborted() {
        let results = || Ok(vec![vec![tensor(1), tensor(2)], vec![tensor(3), tensor(4)]]);
        let mut state = LocalState::new(CAPACITY);
        state.begin_run(id(1), Owner::DEFAULT, CAPACITY, vec![Some(holding(2, &[1, 3])), None]).unwrap();
        state.abort_run(id(1), &error!(Cancelled, "stop"));
        assert_eq!(state.end_run(id(1), results()).unwrap_err().kind(), ErrorKind::Cancelled);
        assert_eq!((state.ledger.free(), state.holdings()), (CAPACITY, Vec::new()));

        state.begin_run(id(3), Owner::DEFAULT, CAPACITY, vec![Some(holding(4, &[1, 3])), None]).unwrap();
        assert_eq!(state.end_run(id(3), results()).unwrap(), [tensor(2).as_bytes(), tensor(4).as_bytes()]);
        assert_eq!(state.read(id(4), 3).unwrap(), tensor(3));
        assert_eq!(state.ledger.used(), Resources::memory(80));
    }
}
