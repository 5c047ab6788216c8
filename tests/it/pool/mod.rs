//! The coordinator and its workers, through stock gRPC clients.

use crate::harness::Cluster;
use crate::harness::proto::{self, from_text};

#[tokio::test]
async fn a_graph_runs_on_three_worker_processes() {
    let cluster = Cluster::start(3, &[]);
    let request: proto::ExecuteRequest = from_text(
        r#"replicas: 3 result_encoding: TENSOR_ENCODING_LISTS graph { computations {
            nodes { name: "id" replica_id {} }
            nodes { name: "sum" inputs: "id" all_reduce { reduction: REDUCTION_SUM } }
        } }"#,
    );
    let response = cluster.programs().execute(request).await.unwrap().into_inner();
    let sum = "tensors { element_type: ELEMENT_TYPE_U32 uints: 3 }";
    assert_eq!(response.results, [from_text(&format!("per_device {{ {sum} {sum} {sum} }}"))]);
    assert_eq!(response.run.unwrap().placements.len(), 3);
}
