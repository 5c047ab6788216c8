//! The steps that have been launched and not yet sent, and which of them go to the pool together.
//!
//! A request costs several round trips, which is far more than a small step takes. So the steps that gather while their
//! devices are busy are sent as one *batch*.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::Duration;

use super::array::{ArrayKey, DeviceArray, Place};
use super::program::DeviceProgram;
use super::promise::Promise;
use crate::error::Error;

/// So many steps may always wait. More may only while they are all quick, since each may hold memory.
const WAITING_STEPS_MIN: usize = 32;
const WAITING_STEPS_MAX: usize = 4096;
/// The steps that wait may take as long as so many batches.
const WAITING_BATCHES_MAX: u32 = 4;
/// No result of a batch is ready before all are. So a batch takes about this long at most, unless the pool is far away.
const BATCH_TIME_MIN: Duration = Duration::from_millis(20);
const BATCH_TIME_MAX: Duration = Duration::from_secs(1);
/// A batch may take this many times as long as its request costs.
const BATCH_TIME_PER_OVERHEAD: u32 = 8;
/// The arrays that a batch of several steps takes and gives, which bounds the size of its request.
const BATCH_ARRAYS_MAX: usize = 8192;
/// The bytes of the arrays that a batch of several steps takes along.
const BATCH_CARRIED_BYTES_MAX: usize = 1 << 20;

/// One launch of a program.
pub(super) struct Step {
    pub(super) program: DeviceProgram,
    pub(super) devices: Box<[usize]>,
    /// For each parameter, an array for each device.
    pub(super) arguments: Vec<Vec<DeviceArray>>,
    /// The same for each result.
    pub(super) results: Vec<Vec<DeviceArray>>,
    pub(super) done: Promise<()>,
}

impl Step {
    pub(super) fn new(program: DeviceProgram, devices: &[usize], arguments: Vec<Vec<DeviceArray>>) -> Self {
        let done = Promise::open();
        let arrays = |shape: &crate::tensor::Shape| {
            devices.iter().map(|&device| DeviceArray::coming(shape.clone(), device, done.clone())).collect()
        };
        let results = program.results().map(arrays).collect();
        Self { program, devices: devices.into(), arguments, results, done }
    }

    /// The error of an argument that will never exist.
    pub(super) fn failed_argument(&self) -> Option<Error> {
        let failure =
            |place: &Place| if let Place::Failed(error) = place { Some(error.clone()) } else { None };
        self.arguments.iter().flatten().find_map(|array| array.with_place(failure))
    }

    /// Marks its results as failed. The caller must then break its promise.
    pub(super) fn fail_results(&self, error: &Error) {
        self.results.iter().flatten().for_each(|array| array.set_place(Place::Failed(error.clone())));
    }
}

/// A batch that is being put together.
#[derive(Default)]
struct Gathering {
    steps: Vec<Step>,
    /// For the first array of each result of its steps: the step, and the number of the result.
    results: HashMap<ArrayKey, (usize, usize)>,
    /// The arrays in this process that it takes along, and their bytes.
    carried: HashSet<ArrayKey>,
    carried_bytes: usize,
    array_count: usize,
    time: Duration,
}

impl Gathering {
    /// Whether each argument is on hand or has failed, or is a whole result of this batch.
    fn has_arguments_of(&self, step: &Step) -> bool {
        step.arguments.iter().all(|arrays| match self.results.get(&arrays[0].key()) {
            Some(&(earlier, result)) => self.steps[earlier].results[result]
                .iter()
                .map(DeviceArray::key)
                .eq(arrays.iter().map(DeviceArray::key)),
            None => arrays.iter().all(|array| array.with_place(|place| !matches!(place, Place::Coming))),
        })
    }

    /// A step with callbacks goes alone, because a batch that fails is run again step by step.
    fn has_room_for(&self, step: &Step, time_max: Duration) -> bool {
        let first = &self.steps[0];
        first.devices == step.devices
            && !first.program.has_callbacks()
            && !step.program.has_callbacks()
            && self.time + step.program.estimate() <= time_max
            && self.array_count <= BATCH_ARRAYS_MAX
            && self.carried_bytes <= BATCH_CARRIED_BYTES_MAX
    }

    fn add(&mut self, step: Step) {
        for array in step.arguments.iter().flatten() {
            if array.with_place(|place| matches!(place, Place::Client(_))) && self.carried.insert(array.key())
            {
                self.carried_bytes += array.shape().byte_count();
            }
        }
        for (number, arrays) in step.results.iter().enumerate() {
            self.results.insert(arrays[0].key(), (self.steps.len(), number));
        }
        self.array_count += (1 + step.arguments.len() + step.results.len()) * step.devices.len();
        self.time += step.program.estimate();
        self.steps.push(step);
    }
}

/// The steps that wait, in the order of their launch, and the devices that have a batch.
pub(super) struct StepQueue {
    /// Each with the time that it was estimated to take.
    steps: VecDeque<(Step, Duration)>,
    /// The sum of those times.
    waiting_time: Duration,
    is_busy: Vec<bool>,
    batch_time: Duration,
}

impl StepQueue {
    pub(super) fn new(device_count: usize) -> Self {
        Self {
            steps: VecDeque::new(),
            waiting_time: Duration::ZERO,
            is_busy: vec![false; device_count],
            batch_time: BATCH_TIME_MIN,
        }
    }

    pub(super) fn is_full(&self) -> bool {
        let is_long = self.waiting_time >= self.batch_time * WAITING_BATCHES_MAX;
        self.steps.len() >= if is_long { WAITING_STEPS_MIN } else { WAITING_STEPS_MAX }
    }

    /// Adds a step, and returns whether its devices are idle, so that it may start.
    pub(super) fn push(&mut self, step: Step) -> bool {
        let are_idle = !step.devices.iter().any(|&device| self.is_busy[device]);
        let estimate = step.program.estimate();
        self.waiting_time += estimate;
        self.steps.push_back((step, estimate));
        are_idle
    }

    /// Takes out the next batch that can start, and marks its devices as busy.
    ///
    /// Each device runs its steps in order, so a step that must wait holds up the later ones on its devices.
    pub(super) fn take_batch(&mut self) -> Option<Vec<Step>> {
        let mut is_held = self.is_busy.clone();
        let mut batch = Gathering::default();
        let mut index = 0;
        while let Some((step, _)) = self.steps.get(index) {
            let can_go = !step.devices.iter().any(|&device| is_held[device])
                && (batch.steps.is_empty() || batch.has_room_for(step, self.batch_time))
                && batch.has_arguments_of(step);
            if can_go {
                let (step, estimate) = self.steps.remove(index).expect("the step was just seen");
                self.waiting_time -= estimate;
                batch.add(step);
                continue;
            }
            step.devices.iter().for_each(|&device| is_held[device] = true);
            let is_hopeless = match batch.steps.first() {
                Some(first) => first.devices.iter().any(|&device| is_held[device]),
                None => is_held.iter().all(|&is_held| is_held),
            };
            if is_hopeless {
                break;
            }
            index += 1;
        }
        batch.steps.first()?.devices.iter().for_each(|&device| self.is_busy[device] = true);
        Some(batch.steps)
    }

    /// Frees the devices of a batch that has ended. `overhead` is what its request took besides the run itself.
    pub(super) fn end_batch(&mut self, devices: &[usize], overhead: Option<Duration>) {
        devices.iter().for_each(|&device| self.is_busy[device] = false);
        if let Some(overhead) = overhead {
            // One slow request, as during a restart, changes it only for a few batches.
            let wanted = (overhead * BATCH_TIME_PER_OVERHEAD).clamp(BATCH_TIME_MIN, BATCH_TIME_MAX);
            self.batch_time = wanted.min(self.batch_time * 2);
        }
    }

    /// Takes out all steps.
    pub(super) fn clear(&mut self) -> Vec<Step> {
        self.waiting_time = Duration::ZERO;
        self.steps.drain(..).map(|(step, _)| step).collect()
    }
}
