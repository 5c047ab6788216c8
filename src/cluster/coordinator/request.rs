//! Turning a client's request to run a program into a checked [`Submission`].

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytesize::ByteSize;

use super::compile::{ProgramForm, UncompiledProgram};
use super::digest::{request_digest, result_digest};
use super::driver::PoolDriver;
use super::offload::{LIGHT_BYTES_MAX, Offload};
use super::state::{CompiledProgram, FoundProgram, RunArgument, Submission};
use crate::cluster::budget::Purpose;
use crate::cluster::model::buffer::{BufferSpec, ReplicationPolicy};
use crate::cluster::model::id::{BufferId, ProgramId, RunId};
use crate::cluster::services::limits::STOCK_MESSAGE_BYTES_MAX;
use crate::error::{ErrorKind, Quoted, Result, check_name, counted, error, require};
use crate::program::compile::CALLBACK_BATCH_BYTES;
use crate::program::compile::Parameter;
use crate::program::graph::ShardedShape;
use crate::security::Caller;
use crate::system::id::Id;
use crate::tensor::Tensor;
use crate::wire::proto::v1::execute_request::Source;
use crate::wire::proto::v1::value::Kind;
use crate::wire::proto::v1::{self, TensorEncoding};
use crate::wire::{duration, tensor, trace};

const RETRIES_DEFAULT: u32 = 3;
const RETRIES_MAX: u32 = 100;
const DEFAULT_STALL_TIMEOUT: Duration = Duration::from_secs(600);
const ARRIVAL_POLL_INTERVAL: Duration = Duration::from_millis(20);
const DEFAULT_TTL: Duration = Duration::from_secs(3600);
/// The part of a response that the timelines of all a run's devices may take.
const TIMELINE_BYTES: usize = 3 << 20;
/// What a run takes on the coordinator in any case, and for each argument and result of each device.
const RUN_BYTES: usize = 4 << 10;
const DEVICE_VALUE_BYTES: usize = 192;
/// How many copies of its inline results and timelines there are at once: as reported, as put in order, and as sent.
const RESULT_COPIES: usize = 3;

/// Reads the ttl of a buffer or a program.
pub(super) fn ttl(field: &str, message: Option<prost_types::Duration>) -> Result<Duration> {
    Ok(duration::decode(field, message)?.unwrap_or(DEFAULT_TTL))
}

/// Finds a program by its handle. After a restart, it waits for the program's keepers.
async fn held_program(
    driver: &PoolDriver,
    offload: &Offload,
    caller: Caller,
    id: ProgramId,
) -> Result<Arc<CompiledProgram>> {
    let find = || driver.with(|state, now| state.use_program(now, caller, id));
    loop {
        match driver.retry_while_workers_arrive(&[ErrorKind::NotFound], find).await? {
            FoundProgram::Compiled(program) => return Ok(program),
            FoundProgram::Uncompiled(stored) => {
                let program = UncompiledProgram::of_stored(stored).compile(offload).await?;
                driver.with(|state, _| state.restore_program(Arc::clone(&program)));
                return Ok(program);
            }
            FoundProgram::Arriving => tokio::time::sleep(ARRIVAL_POLL_INTERVAL).await,
        }
    }
}

/// Takes the program out of a request, and compiles it unless it is known.
async fn program_for(
    driver: &Arc<PoolDriver>,
    offload: &Offload,
    caller: Caller,
    request: &mut v1::ExecuteRequest,
) -> Result<Arc<CompiledProgram>> {
    let (replicas, partitions) = (request.replicas, request.partitions);
    let form = match request
        .source
        .take()
        .ok_or_else(|| error!(InvalidArgument, "set one of graph, hlo and program"))?
    {
        Source::Graph(graph) => ProgramForm::Graph(graph),
        Source::Hlo(module) => ProgramForm::Hlo(module),
        Source::Program(handle) => {
            let program = held_program(driver, offload, caller, handle.parse()?).await?;
            for (noun, asked, compiled) in [
                ("replica", replicas, program.signature.replicas()),
                ("partition", partitions, program.signature.partitions()),
            ] {
                let matches = asked == 0 || asked as usize == compiled;
                require!(matches, "the program was compiled for {}, not {asked}", counted(compiled, noun));
            }
            return Ok(program);
        }
    };
    UncompiledProgram { owner: caller.owner, form, replicas, partitions }
        .compile_cached(offload, driver)
        .await
}

/// Checks all of a request that does not depend on the pool. `call_ends` is the deadline of a blocking call.
pub(super) async fn submission(
    driver: &Arc<PoolDriver>,
    offload: &Offload,
    caller: Caller,
    mut request: v1::ExecuteRequest,
    call_ends: Option<Instant>,
) -> Result<Submission> {
    let now = Instant::now();
    check_name("the run's name", &request.name)?;
    let timeout = duration::decode("timeout", request.timeout)?;
    let stall_timeout =
        duration::decode("stall_timeout", request.stall_timeout)?.unwrap_or(DEFAULT_STALL_TIMEOUT);
    let retries = request.retries.unwrap_or(RETRIES_DEFAULT);
    require!(retries <= RETRIES_MAX, "retries is {retries}, but may be at most {RETRIES_MAX}");
    check_name("request_id", &request.request_id)?;
    let replication = ReplicationPolicy::new(request.copies, std::mem::take(&mut request.selector))?;
    let result_ttl = ttl("result_ttl", request.result_ttl)?;
    let encoding = TensorEncoding::try_from(request.result_encoding)
        .map_err(|_| error!(InvalidArgument, "result_encoding {} is unknown", request.result_encoding))?;
    // The run stops a little before the call does, so that the client still hears who was late.
    let margin = |ends: Instant| (ends.saturating_duration_since(now) / 10).min(Duration::from_millis(200));
    let deadlines = [timeout.map(|timeout| now + timeout), call_ends.map(|ends| ends - margin(ends))];

    let program = program_for(driver, offload, caller, &mut request).await?;
    let values = bind(&program, request.arguments, request.named_arguments)?;
    let inline_bytes = inline_bytes(&program, &values)?;
    let timeline_bytes = if request.record_timelines { TIMELINE_BYTES } else { 0 };
    let room = STOCK_MESSAGE_BYTES_MAX - timeline_bytes;
    let mut destinations = destinations(&program, request.keep_results, encoding, result_ttl, room)?;
    let workers = driver.with(|state, _| state.worker_count());
    let bytes = coordinator_bytes(&program, &values, &destinations, encoding, workers);
    let bytes = bytes.saturating_add(inline_bytes + RESULT_COPIES * timeline_bytes);
    require!(!request.read_callbacks || !request.request_id.is_empty(), "read_callbacks needs a request_id");
    let callback_bytes = program.signature.callback_bytes.filter(|_| request.read_callbacks);
    // Each worker has one batch here, and the client is sent a copy of one.
    let batches = 1 + workers.clamp(1, program.signature.device_count()) as u64;
    let batch_bytes = callback_bytes.map_or(0, |bytes| batches * (bytes + CALLBACK_BATCH_BYTES));
    let memory =
        offload.budget.reserve(caller.owner, Purpose::Run, (bytes as u64).saturating_add(batch_bytes))?;
    // A run that leaves no buffer behind can simply run twice, so it is spared the digest.
    let has_effect = request.keep_results || destinations.iter().any(Option::is_some);
    let repeatable = (has_effect && !request.request_id.is_empty())
        .then(|| (request.request_id.clone(), replication.clone()));
    let checked = Arc::clone(&program);
    let (arguments, digest) = offload
        .run(caller.owner, inline_bytes > LIGHT_BYTES_MAX, move || {
            let arguments = checked.signature.parameters.iter().zip(values).map(|(parameter, value)| {
                argument(value, &parameter.sharded, checked.signature.device_count())
                    .map_err(|error| parameter.blame(error))
            });
            let arguments = arguments.collect::<Result<Vec<_>>>()?;
            let digest = repeatable.map(|(id, replication)| {
                request_digest(caller.owner, &id, &replication, checked.digest, &arguments)
            });
            Ok((arguments, digest))
        })
        .await?;
    for (index, destination) in destinations.iter_mut().enumerate() {
        let Some(spec) = destination else { continue };
        spec.owner = caller.owner;
        spec.replication = replication.clone();
        spec.origin = digest.map(|digest| result_digest(digest, index));
    }
    let submission = Submission {
        id: RunId::random(),
        caller,
        priority: request.priority,
        _memory: memory,
        stall_timeout,
        secret: Id::random(),
        retries,
        selector: replication.selector,
        waits_for_pool: request.wait_for_pool,
        request_id: request.request_id,
        request: digest,
        name: if request.name.is_empty() { program.signature.name.clone() } else { request.name },
        arguments,
        keeps_results: request.keep_results,
        destinations,
        deadline: deadlines.into_iter().flatten().min(),
        answer_by: call_ends.map(|ends| ends - margin(ends) / 2),
        trace: trace::carrier(&tracing::Span::current()),
        timeline_bytes: timeline_bytes / program.signature.device_count(),
        reads_callbacks: callback_bytes.is_some(),
        program,
    };
    driver.await_buffers(caller, &Vec::from_iter(submission.buffers())).await;
    Ok(submission)
}

/// About what a run takes on the coordinator besides its inline arguments: its record, the commands to its workers, and
/// its inline results.
fn coordinator_bytes(
    program: &CompiledProgram,
    arguments: &[Kind],
    destinations: &[Option<BufferSpec>],
    encoding: TensorEncoding,
    workers: usize,
) -> usize {
    let signature = &program.signature;
    let devices = signature.device_count();
    let sent =
        signature.parameters.iter().zip(arguments).map(|(Parameter { sharded, .. }, value)| match value {
            Kind::Replicated(_) if sharded.cuts().is_none() => {
                sharded.shape.byte_count() * devices.min(workers)
            }
            Kind::Replicated(_) => sharded.shape.byte_count() * devices,
            Kind::PerDevice(list) => sharded.shape.byte_count() * list.tensors.len(),
            Kind::Buffer(_) => 0,
        });
    let inline = signature.results.iter().zip(destinations).filter(|(_, kept)| kept.is_none());
    let returned = inline
        .map(|(sharded, _)| RESULT_COPIES * tensor::encoded_bytes_max(&sharded.shape, encoding) * devices);
    let values = (arguments.len() + destinations.len()) * (devices + 2) * DEVICE_VALUE_BYTES;
    sent.chain(returned).fold(RUN_BYTES + values, usize::saturating_add)
}

/// Puts the arguments in the order of the parameters.
fn bind(
    program: &CompiledProgram,
    positional: Vec<v1::Value>,
    mut named: HashMap<String, v1::Value>,
) -> Result<Vec<Kind>> {
    let (count, given) = (program.signature.parameters.len(), positional.len());
    require!(given <= count, "the program takes {}, but got {given}", counted(count, "argument"));
    let mut positional = positional.into_iter();
    let values: Vec<_> =
        program.signature.parameters.iter().map(|it| (positional.next(), named.remove(&it.name))).collect();
    if let Some(name) = named.keys().min() {
        return Err(error!(InvalidArgument, "the program has no parameter {}", Quoted(name)));
    }
    let bound = program.signature.parameters.iter().zip(values).map(|(parameter, value)| {
        let problem = match value {
            (Some(_), Some(_)) => "it has an argument by position and another by name",
            (by_position, by_name) => match by_position.or(by_name).and_then(|value| value.kind) {
                Some(kind) => return Ok(kind),
                None => "it has no argument",
            },
        };
        Err(parameter.blame(error!(InvalidArgument, "{problem}")))
    });
    bound.collect()
}

/// The bytes of the inline arguments. It goes by the shapes, so that too many are refused before any is
/// allocated.
fn inline_bytes(program: &CompiledProgram, values: &[Kind]) -> Result<usize> {
    let sizes =
        program.signature.parameters.iter().zip(values).map(
            |(Parameter { sharded, .. }, value)| match value {
                Kind::Replicated(_) => sharded.whole.byte_count(),
                Kind::PerDevice(list) => sharded.shape.byte_count().saturating_mul(list.tensors.len()),
                Kind::Buffer(_) => 0,
            },
        );
    let bytes = sizes.fold(0, usize::saturating_add);
    if bytes > STOCK_MESSAGE_BYTES_MAX {
        return Err(error!(
            ResourceExhausted,
            "the inline arguments take {}, and the limit is 4 MiB; put large tensors in buffers, with \
             BufferService.CreateBuffer and the streaming call TransferService.UploadShard",
            ByteSize(bytes as u64)
        ));
    }
    Ok(bytes)
}

/// Decodes one argument, and checks it against the shape of its parameter.
fn argument(value: Kind, sharded: &ShardedShape, device_count: usize) -> Result<RunArgument> {
    let shape = &sharded.whole;
    let decode = |message: &v1::Tensor| {
        let given = tensor::shape_of(message)?;
        require!(given == *shape, "it takes {shape}, but got {given}");
        Tensor::try_from(message)
    };
    match value {
        Kind::Replicated(message) => match sharded.cuts() {
            Some(tiling) => Ok(RunArgument::PerDevice(tiling.distribute(&decode(&message)?, device_count)?)),
            None => Ok(RunArgument::Replicated(decode(&message)?)),
        },
        Kind::PerDevice(_) if sharded.tiling.is_some() => Err(sharded.only_whole()),
        Kind::PerDevice(v1::TensorList { tensors }) => {
            let (devices, given) = (counted(device_count, "device"), counted(tensors.len(), "tensor"));
            require!(tensors.len() == device_count, "the program has {devices}, but per_device has {given}");
            let tensors = tensors.iter().enumerate().map(|(device, message)| {
                decode(message).map_err(|error| error.context(format_args!("device {device}")))
            });
            Ok(RunArgument::PerDevice(tensors.collect::<Result<_>>()?))
        }
        Kind::Buffer(handle) => Ok(RunArgument::Buffer(handle.parse()?)),
    }
}

/// Decides for each result whether it stays in a buffer. Unless the client asks to `keep` them, results go
/// inline, in order, for as long as the response stays within `room` bytes.
fn destinations(
    program: &CompiledProgram,
    keep: bool,
    encoding: TensorEncoding,
    ttl: Duration,
    room: usize,
) -> Result<Vec<Option<BufferSpec>>> {
    // Upper bounds on the rest of the response: the run, a worker's name for each device, and handles.
    let devices = program.signature.device_count();
    let mut room = room.saturating_sub(1024 + devices * 300 + program.signature.results.len() * 80);
    let destination = |sharded: &ShardedShape| {
        let bytes = tensor::encoded_bytes_max(&sharded.shape, encoding).saturating_mul(devices);
        if keep || bytes > room {
            return BufferSpec::new(BufferId::random(), sharded.clone(), devices, ttl).map(Some);
        }
        room -= bytes;
        Ok(None)
    };
    program.signature.results.iter().map(destination).collect()
}
