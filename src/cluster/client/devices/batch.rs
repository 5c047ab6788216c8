//! Runs a batch of steps as one chain, and gives its results their places.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};

use super::array::{ArrayKey, DeviceArray, Place, ResidentShard};
use super::lease::DeviceLease;
use super::program::DeviceProgram;
use super::queue::Step;
use crate::cluster::client::argument::Location;
use crate::cluster::client::call::ClientCall;
use crate::cluster::client::execution::{RequestId, unexpected_results};
use crate::cluster::client::value::ValueLayout;
use crate::error::{ErrorKind, Result, error};
use crate::wire::proto::v1;

/// A result of up to this size comes back with the answer, since it is smaller than the handle of a buffer.
const RETURNED_BYTES_MAX: usize = 16;
/// An array of up to this size is taken along by every run that needs it. A larger one stays in the pool after the first.
const ALWAYS_CARRIED_BYTES_MAX: usize = 1 << 10;
const REQUESTS_AT_ONCE_MAX: usize = 16;

/// A batch as a chain. Each of its values is an array on each device.
struct Plan<'a> {
    /// Each program once.
    programs: Vec<&'a DeviceProgram>,
    /// For each step, its program's place in `programs`, and the numbers of its arguments.
    steps: Vec<(usize, Vec<u32>)>,
    arguments: Vec<&'a [DeviceArray]>,
    /// The values that are needed after the batch, with their numbers.
    results: Vec<(u32, &'a [DeviceArray])>,
}

impl<'a> Plan<'a> {
    /// With `moves_arguments`, an argument that is not on its device's worker becomes a result too, so that later runs
    /// find it there.
    fn new(lease: &DeviceLease, steps: &'a [Step], moves_arguments: bool) -> Self {
        let all_results = Vec::from_iter(steps.iter().flat_map(|step| &step.results));
        let result_numbers: HashMap<ArrayKey, usize> =
            all_results.iter().enumerate().map(|(number, arrays)| (arrays[0].key(), number)).collect();
        // How many clones of each array the batch itself has. An array that has no others is not needed after it.
        let mut own_clones = HashMap::<ArrayKey, usize>::new();
        let (mut arguments, mut argument_numbers) = (Vec::new(), HashMap::new());
        let keys = |arrays: &[DeviceArray]| Vec::from_iter(arrays.iter().map(DeviceArray::key));
        for arrays in steps.iter().flat_map(|step| &step.arguments) {
            arrays.iter().for_each(|array| *own_clones.entry(array.key()).or_default() += 1);
            if !result_numbers.contains_key(&arrays[0].key()) {
                argument_numbers.entry(keys(arrays)).or_insert_with(|| {
                    arguments.push(&arrays[..]);
                    arguments.len() - 1
                });
            }
        }
        let outside_clones =
            |array: &DeviceArray| array.clone_count() - own_clones.get(&array.key()).unwrap_or(&0);

        let mut programs = Vec::<&DeviceProgram>::new();
        let mut chain_step = |step: &'a Step| {
            let known = programs.iter().rposition(|known| Arc::ptr_eq(&known.state, &step.program.state));
            let program = known.unwrap_or_else(|| {
                programs.push(&step.program);
                programs.len() - 1
            });
            let number = |arrays: &Vec<DeviceArray>| match result_numbers.get(&arrays[0].key()) {
                Some(result) => (arguments.len() + result) as u32,
                None => argument_numbers[&keys(arrays)] as u32,
            };
            (program, step.arguments.iter().map(number).collect())
        };
        let chain_steps = steps.iter().map(&mut chain_step).collect();

        // The argument of a copy is on another device, and stays there.
        let should_move = |(array, &device): (&DeviceArray, &usize)| {
            let is_elsewhere = |place: &Place| match place {
                Place::Pool(resident) => resident.worker != lease.worker_of(device),
                _ => array.shape().byte_count() > ALWAYS_CARRIED_BYTES_MAX,
            };
            moves_arguments
                && array.device() == device
                && outside_clones(array) > 0
                && array.with_place(is_elsewhere)
        };
        let mut results = Vec::new();
        for (number, &arrays) in arguments.iter().enumerate() {
            if arrays.iter().zip(&steps[0].devices).any(should_move) {
                results.push((number as u32, arrays));
            }
        }
        for (number, arrays) in all_results.into_iter().enumerate() {
            // One clone is the step's own.
            if arrays.iter().any(|array| outside_clones(array) > 1) {
                results.push(((arguments.len() + number) as u32, arrays));
            }
        }
        Self { programs, steps: chain_steps, arguments, results }
    }

    /// Uploads the arguments in this process for which the request has no room.
    async fn upload_surplus(&self, lease: &DeviceLease, mut room: usize) -> Result<()> {
        let mut uploads = Vec::new();
        for array in self.arguments.iter().copied().flatten() {
            let Place::Client(tensor) = array.place() else { continue };
            match room.checked_sub(tensor.as_bytes().len()) {
                Some(left) => room = left,
                None => uploads.push(async move {
                    lease
                        .upload(array.device(), tensor)
                        .await
                        .map(|shard| array.set_place(Place::Pool(shard)))
                }),
            }
        }
        stream::iter(uploads).buffer_unordered(REQUESTS_AT_ONCE_MAX).try_collect().await
    }

    /// Makes one request. Returns the answer, and how long that took.
    async fn execute(
        &self,
        lease: &DeviceLease,
        call: &ClientCall,
        id: RequestId,
    ) -> Result<(v1::ExecuteResponse, Duration)> {
        self.upload_surplus(lease, call.inline_room()).await?;
        let handles = Vec::from_iter(self.programs.iter().map(|program| lease.handle_of(program)));
        let handles: Vec<_> = stream::iter(handles).buffered(REQUESTS_AT_ONCE_MAX).try_collect().await?;
        let names = Vec::from_iter(handles.iter().map(|handle| handle.id.to_string()));
        let step = |(program, arguments): &(usize, Vec<u32>)| v1::chain::Step {
            program: names[*program].clone(),
            arguments: arguments.clone(),
        };
        let result = |&(value, arrays): &(u32, &[DeviceArray])| v1::chain::Result {
            value,
            is_inline: arrays[0].shape().byte_count() <= RETURNED_BYTES_MAX,
        };
        let chain = v1::Chain {
            steps: self.steps.iter().map(step).collect(),
            results: self.results.iter().map(result).collect(),
        };
        // These keep the buffers, even if the arrays move meanwhile.
        let places = Vec::from_iter(
            self.arguments.iter().map(|arrays| Vec::from_iter(arrays.iter().map(DeviceArray::place))),
        );
        let request = v1::ExecuteRequest {
            source: Some(v1::execute_request::Source::Chain(chain)),
            arguments: places.iter().map(|places| chosen(places)).collect::<Result<_>>()?,
            keep_results: true,
            read_callbacks: self.programs[0].has_callbacks(),
            ..call.execute_request(id)
        };
        let started = Instant::now();
        match call.repeat_while_cut_short(async || call.programs().execute(request.clone()).await).await {
            Ok(response) => Ok((response.into_inner(), started.elapsed())),
            Err(error) => {
                // A program may have expired, or have been lost in a restart.
                if error.kind() == ErrorKind::NotFound {
                    for program in &self.programs {
                        *program.state.handle.lock().await = None;
                    }
                }
                Err(error)
            }
        }
    }

    fn place_results(
        &self,
        lease: &DeviceLease,
        call: &ClientCall,
        devices: &[usize],
        results: Vec<v1::Value>,
    ) -> Result<()> {
        if results.len() != self.results.len() {
            return Err(unexpected_results());
        }
        for (value, (_, arrays)) in results.into_iter().zip(&self.results) {
            let layout =
                ValueLayout { sharded: arrays[0].shape().clone().into(), device_count: Some(arrays.len()) };
            let location = call.decode(value, layout)?;
            for (shard, (array, &device)) in arrays.iter().zip(devices).enumerate() {
                array.set_place(match &location {
                    Location::Local(value) => {
                        Place::Client(value.tensors().get(shard).ok_or_else(unexpected_results)?.clone())
                    }
                    Location::Resident(buffer) => Place::Pool(ResidentShard {
                        buffer: Arc::clone(buffer),
                        shard,
                        worker: lease.worker_of(device),
                    }),
                });
            }
        }
        Ok(())
    }
}

/// The argument that gives each device the array in its place.
fn chosen(places: &[Place]) -> Result<v1::Value> {
    let choice = |place: &Place| match place {
        Place::Client(tensor) => {
            Ok(v1::chosen_shards::Choice { tensor: Some(tensor.into()), ..Default::default() })
        }
        Place::Pool(ResidentShard { buffer, shard, .. }) => Ok(v1::chosen_shards::Choice {
            buffer: buffer.id.to_string(),
            shard: *shard as u32,
            tensor: None,
        }),
        Place::Failed(error) => Err(error.clone()),
        Place::Coming => Err(error!(Internal, "a batch has started before its arguments were ready")),
    };
    let choices = places.iter().map(choice).collect::<Result<_>>()?;
    Ok(v1::Value { kind: Some(v1::value::Kind::Chosen(v1::ChosenShards { choices })) })
}

/// Runs steps that have the same devices. Returns what the request took besides the run itself.
pub(super) async fn run(lease: &DeviceLease, steps: &[Step], moves_arguments: bool) -> Result<Duration> {
    if let Some(error) = steps.iter().find_map(Step::failed_argument) {
        return Err(error);
    }
    let (plan, first) = (Plan::new(lease, steps, moves_arguments), &steps[0]);
    let (mut call, id) = (lease.call_on(&first.devices), RequestId::random());
    call.options.callbacks = first.program.callbacks.clone();
    let run = lease.persist("the run", || plan.execute(lease, &call, id));
    let outcome = if first.program.has_callbacks() {
        call.with_callbacks(id.to_string(), run).await
    } else {
        run.await
    };
    let (v1::ExecuteResponse { results, run }, elapsed) =
        outcome.map_err(|error| first.program.state.prepared.locate(error))?;

    let run = run.unwrap_or_default();
    for placement in &run.placements {
        for &device in placement.devices.iter().filter_map(|&number| first.devices.get(number as usize)) {
            lease.note_worker(device, &placement.worker);
        }
    }
    plan.place_results(lease, &call, &first.devices, results)?;
    let [queued, ran] =
        [run.queued_for, run.ran_for].map(|time| time.and_then(|it| it.try_into().ok()).unwrap_or_default());
    let ran: Duration = elapsed.min(ran);
    plan.programs.iter().for_each(|program| program.set_estimate(ran / steps.len() as u32));
    Ok((elapsed - ran).saturating_sub(queued))
}
