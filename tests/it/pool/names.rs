//! Names through the Rust client. The Python package's tests take stores through faults.

use std::process::Command;

use crossrep::client::{Client, Cluster as Place, Publication, Value};
use crossrep::{ErrorKind, Tensor};

use crate::harness::Cluster;

fn client_of(cluster: &Cluster) -> Client {
    Client::connect(Place::remote(&cluster.url).unwrap()).unwrap()
}

#[test]
fn a_subscriber_gets_each_change_and_a_stale_publisher_is_refused() {
    let cluster = Cluster::start(2, &[]);
    let (client, mut values) = (client_of(&cluster), vec![0i32; 1 << 19]);
    let mut subscription = client.subscribe("policy");
    for (latest, changed) in [0, 7, (1 << 19) - 1].into_iter().enumerate() {
        values[changed] += 1;
        let tensor = Tensor::new(&[values.len()], &values).unwrap();
        let publication = Publication::new("policy").if_latest(latest as u64);
        client.publish(&publication, [("w", tensor.clone().into())]).unwrap();
        let (version, received) = subscription.next().unwrap().unwrap();
        assert_eq!((version.number, received), (latest as u64 + 1, vec![Value::from(tensor.clone())]));
        let refusal = client.publish(&publication, [("w", tensor.into())]).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::FailedPrecondition);
    }
}

#[test]
fn a_version_of_format_1_opens() {
    let (store, released) =
        (tempfile::tempdir().unwrap(), concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released/store-1/."));
    assert!(Command::new("cp").arg("-R").arg(released).arg(store.path()).status().unwrap().success());
    let mut cluster = Cluster::serve(&["--store", store.path().to_str().unwrap()]);
    cluster.add_worker(&[]);
    let (version, values) = client_of(&cluster).fetch("policy/é", None).unwrap();
    assert_eq!((version.number, version.is_durable, version.labels["step"].as_str()), (1, true, "100"));
    let tiles = Tensor::new(&[4, 3], &Vec::from_iter(0..12i32)).unwrap();
    assert_eq!(values, [tiles, Tensor::new(&[2], &[0.5f32, 1.5]).unwrap()].map(Value::from));
}
