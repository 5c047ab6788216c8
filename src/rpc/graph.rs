//! Graphs, to and from their messages.

use super::proto::v1::{self, node};
use super::tensor::element_type;
use crate::collective::groups::{GroupMode, ReplicaGroup};
use crate::error::{Error, Result, error, require};
use crate::graph::{Collective, Computation, Graph, Instruction, Op, ValueShape};
use crate::kernel::Reduction;
use crate::kernel::elementwise::{Binary, Unary};

const REDUCTIONS: [(Reduction, v1::Reduction); 11] = [
    (Reduction::Sum, v1::Reduction::Sum),
    (Reduction::Product, v1::Reduction::Product),
    (Reduction::Min, v1::Reduction::Min),
    (Reduction::Max, v1::Reduction::Max),
    (Reduction::And, v1::Reduction::And),
    (Reduction::Or, v1::Reduction::Or),
    (Reduction::Xor, v1::Reduction::Xor),
    (Reduction::Mean, v1::Reduction::Mean),
    (Reduction::SumAnyOrder, v1::Reduction::SumAnyOrder),
    (Reduction::ProductAnyOrder, v1::Reduction::ProductAnyOrder),
    (Reduction::MeanAnyOrder, v1::Reduction::MeanAnyOrder),
];

const GROUP_MODES: [(GroupMode, v1::GroupMode); 5] = [
    (GroupMode::CrossReplica, v1::GroupMode::CrossReplica),
    (GroupMode::CrossPartition, v1::GroupMode::CrossPartition),
    (GroupMode::CrossReplicaAndPartition, v1::GroupMode::CrossReplicaAndPartition),
    (GroupMode::FlattenedId, v1::GroupMode::FlattenedId),
    (GroupMode::CrossReplica, v1::GroupMode::Unspecified),
];

fn decode_enum<T: Copy, Wire: Copy + Into<i32>>(table: &[(T, Wire)], field: &str, number: i32) -> Result<T> {
    match table.iter().find(|entry| entry.1.into() == number) {
        Some(entry) => Ok(entry.0),
        None if number == 0 => Err(error!(InvalidArgument, "{field} is not set")),
        None => Err(error!(InvalidArgument, "{field} has the unknown value {number}")),
    }
}

pub(crate) fn reduction(number: i32) -> Result<Reduction> {
    decode_enum(&REDUCTIONS, "reduction", number)
}

fn encode_enum<T: PartialEq, Wire: Copy + Into<i32>>(table: &[(T, Wire)], value: T) -> i32 {
    table.iter().find(|entry| entry.0 == value).expect("the table is complete").1.into()
}

fn index(field: &str, value: i64) -> Result<usize> {
    usize::try_from(value).map_err(|_| error!(InvalidArgument, "{field} cannot be negative, but is {value}"))
}

fn unless_empty(name: &str) -> Option<String> {
    (!name.is_empty()).then(|| name.to_owned())
}

impl TryFrom<&v1::Graph> for Graph {
    type Error = Error;

    fn try_from(message: &v1::Graph) -> Result<Self> {
        let node = |node: &v1::Node| Instruction::try_from(node).map_err(|error| error.at_node(&node.name));
        let computation = |message: &v1::Computation| {
            let nodes = message.nodes.iter().map(node).collect::<Result<_>>()?;
            Ok(Computation { name: message.name.clone(), nodes, root: unless_empty(&message.root) })
        };
        let count = |count: u32| (count > 0).then_some(count as usize);
        Ok(Self {
            name: message.name.clone(),
            replicas: count(message.replicas),
            partitions: count(message.partitions),
            computations: message.computations.iter().map(computation).collect::<Result<_>>()?,
            entry: unless_empty(&message.entry),
        })
    }
}

impl From<&Graph> for v1::Graph {
    fn from(graph: &Graph) -> Self {
        let computation = |computation: &Computation| v1::Computation {
            name: computation.name.clone(),
            nodes: computation.nodes.iter().map(v1::Node::from).collect(),
            root: computation.root.clone().unwrap_or_default(),
        };
        let count = |count: Option<usize>| u32::try_from(count.unwrap_or(0)).unwrap_or(u32::MAX);
        Self {
            name: graph.name.clone(),
            replicas: count(graph.replicas),
            partitions: count(graph.partitions),
            computations: graph.computations.iter().map(computation).collect(),
            entry: graph.entry.clone().unwrap_or_default(),
        }
    }
}

impl TryFrom<&v1::Node> for Instruction {
    type Error = Error;

    fn try_from(message: &v1::Node) -> Result<Self> {
        let op = message.op.as_ref();
        Ok(Self {
            name: message.name.clone(),
            inputs: message.inputs.clone(),
            control_inputs: message.control_inputs.clone(),
            shape: message.shape.as_ref().map(ValueShape::try_from).transpose()?,
            op: op
                .ok_or_else(|| error!(InvalidArgument, "it has no op that this version knows"))?
                .try_into()?,
        })
    }
}

impl From<&Instruction> for v1::Node {
    fn from(node: &Instruction) -> Self {
        Self {
            name: node.name.clone(),
            inputs: node.inputs.clone(),
            control_inputs: node.control_inputs.clone(),
            shape: node.shape.as_ref().map(v1::Shape::from),
            op: Some((&node.op).into()),
        }
    }
}

/// The recursion is as deep as the message, which prost has limited.
impl TryFrom<&v1::Shape> for ValueShape {
    type Error = Error;

    fn try_from(message: &v1::Shape) -> Result<Self> {
        if message.element_type() != v1::ElementType::Tuple {
            return message.try_into().map(Self::Array);
        }
        require!(message.dimensions.is_empty(), "a tuple has no dimensions");
        message.tuple_shapes.iter().map(Self::try_from).collect::<Result<_>>().map(Self::Tuple)
    }
}

impl From<&ValueShape> for v1::Shape {
    fn from(shape: &ValueShape) -> Self {
        match shape {
            ValueShape::Array(shape) => shape.into(),
            ValueShape::Tuple(elements) => Self {
                element_type: v1::ElementType::Tuple.into(),
                dimensions: Vec::new(),
                tuple_shapes: elements.iter().map(Self::from).collect(),
            },
        }
    }
}

/// Both conversions of an op. Element-wise ops have one name on both sides, so they are listed once.
macro_rules! convert_ops {
    (binary: $($binary:ident)*; unary: $($unary:ident)*) => {
        impl TryFrom<&node::Op> for Op {
            type Error = Error;

            fn try_from(message: &node::Op) -> Result<Self> {
                match message {
                    $(node::Op::$binary(_) => Ok(Self::Binary(Binary::$binary)),)*
                    $(node::Op::$unary(_) => Ok(Self::Unary(Unary::$unary)),)*
                    other => decode_op(other),
                }
            }
        }

        fn encode_binary(op: Binary) -> node::Op {
            match op {
                $(Binary::$binary => node::Op::$binary(v1::Binary {}),)*
            }
        }

        fn encode_unary(op: Unary) -> node::Op {
            match op {
                $(Unary::$unary => node::Op::$unary(v1::Unary {}),)*
            }
        }
    };
}

convert_ops!(binary: Add Subtract Multiply Divide Remainder Minimum Maximum And Or Xor; unary: Negate Abs Not);

fn decode_op(message: &node::Op) -> Result<Op> {
    let dimension = |value| index("dimension", value);
    let (collective, groups, mode) = match message {
        node::Op::Parameter(op) => return Ok(Op::Parameter { number: index("number", op.number)? }),
        node::Op::Constant(tensor) => return tensor.try_into().map(Op::Constant),
        node::Op::ReplicaId(_) => return Ok(Op::ReplicaId),
        node::Op::PartitionId(_) => return Ok(Op::PartitionId),
        node::Op::Tuple(_) => return Ok(Op::Tuple),
        node::Op::GetTupleElement(op) => return Ok(Op::GetTupleElement { index: index("index", op.index)? }),
        node::Op::Convert(op) => return element_type(op.element_type).map(Op::Convert),
        node::Op::CollectivePermute(op) => {
            let pair =
                |pair: &v1::SourceTarget| Ok((index("source", pair.source)?, index("target", pair.target)?));
            let pairs = op.source_target_pairs.iter().map(pair).collect::<Result<_>>()?;
            return Ok(Op::Permute { pairs, mode: decode_enum(&GROUP_MODES, "group_mode", op.group_mode)? });
        }
        node::Op::AllReduce(op) => {
            (Collective::AllReduce { reduction: reduction(op.reduction)? }, &op.replica_groups, op.group_mode)
        }
        node::Op::AllGather(op) => {
            (Collective::AllGather { dimension: dimension(op.dimension)? }, &op.replica_groups, op.group_mode)
        }
        node::Op::ReduceScatter(op) => {
            let (reduction, dimension) = (reduction(op.reduction)?, dimension(op.dimension)?);
            (Collective::ReduceScatter { reduction, dimension }, &op.replica_groups, op.group_mode)
        }
        node::Op::AllToAll(op) => {
            let dimension = op.dimension.map(dimension).transpose()?;
            let collective =
                dimension.map_or(Collective::TupleAllToAll, |dimension| Collective::AllToAll { dimension });
            (collective, &op.replica_groups, op.group_mode)
        }
        node::Op::RaggedAllToAll(op) => (Collective::RaggedAllToAll, &op.replica_groups, op.group_mode),
        node::Op::CollectiveBroadcast(op) => (Collective::Broadcast, &op.replica_groups, op.group_mode),
        _ => return Err(error!(Internal, "an op in graph.proto has no conversion")),
    };
    let group = |group: &v1::ReplicaGroup| {
        let ids = group.replica_ids.iter().map(|&id| index("an id in a group", id));
        Ok(ReplicaGroup { replica_ids: ids.collect::<Result<_>>()? })
    };
    let groups = groups.iter().map(group).collect::<Result<_>>()?;
    Ok(Op::Collective { collective, groups, mode: decode_enum(&GROUP_MODES, "group_mode", mode)? })
}

impl From<&Op> for node::Op {
    fn from(op: &Op) -> Self {
        match op {
            &Op::Parameter { number } => Self::Parameter(v1::Parameter { number: number as i64 }),
            Op::Constant(tensor) => Self::Constant(tensor.into()),
            Op::ReplicaId => Self::ReplicaId(v1::ReplicaId {}),
            Op::PartitionId => Self::PartitionId(v1::PartitionId {}),
            Op::Tuple => Self::Tuple(v1::Tuple {}),
            &Op::GetTupleElement { index } => {
                Self::GetTupleElement(v1::GetTupleElement { index: index as i64 })
            }
            &Op::Convert(element_type) => Self::Convert(v1::Convert { element_type: element_type as i32 }),
            &Op::Binary(op) => encode_binary(op),
            &Op::Unary(op) => encode_unary(op),
            Op::Collective { collective, groups, mode } => encode_collective(*collective, groups, *mode),
            Op::Permute { pairs, mode } => {
                let pair =
                    |&(source, target)| v1::SourceTarget { source: source as i64, target: target as i64 };
                Self::CollectivePermute(v1::CollectivePermute {
                    source_target_pairs: pairs.iter().map(pair).collect(),
                    group_mode: encode_enum(&GROUP_MODES, *mode),
                })
            }
        }
    }
}

fn encode_collective(collective: Collective, groups: &[ReplicaGroup], mode: GroupMode) -> node::Op {
    let group = |group: &ReplicaGroup| v1::ReplicaGroup {
        replica_ids: group.replica_ids.iter().map(|&id| id as i64).collect(),
    };
    let replica_groups = groups.iter().map(group).collect();
    let group_mode = encode_enum(&GROUP_MODES, mode);
    match collective {
        Collective::AllReduce { reduction } => {
            let reduction = encode_enum(&REDUCTIONS, reduction);
            node::Op::AllReduce(v1::AllReduce { replica_groups, group_mode, reduction })
        }
        Collective::AllGather { dimension } => {
            node::Op::AllGather(v1::AllGather { replica_groups, group_mode, dimension: dimension as i64 })
        }
        Collective::ReduceScatter { reduction, dimension } => {
            let (reduction, dimension) = (encode_enum(&REDUCTIONS, reduction), dimension as i64);
            node::Op::ReduceScatter(v1::ReduceScatter { replica_groups, group_mode, reduction, dimension })
        }
        Collective::AllToAll { dimension } => {
            node::Op::AllToAll(v1::AllToAll { replica_groups, group_mode, dimension: Some(dimension as i64) })
        }
        Collective::TupleAllToAll => {
            node::Op::AllToAll(v1::AllToAll { replica_groups, group_mode, dimension: None })
        }
        Collective::RaggedAllToAll => {
            node::Op::RaggedAllToAll(v1::RaggedAllToAll { replica_groups, group_mode })
        }
        Collective::Broadcast => {
            node::Op::CollectiveBroadcast(v1::CollectiveBroadcast { replica_groups, group_mode })
        }
    }
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;

    #[test]
    fn xla_s_bytes_decode() {
        let packed = v1::ReplicaGroup::decode(&[0x0a, 3, 2, 0, 1][..]).unwrap();
        let unpacked = v1::ReplicaGroup::decode(&[0x08, 2, 0x08, 0, 0x08, 1][..]).unwrap();
        assert_eq!([packed.replica_ids, unpacked.replica_ids], [[2, 0, 1]; 2]);

        // bf16[2,3]{1,0} with no dynamic dimension, inside a tuple.
        let array = [0x10, 16, 0x1a, 2, 2, 3, 0x2a, 4, 0x0a, 2, 1, 0, 0x32, 2, 0, 0];
        let tuple = [&[0x10, 13, 0x22, array.len() as u8], &array[..]].concat();
        let shape = ValueShape::try_from(&v1::Shape::decode(&tuple[..]).unwrap()).unwrap();
        assert_eq!(shape.to_string(), "(bf16[2,3])");
    }
}
