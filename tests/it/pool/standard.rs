//! What generic gRPC tools rely on: health, reflection and the details of errors.

use prost::Message;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use tonic_types::StatusExt;

use super::*;

const SERVICES: [&str; 7] = [
    "crossrep.v1.BufferService",
    "crossrep.v1.ClusterService",
    "crossrep.v1.DeviceService",
    "crossrep.v1.NameService",
    "crossrep.v1.ProgramService",
    "crossrep.v1.RankService",
    "crossrep.v1.TransferService",
];

#[tokio::test]
async fn the_coordinator_and_its_workers_are_healthy() {
    let cluster = Cluster::start(1, &[]);
    let worker = format!("http://127.0.0.1:{}", cluster.status().await.workers[0].grpc_port);
    let worker = Channel::from_shared(worker).unwrap().connect_lazy();
    for (channel, services) in [(cluster.channel(), &SERVICES[..]), (worker, &SERVICES[5..])] {
        let mut health = HealthClient::new(channel);
        for &service in services.iter().chain(&[""]) {
            let answer = health.check(HealthCheckRequest { service: service.into() }).await;
            assert_eq!(ok(answer).status(), ServingStatus::Serving);
        }
        refused(health.check(HealthCheckRequest { service: "other".into() }).await, Code::NotFound, "");
    }
}

/// The two versions have the same messages under different names.
macro_rules! reflection_test {
    ($name:ident, $version:ident) => {
        #[tokio::test]
        async fn $name() {
            use tonic_reflection::pb::$version::ServerReflectionRequest;
            use tonic_reflection::pb::$version::server_reflection_client::ServerReflectionClient;
            use tonic_reflection::pb::$version::server_reflection_request::MessageRequest;
            use tonic_reflection::pb::$version::server_reflection_response::MessageResponse;

            let cluster = Cluster::serve(&[]);
            let mut client = ServerReflectionClient::new(cluster.channel());
            let mut ask = async |question| {
                let request =
                    ServerReflectionRequest { host: String::new(), message_request: Some(question) };
                let mut answers = ok(client.server_reflection_info(tokio_stream::once(request)).await);
                answers.message().await.unwrap().unwrap().message_response.unwrap()
            };
            let MessageResponse::ListServicesResponse(list) =
                ask(MessageRequest::ListServices(String::new())).await
            else {
                panic!("no list came")
            };
            let names: Vec<_> = list.service.iter().map(|service| service.name.as_str()).collect();
            assert!(SERVICES.iter().all(|service| names.contains(service)), "{names:?}");
            assert!(!names.iter().any(|name| name.starts_with("crossrep.pool")), "{names:?}");

            let symbols = names.iter().chain(&["google.rpc.ErrorInfo"]);
            let mut questions: Vec<_> =
                symbols.map(|&it| MessageRequest::FileContainingSymbol(it.into())).collect();
            while let Some(question) = questions.pop() {
                let MessageResponse::FileDescriptorResponse(files) = ask(question).await else {
                    panic!("no file came")
                };
                let file =
                    prost_types::FileDescriptorProto::decode(&*files.file_descriptor_proto[0]).unwrap();
                questions.extend(file.dependency.into_iter().map(MessageRequest::FileByFilename));
            }
        }
    };
}

reflection_test!(reflection_v1_has_every_service_and_its_imports, v1);
reflection_test!(reflection_v1alpha_has_every_service_and_its_imports, v1alpha);

#[tokio::test]
async fn a_refused_node_is_named_in_the_details() {
    let cluster = Cluster::serve(&[]);
    let request: proto::CompileRequest =
        from_text(r#"graph { computations { nodes { name: "sum" inputs: ["a", "a"] add {} } } }"#);
    let status = refused(cluster.programs().compile(request).await, Code::InvalidArgument, r#"node "sum""#);
    let info = status.get_details_error_info().unwrap();
    assert_eq!([&info.domain, &info.reason, &info.metadata["node"]], ["crossrep", "INVALID_ARGUMENT", "sum"]);
}
