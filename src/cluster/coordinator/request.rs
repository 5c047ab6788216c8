//! Turning a client's request to run a program into a checked [`Submission`].

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use prost::Message;

use super::compile::{ProgramForm, UncompiledProgram};
use super::digest::{request_digest, result_digest};
use super::driver::PoolDriver;
use super::names::{Arguments, Catalog, HeldBuffers};
use super::offload::{LIGHT_BYTES_MAX, Offload};
use super::state::{
    CheckedChain, Choice, CompiledProgram, FoundProgram, LeasedDevices, RunArgument, RunProgram, Submission,
};
use crate::cluster::budget::Purpose;
use crate::cluster::model::buffer::{BufferSpec, ReplicationPolicy};
use crate::cluster::model::chain::Chain;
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
/// About how many times its encoded size a chain takes once it is decoded.
const CHAIN_COPIES: usize = 4;

/// Reads the ttl of a buffer or a program.
pub(super) fn ttl(field: &str, message: Option<prost_types::Duration>) -> Result<Duration> {
    Ok(duration::decode(field, message)?.unwrap_or(DEFAULT_TTL))
}

/// What a request names, and could lose while it waits to be submitted.
#[derive(Default)]
pub(super) struct Pinned {
    pub programs: Vec<Arc<CompiledProgram>>,
    pub versions: Arguments,
}

/// The parts of the coordinator that a request may need.
#[derive(Clone, Copy)]
pub(super) struct Submitter<'a> {
    pub driver: &'a Arc<PoolDriver>,
    pub offload: &'a Offload,
    pub catalog: &'a Catalog,
}

impl Submitter<'_> {
    /// Finds the versions that a request names, and writes their numbers into it. It finds its programs too if it `may_wait`.
    pub(super) async fn pin(
        self,
        caller: Caller,
        request: &mut v1::ExecuteRequest,
        may_wait: bool,
    ) -> Result<Pinned> {
        let handles = match request.source.as_ref().filter(|_| may_wait) {
            Some(Source::Program(handle)) => vec![handle.parse()?],
            Some(Source::Chain(message)) => Chain::try_from(message)?.programs,
            Some(Source::Graph(_) | Source::Hlo(_)) | None => Vec::new(),
        };
        let mut programs = Vec::new();
        for id in handles {
            programs.push(self.held_program(caller, id).await?);
        }
        Ok(Pinned { programs, versions: self.catalog.pin(caller.owner, request).await? })
    }

    /// Finds a program by its handle. After a restart, it waits for the program's keepers.
    async fn held_program(self, caller: Caller, id: ProgramId) -> Result<Arc<CompiledProgram>> {
        let Self { driver, offload, .. } = self;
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
        self,
        caller: Caller,
        request: &mut v1::ExecuteRequest,
        pinned: &Pinned,
    ) -> Result<RunProgram> {
        let Self { driver, offload, .. } = self;
        let held = async |id| match pinned.programs.iter().find(|program| program.id == id) {
            Some(program) => Ok(Arc::clone(program)),
            None => self.held_program(caller, id).await,
        };
        let (replicas, partitions) = (request.replicas, request.partitions);
        let compile = async |form| {
            let program = UncompiledProgram { owner: caller.owner, form, replicas, partitions };
            program.compile_cached(offload, driver).await.map(RunProgram::Single)
        };
        let source = request.source.take();
        let program = match source
            .ok_or_else(|| error!(InvalidArgument, "set one of graph, hlo and program"))?
        {
            Source::Graph(graph) => return compile(ProgramForm::Graph(graph)).await,
            Source::Hlo(module) => return compile(ProgramForm::Hlo(module)).await,
            Source::Program(handle) => RunProgram::Single(held(handle.parse()?).await?),
            Source::Chain(message) => {
                require!(request.named_arguments.is_empty(), "a chain takes its arguments by position");
                let (chain, mut programs) = (Chain::try_from(&message)?, Vec::new());
                for &id in &chain.programs {
                    programs.push(held(id).await?);
                }
                let (is_heavy, count) = (message.encoded_len() > LIGHT_BYTES_MAX, request.arguments.len());
                let check = move || CheckedChain::new(message, &chain, programs, count);
                RunProgram::Chain(Arc::new(offload.run(caller.owner, is_heavy, check).await?))
            }
        };
        for (noun, asked, compiled) in [
            ("replica", replicas, program.signature().replicas()),
            ("partition", partitions, program.signature().partitions()),
        ] {
            let matches = asked == 0 || asked as usize == compiled;
            require!(matches, "the program was compiled for {}, not {asked}", counted(compiled, noun));
        }
        Ok(program)
    }

    /// Checks all of a request that does not depend on the pool. `call_ends` is the deadline of a blocking call.
    /// Keep the buffers that it returns until the run has been submitted.
    pub(super) async fn submission(
        self,
        caller: Caller,
        mut request: v1::ExecuteRequest,
        pinned: &Pinned,
        call_ends: Option<Instant>,
    ) -> Result<(Submission, HeldBuffers)> {
        let Self { driver, offload, catalog } = self;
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
        let margin =
            |ends: Instant| (ends.saturating_duration_since(now) / 10).min(Duration::from_millis(200));
        let deadlines = [timeout.map(|timeout| now + timeout), call_ends.map(|ends| ends - margin(ends))];

        // A chain says which of its results are inline even if the others are kept.
        let (chain_bytes, inline_results) = match &request.source {
            Some(Source::Chain(chain)) => {
                (chain.encoded_len(), chain.results.iter().map(|it| it.is_inline).collect())
            }
            _ => (0, Vec::new()),
        };
        let keeps_results = request.keep_results;
        let is_kept = |index: usize| keeps_results && inline_results.get(index) != Some(&true);
        let program = self.program_for(caller, &mut request, pinned).await?;
        let device_count = program.signature().device_count();
        let leased = request.leased_devices.map(|it| LeasedDevices::new(&it, device_count)).transpose()?;
        let mut values = bind(&program, request.arguments, request.named_arguments)?;
        let held = catalog.resolve(&pinned.versions, program.signature(), &mut values).await?;
        let inline_bytes = inline_bytes(&program, &values)?;
        let timeline_bytes = if request.record_timelines { TIMELINE_BYTES } else { 0 };
        let room = STOCK_MESSAGE_BYTES_MAX - timeline_bytes;
        let mut destinations = destinations(&program, is_kept, encoding, result_ttl, room)?;
        let workers = driver.with(|state, _| state.worker_count());
        let bytes = coordinator_bytes(&program, &values, &destinations, encoding, workers);
        let chain_copies = CHAIN_COPIES + workers.min(device_count);
        let bytes =
            bytes.saturating_add(inline_bytes + RESULT_COPIES * timeline_bytes + chain_copies * chain_bytes);
        require!(
            !request.read_callbacks || !request.request_id.is_empty(),
            "read_callbacks needs a request_id"
        );
        let callback_bytes = program.signature().callback_bytes.filter(|_| request.read_callbacks);
        // Each worker has one batch here, and the client is sent a copy of one.
        let batches = 1 + workers.clamp(1, program.signature().device_count()) as u64;
        let batch_bytes = callback_bytes.map_or(0, |bytes| batches * (bytes + CALLBACK_BATCH_BYTES));
        let memory =
            offload.budget.reserve(caller.owner, Purpose::Run, (bytes as u64).saturating_add(batch_bytes))?;
        // A run that leaves no buffer behind can simply run twice, so it is spared the digest.
        let has_effect = request.keep_results || destinations.iter().any(Option::is_some);
        let repeatable = (has_effect && !request.request_id.is_empty())
            .then(|| (request.request_id.clone(), replication.clone()));
        let checked = program.clone();
        let (arguments, digest) = offload
            .run(caller.owner, inline_bytes > LIGHT_BYTES_MAX, move || {
                let arguments =
                    checked.signature().parameters.iter().zip(values).map(|(parameter, value)| {
                        argument(value, &parameter.sharded, checked.signature().device_count())
                            .map_err(|error| parameter.blame(error))
                    });
                let arguments = arguments.collect::<Result<Vec<_>>>()?;
                let digest = repeatable.map(|(id, replication)| {
                    request_digest(caller.owner, &id, &replication, checked.digest(), &arguments)
                });
                Ok((arguments, digest))
            })
            .await?;
        for (index, destination) in destinations.iter_mut().enumerate() {
            let Some(spec) = destination else { continue };
            spec.owner = caller.owner;
            spec.lease = leased.as_ref().map(|leased| leased.lease);
            spec.replication = replication.clone();
            spec.origin = digest.map(|digest| result_digest(digest, index));
        }
        let submission = Submission {
            id: RunId::random(),
            caller,
            residences: held.residences(),
            is_published: false,
            priority: request.priority,
            _memory: memory,
            stall_timeout,
            secret: Id::random(),
            retries,
            selector: replication.selector,
            waits_for_pool: request.wait_for_pool,
            request_id: request.request_id,
            request: digest,
            name: if request.name.is_empty() { program.signature().name.clone() } else { request.name },
            arguments,
            keeps_results: request.keep_results,
            destinations,
            deadline: deadlines.into_iter().flatten().min(),
            answer_by: call_ends.map(|ends| ends - margin(ends) / 2),
            trace: trace::carrier(&tracing::Span::current()),
            timeline_bytes: timeline_bytes / program.signature().device_count(),
            reads_callbacks: callback_bytes.is_some(),
            program,
            leased,
        };
        driver.await_buffers(caller, &Vec::from_iter(submission.buffers())).await;
        Ok((submission, held))
    }
}

/// About what a run takes on the coordinator besides its inline arguments: its record, the commands to its workers, and
/// its inline results.
fn coordinator_bytes(
    program: &RunProgram,
    arguments: &[Kind],
    destinations: &[Option<BufferSpec>],
    encoding: TensorEncoding,
    workers: usize,
) -> usize {
    let signature = program.signature();
    let devices = signature.device_count();
    let sent =
        signature.parameters.iter().zip(arguments).map(|(Parameter { sharded, .. }, value)| match value {
            Kind::Replicated(_) if sharded.cuts().is_none() => {
                sharded.shape.byte_count() * devices.min(workers)
            }
            Kind::Replicated(_) => sharded.shape.byte_count() * devices,
            Kind::PerDevice(list) => sharded.shape.byte_count() * list.tensors.len(),
            Kind::Chosen(chosen) => sharded.shape.byte_count() * inline_count(chosen),
            Kind::Buffer(_) | Kind::RunResult(_) | Kind::Named(_) => 0,
        });
    let inline = signature.results.iter().zip(destinations).filter(|(_, kept)| kept.is_none());
    let returned = inline
        .map(|(sharded, _)| RESULT_COPIES * tensor::encoded_bytes_max(&sharded.shape, encoding) * devices);
    let values = (arguments.len() + destinations.len()) * (devices + 2) * DEVICE_VALUE_BYTES;
    sent.chain(returned).fold(RUN_BYTES + values, usize::saturating_add)
}

/// Puts the arguments in the order of the parameters.
fn bind(
    program: &RunProgram,
    positional: Vec<v1::Value>,
    mut named: HashMap<String, v1::Value>,
) -> Result<Vec<Kind>> {
    let (count, given) = (program.signature().parameters.len(), positional.len());
    require!(given <= count, "the program takes {}, but got {given}", counted(count, "argument"));
    let mut positional = positional.into_iter();
    let values: Vec<_> =
        program.signature().parameters.iter().map(|it| (positional.next(), named.remove(&it.name))).collect();
    if let Some(name) = named.keys().min() {
        return Err(error!(InvalidArgument, "the program has no parameter {}", Quoted(name)));
    }
    let bound = program.signature().parameters.iter().zip(values).map(|(parameter, value)| {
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

/// How many of the choices are tensors.
fn inline_count(chosen: &v1::ChosenShards) -> usize {
    chosen.choices.iter().filter(|choice| choice.tensor.is_some()).count()
}

/// The bytes of the inline arguments. It goes by the shapes, so that too many are refused before any is
/// allocated.
fn inline_bytes(program: &RunProgram, values: &[Kind]) -> Result<usize> {
    let sizes = program.signature().parameters.iter().zip(values).map(
        |(Parameter { sharded, .. }, value)| match value {
            Kind::Replicated(_) => sharded.whole.byte_count(),
            Kind::PerDevice(list) => sharded.shape.byte_count().saturating_mul(list.tensors.len()),
            Kind::Chosen(chosen) => sharded.shape.byte_count().saturating_mul(inline_count(chosen)),
            Kind::Buffer(_) | Kind::RunResult(_) | Kind::Named(_) => 0,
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
    let shape = if let Kind::Chosen(_) = value { &sharded.shape } else { &sharded.whole };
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
        Kind::Chosen(v1::ChosenShards { choices }) => {
            let (devices, given) = (counted(device_count, "device"), counted(choices.len(), "choice"));
            require!(choices.len() == device_count, "the program has {devices}, but chosen has {given}");
            let choice = |v1::chosen_shards::Choice { buffer, shard, tensor }: &_| match (tensor, &**buffer) {
                (Some(message), "") => decode(message).map(Choice::Tensor),
                (None, "") | (Some(_), _) => Err(error!(InvalidArgument, "set either buffer or tensor")),
                (None, handle) => Ok(Choice::Shard { buffer: handle.parse()?, shard: *shard as usize }),
            };
            let choices = choices.iter().enumerate().map(|(device, message)| {
                choice(message).map_err(|error| error.context(format_args!("device {device}")))
            });
            Ok(RunArgument::Chosen(choices.collect::<Result<_>>()?))
        }
        Kind::Named(_) => Err(error!(Internal, "a named tensor was not turned into a buffer")),
        Kind::RunResult(v1::RunResult { run, index }) => {
            Ok(RunArgument::Awaited { run: run.parse()?, index: index as usize })
        }
    }
}

/// Decides for each result whether it stays in a buffer. Those that the client does not ask to keep go
/// inline, in order, for as long as the response stays within `room` bytes.
fn destinations(
    program: &RunProgram,
    is_kept: impl Fn(usize) -> bool,
    encoding: TensorEncoding,
    ttl: Duration,
    room: usize,
) -> Result<Vec<Option<BufferSpec>>> {
    // Upper bounds on the rest of the response: the run, a worker's name for each device, and handles.
    let devices = program.signature().device_count();
    let mut room = room.saturating_sub(1024 + devices * 300 + program.signature().results.len() * 80);
    let destination = |(index, sharded): (usize, &ShardedShape)| {
        let bytes = tensor::encoded_bytes_max(&sharded.shape, encoding).saturating_mul(devices);
        if is_kept(index) || bytes > room {
            return BufferSpec::new(BufferId::random(), sharded.clone(), devices, ttl).map(Some);
        }
        room -= bytes;
        Ok(None)
    };
    program.signature().results.iter().enumerate().map(destination).collect()
}
