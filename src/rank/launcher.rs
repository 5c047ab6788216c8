//! Reads what torchrun, mpirun or srun has told this process about its place in their job.

use std::path::{Path, PathBuf};

use crate::error::{Result, error, require};
use crate::system::environment::variable;
use crate::system::process::Process;
use crate::wire::proto::pool::v1::meeting::Launch;

/// The variables by which one kind of launcher describes a process.
struct Launcher {
    name: &'static str,
    /// The name of the variable that holds the rank.
    rank: &'static str,
    world_size: &'static str,
    /// Reads what all processes of one job have in common, and no others.
    job_id: fn() -> Result<Vec<String>>,
}

/// The launchers that are recognised. One may run under another, whose variables then describe the inner launcher and
/// not this process. So the inner kinds come first.
const LAUNCHERS: [Launcher; 5] = [
    Launcher { name: TORCHRUN, rank: "RANK", world_size: "WORLD_SIZE", job_id: torchrun_job_id },
    Launcher {
        name: "mpirun",
        rank: "OMPI_COMM_WORLD_RANK",
        world_size: "OMPI_COMM_WORLD_SIZE",
        job_id: || values(&["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"]),
    },
    // The Hydra of MPICH and of Intel MPI, and srun with PMI-2.
    Launcher { name: "mpirun", rank: "PMI_RANK", world_size: "PMI_SIZE", job_id: pmi_job_id },
    Launcher { name: SRUN, rank: "SLURM_PROCID", world_size: "SLURM_STEP_NUM_TASKS", job_id: srun_job_id },
    Launcher { name: SRUN, rank: "SLURM_PROCID", world_size: "SLURM_NTASKS", job_id: srun_job_id },
];
const TORCHRUN: &str = "torchrun";
const SRUN: &str = "srun";

/// This process's place in a launcher's job.
#[derive(Clone, Debug)]
pub(super) struct LauncherJob {
    pub launcher: &'static str,
    pub rank: usize,
    pub world_size: usize,
    /// What tells this job from others. Empty if the launcher gives nothing.
    pub id: String,
    /// Set under torchrun.
    pub store: Option<StoreAddress>,
}

/// Where the processes of a torchrun job meet.
#[derive(Clone, Debug)]
pub(super) struct StoreAddress {
    pub host: String,
    pub port: u16,
    /// Whether torchrun itself serves a store there. If not, rank 0 does.
    pub is_served: bool,
}

impl LauncherJob {
    /// `None` if no launcher has started this process.
    pub(super) fn from_env() -> Result<Option<Self>> {
        let mut present = Vec::new();
        for launcher in &LAUNCHERS {
            if launcher.is_present()? {
                present.push(launcher);
            }
        }
        let Some((innermost, outer)) = present.split_first() else {
            return refuse_unread_launchers().map(|()| None);
        };
        let job = innermost.read_job()?;

        // Shell profiles and images often export RANK=0 and WORLD_SIZE=1. They would make each process work alone.
        let may_be_inherited = job.launcher == TORCHRUN && values(&["TORCHELASTIC_RUN_ID"])?.is_empty();
        if let Some(outer) = outer.first().filter(|_| may_be_inherited && job.world_size == 1) {
            let world_size = number(outer.world_size)?;
            require!(
                world_size == 1,
                "WORLD_SIZE is 1, but {} has started {world_size} processes; unset RANK and WORLD_SIZE for them to form \
                 a group, or set CROSSREP_WORLD_SIZE=1 for each to work alone",
                outer.name
            );
        }
        Ok(Some(job))
    }
}

/// Fails if the variables show that this process is one of several, but not its rank or how many they are.
fn refuse_unread_launchers() -> Result<()> {
    let mut signs = Vec::new();
    if variable::<usize>("WORLD_SIZE")?.is_some_and(|size| size > 1) {
        signs.push("WORLD_SIZE");
    }
    // These launchers give the size only through their own libraries.
    signs.extend(["PMIX_RANK", "PMI_ID"].into_iter().filter(|name| std::env::var_os(name).is_some()));
    require!(
        signs.is_empty(),
        "a launcher has set {}, but not both a rank and a size; set CROSSREP_GROUP, CROSSREP_RANK and \
         CROSSREP_WORLD_SIZE for its processes to form a group, or set CROSSREP_WORLD_SIZE=1 for each to work alone",
        signs.join(" and ")
    );
    Ok(())
}

impl Launcher {
    /// Whether this process runs under such a launcher, directly or not.
    fn is_present(&self) -> Result<bool> {
        let has_variables = values(&[self.rank, self.world_size])?.len() == 2;
        Ok(has_variables && (self.name != SRUN || is_task_of_a_step()?))
    }

    fn read_job(&self) -> Result<LauncherJob> {
        Ok(LauncherJob {
            launcher: self.name,
            rank: number(self.rank)?,
            world_size: number(self.world_size)?,
            id: (self.job_id)()?.join("."),
            store: if self.name == TORCHRUN { StoreAddress::from_env()? } else { None },
        })
    }
}

fn number(name: &str) -> Result<usize> {
    variable(name)?.ok_or_else(|| error!(InvalidArgument, "{name} is not set"))
}

impl StoreAddress {
    fn from_env() -> Result<Option<Self>> {
        let is_served = variable::<String>("TORCHELASTIC_USE_AGENT_STORE")?.as_deref() == Some("True");
        let address = variable("MASTER_ADDR")?.zip(variable("MASTER_PORT")?);
        Ok(address.map(|(host, port)| Self { host, port, is_served }))
    }
}

/// The torchrun that started this process. `None` if there is none, or if it cannot be seen, as from a container.
pub(super) fn own_torchrun() -> Option<Process> {
    /// Only torchrun itself sets this.
    const MARK: &str = "TORCHELASTIC_USE_AGENT_STORE";
    std::env::var_os(MARK)?;
    Process::own().ancestors().find(|&process| {
        let has_torch = process.has_loaded("libtorch") == Some(true);
        has_torch
            && process.started_with_variable(MARK) == Some(false)
            && !may_be_from_multiprocessing(process)
    })
}

/// The start of ranks by torchrun that this process was part of, if its variables show that.
///
/// torchrun gives each rank a file for its errors, `.../attempt_N/LOCAL_RANK/error.json`, in a folder that it has just made.
pub(super) fn own_launch() -> Option<Launch> {
    let file: PathBuf = std::env::var_os("TORCHELASTIC_ERROR_FILE")?.into();
    let folder = file.parent().and_then(Path::parent)?;
    folder.file_name()?.to_str().filter(|name| name.starts_with("attempt_"))?;
    let first_rank = number("RANK").ok()?.checked_sub(number("LOCAL_RANK").ok()?)?;
    Some(Launch { first_rank: first_rank.try_into().ok()?, folder: folder.to_string_lossy().into_owned() })
}

/// Whether Python's `multiprocessing` may have spawned or forked a process. torchrun starts ranks that way if it is
/// given a function, and those get their variables only after their start.
fn may_be_from_multiprocessing(process: Process) -> bool {
    let Some(words) = process.command_line() else { return true };
    let is_fork = process.ancestors().next().and_then(Process::command_line).as_ref() == Some(&words);
    is_fork || words.iter().any(|word| word.contains("multiprocessing"))
}

/// The values of those of the variables that are set.
fn values(names: &[&str]) -> Result<Vec<String>> {
    names.iter().filter_map(|name| variable(name).transpose()).collect()
}

fn torchrun_job_id() -> Result<Vec<String>> {
    // "none" is what torchrun sets if it was given no id.
    let Some(run) = variable::<String>("TORCHELASTIC_RUN_ID")?.filter(|run| run != "none") else {
        return Ok(Vec::new());
    };
    let mut id = vec![run];
    // Each machine counts its own restarts, so the counts agree only on one.
    if variable::<usize>("GROUP_WORLD_SIZE")?.is_none_or(|machines| machines == 1) {
        id.extend(values(&["TORCHELASTIC_RESTART_COUNT"])?);
    }
    id.extend(values(&["MASTER_PORT"])?);
    Ok(id)
}

fn pmi_job_id() -> Result<Vec<String>> {
    // Slurm gives a job that it has started again the same PMI_JOBID.
    if std::env::var_os("PMI_JOBID").is_some() {
        return values(&["PMI_JOBID", "SLURM_RESTART_COUNT"]);
    }
    let id = values(&["I_MPI_HYDRA_UUID"])?;
    Ok(if id.is_empty() { hydra_address().into_iter().collect() } else { id })
}

/// Where MPICH's `mpiexec` listens. It sets no job id, but gives this address to its proxy on each machine, and the
/// proxy starts the ranks.
fn hydra_address() -> Option<String> {
    Process::own().ancestors().find_map(|process| {
        let mut words = process.command_line()?.into_iter();
        words.next().filter(|program| program.ends_with("hydra_pmi_proxy"))?;
        words.skip_while(|word| word != "--control-port").nth(1)
    })
}

fn srun_job_id() -> Result<Vec<String>> {
    values(&["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"])
}

/// Whether srun started this process. A batch script and an interactive shell have a rank and a number of tasks too,
/// but run only once.
fn is_task_of_a_step() -> Result<bool> {
    /// Slurm numbers its own steps, such as the batch script's, from here.
    const FIRST_SPECIAL_STEP: u64 = 0xffff_fff0;
    let is_step = match variable::<u64>("SLURM_STEP_ID")? {
        Some(step) => step < FIRST_SPECIAL_STEP,
        None => variable::<String>("SLURM_STEP_NUM_TASKS")?.is_some(),
    };
    Ok(is_step && variable::<String>("SLURM_PTY_PORT")?.is_none())
}
