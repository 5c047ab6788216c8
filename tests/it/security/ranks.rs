//! Embedded ranks under TLS.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use crossrep::{Collective, CollectiveExt, ErrorKind, Reduction, Transport};

use super::*;
use crate::harness::reserve_port;
use crate::ranks::{member, on_each};

/// Passes on what comes to `listener`, and returns all that it has carried.
fn tap(listener: TcpListener, target: (&'static str, u16)) -> Arc<Mutex<Vec<u8>>> {
    let carried = Arc::new(Mutex::new(Vec::new()));
    let copy = Arc::clone(&carried);
    std::thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let Ok(far) = TcpStream::connect(target) else { return };
            for (mut from, mut to) in [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)] {
                let (carried, mut bytes) = (Arc::clone(&copy), vec![0; 1 << 16]);
                std::thread::spawn(move || {
                    while let Ok(count @ 1..) = from.read(&mut bytes) {
                        carried.lock().unwrap().extend(&bytes[..count]);
                        drop(to.write_all(&bytes[..count]));
                    }
                    drop(to.shutdown(std::net::Shutdown::Write));
                });
            }
        }
    });
    carried
}

/// Whether a tensor's bytes can be read on the way to rank 1.
fn is_readable_on_the_wire(cluster: &Cluster, credentials: Credentials) -> bool {
    const MARK: &[u8; 16] = b"a tensor's bytes";
    let (_reservation, port) = reserve_port();
    let carried = tap(TcpListener::bind(("127.0.0.2", port)).unwrap(), ("127.0.0.1", port));
    on_each(0..2, |rank| {
        let builder =
            member(cluster, "g", 2).rank(rank).transport(Transport::Tcp).credentials(credentials.clone());
        let tapped =
            builder.clone().bind([127, 0, 0, 1].into()).advertise("127.0.0.2").data_ports(port..=port);
        let group = if rank == 1 { tapped } else { builder }.join().unwrap();
        let mut bytes = if rank == 0 { MARK.repeat(1 << 16) } else { vec![0; 1 << 20] };
        group.broadcast(&mut bytes, 0).unwrap();
        assert!(bytes == MARK.repeat(1 << 16));
        group.close().unwrap();
    });
    let carried = carried.lock().unwrap();
    assert!(carried.len() > 1 << 20);
    carried.windows(MARK.len()).any(|window| window == MARK)
}

#[test]
fn tls_hides_tensors_that_plain_tcp_shows() {
    assert!(is_readable_on_the_wire(&Cluster::serve(&[]), Credentials::default()));
    let secrets = Secrets::new();
    assert!(!is_readable_on_the_wire(&secrets.cluster(0, &[]), secrets.certify(secrets.client())));
}

#[test]
fn survivors_reform_under_tls() {
    let secrets = Secrets::new();
    let cluster = secrets.cluster(0, &[]);
    // A break also fails the call that a slower rank is still in, so all leave the barrier first.
    let groups = on_each(0..3, |rank| {
        let builder = member(&cluster, "g", 3).rank(rank).transport(Transport::Tcp);
        let group = builder.credentials(secrets.certify(secrets.client())).join().unwrap();
        group.barrier().map(|()| group).unwrap()
    });
    on_each(groups, |group| {
        if group.rank() == 1 {
            return drop(group.close());
        }
        assert!(group.all_reduce(&mut [1u32], Reduction::Sum).is_err());
        let (group, mut count) = (group.reform().unwrap(), [1u32]);
        group.all_reduce(&mut count, Reduction::Sum).unwrap();
        assert_eq!(count, [2]);
    });
}

#[test]
fn a_rank_without_the_right_credentials_fails_at_once() {
    let (secrets, foreign) = (Secrets::new(), Secrets::new());
    let cluster = secrets.cluster(0, &[]);
    for (credentials, kind, cause) in [
        (secrets.client(), ErrorKind::InvalidArgument, "needs an authority, a certificate and a key"),
        (secrets.certify(secrets.trusting()), ErrorKind::Unauthenticated, "needs a token"),
        (foreign.certify(foreign.client()), ErrorKind::Unauthenticated, "not trusted here"),
    ] {
        let error = member(&cluster, "g", 2).credentials(credentials).join().unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(cause), "{error:?}");
    }
}

#[test]
fn the_data_port_takes_only_certificates_of_its_authority() {
    let (secrets, foreign) = (Secrets::new(), Secrets::new());
    // The coordinator and rank 0 trust both authorities, so that only rank 1's data port can refuse.
    let own = secrets.read("ca.crt");
    secrets.write("own.crt", &own);
    secrets.write("ca.crt", own + &foreign.read("ca.crt"));
    let cluster = secrets.cluster(0, &[]);
    let credentials = [
        foreign.certify(secrets.client()),
        secrets.certify(secrets.client()).tls_ca(secrets.path("own.crt")),
    ];
    let errors = on_each(credentials.into_iter().enumerate(), |(rank, credentials)| {
        let builder = member(&cluster, "g", 2).rank(rank).transport(Transport::Tcp).credentials(credentials);
        builder.join().and_then(|group| group.barrier()).unwrap_err().to_string()
    });
    assert!(errors.iter().any(|error| error.contains("authority")), "{errors:?}");
}

#[test]
fn a_rank_takes_the_first_free_port_of_its_range() {
    let cluster = Cluster::serve(&[]);
    // Below the ports that the system hands out, and on an address that no other test uses.
    let within =
        |name: &str| member(&cluster, name, 1).bind([127, 0, 8, 1].into()).data_ports(17430..=17431).join();
    let _groups = [within("a").unwrap(), within("b").unwrap()];
    let groups = crate::programs::block_on(cluster.status()).groups;
    assert_eq!(Vec::from_iter(groups.iter().map(|group| group.members[0].data_port)), [17430, 17431]);
    assert!(within("c").unwrap_err().to_string().contains("no port from 17430 to 17431 is free"));
}
