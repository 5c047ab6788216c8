//! Certificate and token files: bad ones, and ones that change.

use rcgen::ExtendedKeyUsagePurpose;

use super::*;
use crate::harness::wait_for;

#[test]
fn an_authority_and_the_tokens_are_replaced_without_a_restart() {
    let (secrets, next) = (Secrets::new(), Secrets::new());
    let mut cluster = secrets.cluster(2, &[]);
    let url = cluster.url.clone();
    let lasting = connect(&url, secrets.trusting().token_file(secrets.path("client.token"))).unwrap();
    let renewed = || next.trusting().token("renewed-0123456789abc");
    assert!(attempt(&url, renewed()).is_err());

    // A certificate without its key is of no use, so the old pair stays.
    secrets.write("ca.crt", secrets.read("ca.crt") + &next.read("ca.crt"));
    secrets.write("server.crt", next.read("server.crt"));
    wait_for("the warning", || {
        attempt(&url, secrets.client()).unwrap();
        cluster.coordinator.log().contains("is not the key of").then_some(())
    });
    secrets.write("server.key", next.read("server.key"));
    secrets.write("client.token", format!("renewed-0123456789abc\n{CLIENT_TOKEN}\n"));
    wait_for("the new certificate and token", || attempt(&url, renewed()).ok());
    sum(&lasting, 4, 1000).unwrap();

    secrets.write("ca.crt", next.read("ca.crt"));
    secrets.write("client.token", "renewed-0123456789abc");
    wait_for("the old token to be refused", || attempt(&url, next.client()).err());
    wait_for("the old authority to be refused", || attempt(&url, secrets.certify(renewed())).err());
    sum(&lasting, 4, 1000).unwrap();
    sum(&connect(&url, renewed()).unwrap(), 4, crate::programs::LARGE).unwrap();
    assert!(cluster.workers.iter_mut().all(|worker| !worker.has_ended()));
}

#[test]
fn a_file_that_peers_would_refuse_stops_the_start() {
    let (secrets, foreign) = (Secrets::new(), Secrets::new());
    let mut expired = CertificateParams::default();
    expired.not_after = rcgen::date_time_ymd(2020, 1, 1);
    secrets.issue("expired", expired);
    let mut one_way = CertificateParams::default();
    one_way.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    secrets.issue("one-way", one_way);
    secrets.write("ca.key", secrets.authority.key().serialize_pem());
    secrets.write("foreign.crt", foreign.read("ca.crt"));
    secrets.write("cut.crt", &secrets.read("server.crt")[..200]);
    for (changes, cause) in [
        (&[("tls-cert", "expired.crt"), ("tls-key", "expired.key")][..], "certificate expired"),
        (&[("tls-cert", "one-way.crt"), ("tls-key", "one-way.key")], "client authentication"),
        (&[("tls-cert", "ca.crt"), ("tls-key", "ca.key")], "an authority's own"),
        (&[("tls-ca", "foreign.crt")], "not trusted here"),
        (&[("tls-ca", "server.key")], "holds no certificate"),
        (&[("tls-key", "server.crt")], "holds no unencrypted private key"),
        (&[("tls-key", "client.key")], "is not the key of"),
        (&[("tls-cert", "cut.crt")], "cut short"),
        (&[("tls-key", "")], "go together"),
        (&[("tls-ca", "")], "needs an authority"),
        (&[("client-token-file", "absent")], "cannot read"),
        (&[("worker-token-file", "server.key")], "line 1: a token may hold only"),
    ] {
        let message =
            run(crossrep(&["serve", "--listen=127.0.0.1:0"]).args(secrets.flags(changes))).failure(1);
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn pem_is_read_however_it_was_saved() {
    let secrets = Secrets::new();
    let (certificate, key) = (secrets.read("server.crt"), secrets.read("server.key"));
    secrets.write("server.crt", format!("\u{feff}Bag Attributes\n{key}{certificate}").replace('\n', " \r\n"));
    secrets.write("server.key", key.lines().map(|line| format!("    {line}\n")).collect::<String>());
    let utf16 = format!("\u{feff}{}", secrets.read("ca.crt").trim_end());
    secrets.write("ca.crt", Vec::from_iter(utf16.encode_utf16().flat_map(u16::to_le_bytes)));
    let cluster = secrets.cluster(1, &[]);
    attempt(&cluster.url, secrets.client()).unwrap();
}
