//! Joining a group, and making its calls.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::Duration;

use crossrep::untyped::{Buffers, JobState, MessageRoute, UntypedGroup};
use crossrep::{
    Collective, Communicator, CommunicatorBuilder, Epoch, Error, ErrorKind, Reform, ReplicaGroup, Result,
    SharedBuffer,
};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::call::{ArrayCall, ScatteredArrays, parse_action};
use crate::credentials::PyCredentials;
use crate::errors::{exception, invalid};
use crate::memory::{ArrayMemory, plain_output};
use crate::process::{Interruption, Unforked, blocking, is_in_handler, watch_for_ctrl_c};
use crate::task::{MessageArray, Progress, Queue, Readiness, Task};

/// The number, stayed, left, since and vote of an epoch.
type EpochFields = (u64, Vec<usize>, Vec<usize>, Vec<u64>, Option<bool>);

/// A timeout in seconds. Infinity is allowed.
pub(crate) fn duration(seconds: f64) -> PyResult<Duration> {
    if seconds.is_nan() || seconds < 0.0 {
        return Err(exception(invalid(format_args!(
            "the timeout is {seconds}, but must be a number of seconds"
        ))));
    }
    Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

/// Sets the timeout of this thread's collective calls, in place of their groups'. Returns the one before.
#[pyfunction]
pub(crate) fn replace_own_timeout(seconds: Option<f64>) -> PyResult<Option<f64>> {
    let before = crossrep::untyped::replace_own_timeout(seconds.map(duration).transpose()?);
    Ok(before.map(|timeout| timeout.as_secs_f64()))
}

/// A group to join, and the settings to join it with.
#[pyclass(frozen, name = "Builder")]
pub(crate) struct PyBuilder(CommunicatorBuilder);

#[pymethods]
impl PyBuilder {
    #[new]
    #[pyo3(signature = (group, rank, timeout, server=None, transport=None, bind=None, advertise=None, data_ports=None, credentials=None, sizes=None))]
    #[expect(clippy::too_many_arguments, reason = "they are those of `crossrep.join`")]
    fn new(
        group: Option<(String, usize)>,
        rank: Option<usize>,
        timeout: Option<f64>,
        server: Option<String>,
        transport: Option<&str>,
        bind: Option<&str>,
        advertise: Option<String>,
        data_ports: Option<(u16, u16)>,
        credentials: Option<PyCredentials>,
        sizes: Option<(usize, Option<usize>)>,
    ) -> PyResult<Self> {
        crossrep::cli::telemetry::log_from_env().map_err(exception)?;
        let builder = match (group, sizes) {
            (Some((name, _)), Some((min, max))) => {
                Communicator::elastic(name, min, max).with_settings_from_env()
            }
            (Some((name, size)), None) => Communicator::builder(name, size).with_settings_from_env(),
            (None, _) => CommunicatorBuilder::from_env(),
        };
        let mut builder = builder.map_err(exception)?;
        if let Some(rank) = rank {
            builder = builder.rank(rank);
        }
        if let Some(seconds) = timeout {
            builder = builder.timeout(duration(seconds)?);
        }
        if let Some(server) = server {
            builder = builder.server(server);
        }
        if let Some(transport) = transport {
            builder = builder.transport(transport.parse().map_err(exception)?);
        }
        if let Some(address) = bind {
            builder = builder.bind(ip_address(address)?);
        }
        if let Some(host) = advertise {
            builder = builder.advertise(host);
        }
        if let Some((first, last)) = data_ports {
            builder = builder.data_ports(first..=last);
        }
        if let Some(credentials) = credentials {
            builder = builder.credentials(credentials.into());
        }
        Ok(Self(builder))
    }

    /// The same with the thread and the data port of a rank in another group. `None` if that has been closed.
    fn beside(&self, other: &PyRank) -> Option<Self> {
        let group = other.group().ok()?;
        Some(Self(self.0.clone().beside(&group)))
    }

    fn join(&self, py: Python<'_>, is_newcomer: bool) -> PyResult<PyRank> {
        blocking(py, None, || self.0.clone().newcomer(is_newcomer).join().map(PyRank::new))
    }

    /// Joins without a coordinator. `exchange` takes bytes of this rank, and returns those of all ranks. It is called several times.
    fn meet(&self, py: Python<'_>, routed: &str, exchange: Py<PyAny>) -> PyResult<PyRank> {
        let routed = ip_address(routed)?;
        // An exception from `exchange` is raised as it is, in place of the library's error.
        let mut raised = None;
        let exchange = |own: Vec<u8>| {
            let all = Python::attach(|py| exchange.call1(py, (own,))?.extract(py));
            all.map_err(|cause: PyErr| invalid(raised.insert(cause)))
        };
        let met = blocking(py, None, || self.0.clone().meet(routed, exchange).map(PyRank::new));
        raised.map_or(met, Err)
    }
}

fn ip_address(text: &str) -> PyResult<IpAddr> {
    text.parse().map_err(|_| exception(invalid(format_args!("{text:?} is not an IP address"))))
}

/// One rank of a group or sub-group. `crossrep.Group` and the PyTorch backend make their calls on it.
#[pyclass(frozen, weakref, name = "Rank")]
pub(crate) struct PyRank {
    #[pyo3(get)]
    rank: usize,
    #[pyo3(get)]
    size: usize,
    /// `None` once it is closed. A call holds a clone and not the lock, so that closing never waits for the lock.
    group: Unforked<Mutex<Option<Arc<Communicator>>>>,
    interruption: Unforked<Arc<Interruption>>,
    /// Each unfinished call holds a clone, so the reference count says whether any is running.
    calls: Arc<()>,
}

impl PyRank {
    fn new(group: Communicator) -> Self {
        let interruption = Interruption::new(UntypedGroup::of(&group).breaker());
        Self {
            rank: group.rank(),
            size: group.world_size(),
            group: Unforked::new(Mutex::new(Some(Arc::new(group)))),
            interruption: Unforked::new(interruption),
            calls: Arc::default(),
        }
    }

    /// The communicator, if this thread may make a call on it.
    pub(crate) fn group(&self) -> PyResult<Arc<Communicator>> {
        let refusal = |why| exception(Error::new(ErrorKind::FailedPrecondition, why));
        if is_in_handler() {
            return Err(refusal("a signal handler cannot make a call while another is blocked"));
        }
        let group = self.group.get()?.lock().clone();
        group.ok_or_else(|| refusal("the group has been closed"))
    }

    /// Makes a blocking call, without the GIL.
    fn call<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&Communicator) -> Result<T> + Send,
    ) -> PyResult<T> {
        let group = self.group()?;
        let _call = Arc::clone(&self.calls);
        blocking(py, Some(self.interruption.get()?), move || work(&group))
    }

    /// Makes a call now, or starts it in the background and returns its task.
    ///
    /// The work only borrows `arrays`, so that a blocking call drops them once it has the GIL again.
    fn call_or_start<A: Send + 'static>(
        &self,
        py: Python<'_>,
        in_background: bool,
        mut arrays: A,
        work: impl FnOnce(&mut A, &UntypedGroup) -> Result<()> + Send + 'static,
    ) -> PyResult<Option<Task>> {
        if !in_background {
            return self.call(py, |group| work(&mut arrays, UntypedGroup::of(group))).map(|()| None);
        }
        let (call, interruption) = (Arc::clone(&self.calls), self.interruption.get()?);
        let watch = watch_for_ctrl_c(py, interruption);
        let pending = UntypedGroup::of(&self.group()?).start(move |group| {
            let _call = call;
            watch.run(|| work(&mut arrays, group)).map(|()| 0)
        });
        Ok(Some(Task::new(pending, interruption, &self.calls)))
    }

    fn start_message(&self, route: MessageRoute, array: MessageArray) -> PyResult<Task> {
        let shape = array.memory.shape.clone();
        let pending = UntypedGroup::of(&self.group()?).start_message(route, &shape, array, |_, peer| peer);
        Ok(Task::new(pending, self.interruption.get()?, &self.calls))
    }

    /// If checking a collective's arguments has failed, counts the call as refused.
    fn or_refuse<T: Send>(&self, py: Python<'_>, checked: Result<T>) -> PyResult<T> {
        checked.or_else(|cause| self.call(py, |group| Err(UntypedGroup::of(group).refuse(cause))))
    }
}

#[pymethods]
impl PyRank {
    /// Makes a collective call. See `ArrayCall::new` for the arguments.
    #[pyo3(signature = (action, input, output, layout=None, background=false))]
    fn exchange(
        &self,
        action: &Bound<'_, PyAny>,
        input: &Bound<'_, PyAny>,
        output: &Bound<'_, PyAny>,
        layout: Option<String>,
        background: bool,
    ) -> PyResult<Option<Task>> {
        let call = self.or_refuse(
            action.py(),
            ArrayCall::new(UntypedGroup::of(&self.group()?), action, input, output, layout),
        )?;
        self.call_or_start(action.py(), background, call, ArrayCall::make)
    }

    /// The root's part in a scatter, with a vector for each rank. The others call `exchange`.
    fn scatter_blocks(&self, blocks: Vec<Bound<'_, PyAny>>, output: &Bound<'_, PyAny>) -> PyResult<()> {
        let mut arrays = self.or_refuse(output.py(), ScatteredArrays::new(&blocks, output))?;
        self.call(output.py(), |group| arrays.scatter(UntypedGroup::of(group)))
    }

    /// The shape of the result of an action on an array of this shape. It makes no call.
    fn result_shape(&self, action: &Bound<'_, PyAny>, shape: Vec<usize>) -> PyResult<Vec<usize>> {
        parse_action(action).and_then(|call| call.result_dimensions(&shape, self.size)).map_err(exception)
    }

    /// The fast path of a call that keeps its input's shape, for plain NumPy arrays. It returns the output.
    ///
    /// If the arrays need converting in Python, it makes no call and returns `None`.
    fn exchange_plain<'py>(
        &self,
        action: &Bound<'py, PyAny>,
        input: &Bound<'py, PyAny>,
        out: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let Ok(Some(output)) = plain_output(input, out) else { return Ok(None) };
        self.exchange(action, input, &output, None, false).map(|_| Some(output))
    }

    fn barrier(&self, py: Python<'_>, background: bool) -> PyResult<Option<Task>> {
        self.call_or_start(py, background, (), |(), group| group.barrier())
    }

    /// `allocate` makes the flat array for the result, given its number of elements.
    fn gather_ragged(
        &self,
        input: &Bound<'_, PyAny>,
        root: Option<usize>,
        allocate: Py<PyAny>,
    ) -> PyResult<(Py<PyAny>, Vec<usize>)> {
        let memory = self.or_refuse(input.py(), ArrayMemory::of(input))?;
        self.call(input.py(), |group| {
            let element_type = memory.shape.element_type();
            let row = memory.shape.dimensions().get(1..).unwrap_or_default();
            UntypedGroup::of(group).gather_ragged_with(
                root,
                element_type,
                row,
                memory.bytes(),
                |count, fill| {
                    let (array, mut output) = Python::attach(|py| {
                        let no_room = |cause| Error::new(ErrorKind::ResourceExhausted, cause);
                        let array = allocate.call1(py, (count,)).map_err(no_room)?;
                        ArrayMemory::writable(array.bind(py)).map(|memory| (array, memory))
                    })?;
                    fill(output.bytes_mut()).map(|()| array)
                },
            )
        })
    }

    fn send(&self, array: &Bound<'_, PyAny>, to: usize, tag: u64) -> PyResult<()> {
        let memory = ArrayMemory::of(array).map_err(exception)?;
        let (route, shape) = (MessageRoute::send_to(to, tag), &memory.shape);
        self.call(array.py(), |group| {
            let buffers = Buffers::separate(memory.bytes(), &mut []);
            UntypedGroup::of(group).pass_message(route, shape.element_type(), Some(shape), buffers).map(drop)
        })
    }

    /// Without a `source`, it takes any rank's message. It returns the sender.
    fn receive(&self, array: &Bound<'_, PyAny>, source: Option<usize>, tag: u64) -> PyResult<usize> {
        let mut memory = ArrayMemory::writable(array).map_err(exception)?;
        let (route, shape) = (MessageRoute::receive_from(source, tag), memory.shape.clone());
        self.call(array.py(), |group| {
            let buffers = Buffers::in_place(memory.bytes_mut());
            UntypedGroup::of(group).pass_message(route, shape.element_type(), Some(&shape), buffers)
        })
    }

    /// With a `readiness`, it sends only what [`Self::release`] has let go.
    #[pyo3(signature = (array, to, tag, readiness=None))]
    fn start_send(
        &self,
        array: &Bound<'_, PyAny>,
        to: usize,
        tag: u64,
        readiness: Option<&Readiness>,
    ) -> PyResult<Task> {
        let memory = ArrayMemory::of(array).map_err(exception)?;
        let (ready, _call) = (readiness.map(|it| Arc::clone(&it.0)), Some(Arc::clone(&self.calls)));
        self.start_message(
            MessageRoute::send_to(to, tag),
            MessageArray { memory, ready, progress: None, _call },
        )
    }

    /// Lets a send go on up to this many bytes.
    fn release(&self, readiness: &Readiness, bytes: usize) -> PyResult<()> {
        readiness.0.store(bytes, Release);
        self.group.get()?.lock().as_ref().inspect(|group| UntypedGroup::of(&***group).wake_messages());
        Ok(())
    }

    /// `progress` is a queue, a number of bytes, and a function: see [`Progress`].
    #[pyo3(signature = (array, source, tag, progress=None))]
    fn start_receive(
        &self,
        array: &Bound<'_, PyAny>,
        source: Option<usize>,
        tag: u64,
        progress: Option<(Bound<'_, Queue>, usize, Py<PyAny>)>,
    ) -> PyResult<Task> {
        let memory = ArrayMemory::writable(array).map_err(exception)?;
        let progress =
            progress.map(|(queue, step, function)| Progress::new(queue.get(), step, function)).transpose()?;
        self.start_message(
            MessageRoute::receive_from(source, tag),
            MessageArray { memory, ready: None, progress, _call: None },
        )
    }

    /// Cancels the receives that have no message yet, and that nobody has waited for.
    fn withdraw_receives(&self) {
        _ = self.group().inspect(|group| UntypedGroup::of(&**group).withdraw_receives());
    }

    fn set_timeout(&self, seconds: f64) -> PyResult<()> {
        UntypedGroup::of(&self.group()?).set_timeout(duration(seconds)?);
        Ok(())
    }

    /// From now on, only Ctrl-C interrupts its calls. Other signals' handlers run once the call has ended.
    fn defer_signal_handlers(&self) -> PyResult<()> {
        self.interruption.get().map(|interruption| interruption.defers_handlers.store(true, Relaxed))
    }

    /// Calls a Python function on the thread of the group's background calls.
    fn spawn(&self, py: Python<'_>, function: Py<PyAny>) -> PyResult<Option<Task>> {
        self.call_or_start(py, true, Some(function), |function, _| {
            Python::attach(|py| function.take().map_or(Ok(()), |it| it.call0(py).map(drop).map_err(invalid)))
        })
    }

    fn split(&self, py: Python<'_>, color: u64, key: i64) -> PyResult<Self> {
        self.call(py, |group| group.split(color, key).map(Self::new))
    }

    fn sub_group(&self, py: Python<'_>, groups: Vec<Vec<usize>>) -> PyResult<Self> {
        let groups = Vec::from_iter(groups.into_iter().map(ReplicaGroup::new));
        self.call(py, |group| group.sub_group(&groups).map(Self::new))
    }

    fn agree(&self, py: Python<'_>, vote: bool) -> PyResult<bool> {
        self.call(py, |group| group.agree(vote))
    }

    fn newcomers(&self, py: Python<'_>) -> PyResult<usize> {
        self.call(py, Communicator::newcomers)
    }

    fn changes(&self, py: Python<'_>, is_leaving: bool) -> PyResult<(usize, Vec<usize>)> {
        self.call(py, |group| group.announce_changes(is_leaving)).map(|it| (it.newcomers, it.leaving))
    }

    fn epoch(&self) -> PyResult<EpochFields> {
        let Epoch { number, stayed, left, since, vote, .. } = self.group()?.epoch();
        Ok((number, stayed, left, since, vote))
    }

    fn reform(&self, py: Python<'_>, min_size: Option<usize>, accepts_minority: bool) -> PyResult<Self> {
        let conditions = Reform::default().accept_minority(accepts_minority);
        let conditions = min_size.map_or(conditions, |min_size| conditions.min_size(min_size));
        self.call(py, |group| group.reform_shared(conditions).map(Self::new))
    }

    fn report_job(&self, state: &str) -> PyResult<()> {
        let state = match state {
            "running" => JobState::Running,
            "abandoned" => JobState::Abandoned,
            "finished" => JobState::Finished,
            _ => return Err(exception(invalid(format_args!("a job cannot be {state:?}")))),
        };
        UntypedGroup::of(&self.group()?).report_job(state);
        Ok(())
    }

    fn follows_lost_job(&self) -> PyResult<bool> {
        Ok(UntypedGroup::of(&self.group()?).follows_lost_job())
    }

    fn set_busy_timeout(&self, seconds: f64) -> PyResult<()> {
        UntypedGroup::of(&self.group()?).set_busy_timeout(duration(seconds)?);
        Ok(())
    }

    /// It is also true once the group is closed.
    fn is_broken(&self) -> PyResult<bool> {
        Ok(self.group.get()?.lock().as_ref().is_none_or(|group| UntypedGroup::of(group).is_broken()))
    }

    fn may_have_split(&self) -> PyResult<bool> {
        Ok(UntypedGroup::of(&self.group()?).may_have_split())
    }

    fn report_progress(&self, job_id: u64, loops: u64, steps: u64) -> PyResult<()> {
        UntypedGroup::of(&self.group()?).report_progress(job_id, loops, steps);
        Ok(())
    }

    fn is_outrun(&self) -> PyResult<bool> {
        Ok(UntypedGroup::of(&self.group()?).is_outrun())
    }

    /// Counts a call whose arguments Python has refused, and raises.
    fn refuse(&self, py: Python<'_>, cause: &str) -> PyResult<()> {
        self.or_refuse(py, Err(invalid(cause)))
    }

    /// Whether any call or send is unfinished, or any receive that someone waits for.
    fn is_busy(&self) -> bool {
        Arc::strong_count(&self.calls) > 1
    }

    /// Fails its calls, and those of its epoch's other groups, without telling the peers.
    fn end_calls(&self) {
        _ = self.group().inspect(|group| UntypedGroup::of(&**group).end_calls());
    }

    fn abort(&self, reason: &str) {
        if let Ok(interruption) = self.interruption.get() {
            interruption.breaker.abort(reason);
        }
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        if is_in_handler() {
            self.abort("a signal handler closed it");
            return Ok(());
        }
        // A forked child leaves its parent's group alone.
        let Ok(slot) = self.group.get() else { return Ok(()) };
        let Some(group) = slot.lock().clone() else { return Ok(()) };
        // Work in the background may still make calls, so the group stays until that is done.
        blocking(py, Some(self.interruption.get()?), move || {
            let outcome = UntypedGroup::of(&group).close();
            slot.lock().take();
            outcome
        })
    }
}

/// Shared memory, which peers on the same host read without a copy.
#[pyclass(frozen, name = "SharedMemory")]
pub(crate) struct PySharedMemory {
    #[pyo3(get)]
    address: usize,
    _buffer: SharedBuffer<u8>,
}

#[pymethods]
impl PySharedMemory {
    #[new]
    fn new(bytes: usize) -> PyResult<Self> {
        let mut buffer = SharedBuffer::zeroed(bytes).map_err(exception)?;
        Ok(Self { address: buffer.as_mut_ptr() as usize, _buffer: buffer })
    }
}
