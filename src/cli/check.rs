//! `crossrep check`.

use std::io::Write;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use bytesize::ByteSize;

use crate::collective::Tuning;
use crate::error::{Quoted, Result, counted, listed};
use crate::graph::{Graph, Program, Traffic};
use crate::tensor::file::in_file;

/// The arguments that `check` shares with `run`.
#[derive(clap::Args)]
pub(super) struct ProgramArgs {
    /// A graph: a .txtpb, .json or .binpb file
    #[arg(value_name = "PROGRAM")]
    path: PathBuf,
    /// The number of replicas [default: the program's, else 1]
    #[arg(long, value_name = "R")]
    replicas: Option<NonZeroUsize>,
    /// The number of partitions of each replica [default: the program's, else 1]
    #[arg(long, value_name = "P")]
    partitions: Option<NonZeroUsize>,
}

impl ProgramArgs {
    pub(super) fn load(&self) -> Result<(Graph, Program)> {
        let mut graph = Graph::load(&self.path)?;
        graph.replicas = self.replicas.map(usize::from).or(graph.replicas);
        graph.partitions = self.partitions.map(usize::from).or(graph.partitions);
        let program = Program::verify(&graph, None, None).map_err(in_file(&self.path))?;
        Ok((graph, program))
    }
}

pub(super) type Args = ProgramArgs;

pub(super) fn run(args: Args) -> Result<()> {
    let (_, program) = args.load()?;
    super::print(|output| report(output, &program))
}

fn report(output: &mut dyn Write, program: &Program) -> std::io::Result<()> {
    let name = if program.name().is_empty() { String::new() } else { format!(" {}", Quoted(program.name())) };
    let (replicas, partitions) = (program.replicas(), program.partitions());
    writeln!(
        output,
        "program{name}: {} of {}",
        counted(replicas, "replica"),
        counted(partitions, "partition")
    )?;
    for (number, parameter) in program.parameters().iter().enumerate() {
        writeln!(output, "  arg{number} {}: {}", Quoted(&parameter.name), parameter.shape)?;
    }
    for (number, shape) in program.results().iter().enumerate() {
        writeln!(output, "  out{number}: {shape}")?;
    }
    writeln!(output, "  memory: {} a device, besides its arguments", ByteSize(program.peak_bytes()))?;
    for (near, far) in program.traffic(&Tuning::ONE_HOST).zip(program.traffic(&Tuning::NETWORK)) {
        writeln!(output, "node {}: {}\n  {}", Quoted(&near.node), near.op, near.participants)?;
        match (cost(&near), cost(&far)) {
            (near, far) if near == far => writeln!(output, "  algorithm {near}")?,
            (near, far) => {
                writeln!(output, "  on one host, algorithm {near}\n  between hosts, algorithm {far}")?
            }
        }
    }
    Ok(())
}

fn cost(traffic: &Traffic) -> String {
    let moved = traffic.sent.map_or("the bytes moved depend on the data".to_owned(), |sent| {
        let (total, most) = (ByteSize(sent.total_bytes), ByteSize(sent.device_bytes_max));
        format!("moves {total}, at most {most} from one device")
    });
    format!("{}: {moved}", listed(&traffic.algorithms))
}
