//! Decrypts the records of a TLS 1.3 connection where they lie, after rustls has made the handshake.
//!
//! rustls copies what it receives three times, which on a fast link costs as much as the cipher. It still encrypts all
//! that is sent, so nothing here can reuse a nonce. The format is that of RFC 8446, sections 4.6.3, 5 and 7.

use std::io::{self, Read};
use std::ops::Range;

use parking_lot::Mutex;
use ring::{aead, hkdf};
use rustls::{AlertDescription, CipherSuite, ContentType, KeyLog};

/// A record's type, version and length.
const HEADER_BYTES: usize = 5;
/// The most that may follow a header.
const BODY_BYTES_MAX: usize = (16 << 10) + 256;
const RECORD_BYTES_MAX: usize = HEADER_BYTES + BODY_BYTES_MAX;
/// A destination of this size takes the records themselves. In a smaller one, moving the last record out would cost more
/// than that saves.
const IN_PLACE_BYTES_MIN: usize = 2 * RECORD_BYTES_MAX;

/// Catches the secret from which one end's receiving keys follow. rustls hands secrets only to a key log.
pub(super) struct ReceivingSecret {
    label: &'static str,
    secret: Mutex<Option<Vec<u8>>>,
}

impl ReceivingSecret {
    pub(super) fn of_client() -> Self {
        Self { label: "SERVER_TRAFFIC_SECRET_0", secret: Mutex::default() }
    }

    pub(super) fn of_server() -> Self {
        Self { label: "CLIENT_TRAFFIC_SECRET_0", secret: Mutex::default() }
    }
}

impl KeyLog for ReceivingSecret {
    fn log(&self, _label: &str, _client_random: &[u8], secret: &[u8]) {
        *self.secret.lock() = Some(secret.to_vec());
    }

    fn will_log(&self, label: &str) -> bool {
        label == self.label
    }
}

/// Shows no secret.
impl std::fmt::Debug for ReceivingSecret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.label)
    }
}

/// The keys for one direction, until the sender updates them.
struct TrafficKeys {
    algorithms: (&'static aead::Algorithm, hkdf::Algorithm),
    secret: hkdf::Prk,
    key: aead::LessSafeKey,
    iv: [u8; aead::NONCE_LEN],
    /// The number of the next record.
    sequence: u64,
}

/// The length of what HKDF derives.
struct Length(usize);

impl hkdf::KeyType for Length {
    fn len(&self) -> usize {
        self.0
    }
}

/// HKDF-Expand-Label, with an empty context.
fn expand(secret: &hkdf::Prk, label: &str, len: usize) -> Vec<u8> {
    let label = format!("tls13 {label}");
    let info = [&(len as u16).to_be_bytes()[..], &[label.len() as u8], label.as_bytes(), &[0]];
    let mut derived = vec![0; len];
    secret.expand(&info, Length(len)).and_then(|it| it.fill(&mut derived)).expect("keys are short");
    derived
}

impl TrafficKeys {
    fn new(algorithms: (&'static aead::Algorithm, hkdf::Algorithm), secret: &[u8]) -> Self {
        let (cipher, hash) = algorithms;
        let secret = hkdf::Prk::new_less_safe(hash, secret);
        let key = aead::UnboundKey::new(cipher, &expand(&secret, "key", cipher.key_len()));
        let key = aead::LessSafeKey::new(key.expect("the key has the cipher's length"));
        let iv = expand(&secret, "iv", aead::NONCE_LEN).try_into().expect("the IV has a nonce's length");
        Self { algorithms, secret, key, iv, sequence: 0 }
    }

    /// The keys after a KeyUpdate.
    fn next(&self) -> Self {
        let len = hkdf::KeyType::len(&self.algorithms.1);
        Self::new(self.algorithms, &expand(&self.secret, "traffic upd", len))
    }

    /// Decrypts the record whose body fills `buffer` from `body_start` on. Returns its true type, and its content, which
    /// then starts where `buffer` does.
    fn open<'a>(
        &mut self,
        header: [u8; HEADER_BYTES],
        buffer: &'a mut [u8],
        body_start: usize,
    ) -> Result<(ContentType, &'a [u8]), rustls::Error> {
        let mut nonce = self.iv;
        for (byte, counted) in nonce[4..].iter_mut().zip(self.sequence.to_be_bytes()) {
            *byte ^= counted;
        }
        let nonce = aead::Nonce::assume_unique_for_key(nonce);
        let opened = self.key.open_within(nonce, aead::Aad::from(header), buffer, body_start..);
        let padded = opened.map_err(|_| rustls::Error::DecryptError)?;
        self.sequence += 1;
        let end = padded.iter().rposition(|&byte| byte != 0).ok_or(rustls::Error::DecryptError)?;
        Ok((padded[end].into(), &padded[..end]))
    }
}

/// Turns a connection's records into plain text, wherever they lie.
struct Decryptor {
    keys: TrafficKeys,
    /// Set once nothing more can be read: to `Ok` if the other end has closed.
    end: Option<Result<(), rustls::Error>>,
}

impl Decryptor {
    /// Decrypts the whole records in the span `sealed` of `buffer`, and leaves that span at what remains. Their plain text
    /// goes to the start of `buffer`, and its length is returned.
    fn open_all(&mut self, buffer: &mut [u8], sealed: &mut Range<usize>) -> usize {
        let mut plain_bytes = 0;
        while self.end.is_none() {
            match self.open(&mut buffer[plain_bytes..sealed.end], sealed.start - plain_bytes) {
                Ok(Some(record)) => {
                    sealed.start += record.sealed_bytes;
                    plain_bytes += record.plain_bytes;
                }
                Ok(None) => break,
                Err(error) => self.end = Some(Err(error)),
            }
        }
        plain_bytes
    }

    /// Handles the record at `start`, if all of it is there. Its plain text goes to the start of `buffer`.
    fn open(&mut self, buffer: &mut [u8], start: usize) -> Result<Option<OpenedRecord>, rustls::Error> {
        /// The handshake message KeyUpdate, without its last byte. That asks this end to update its keys too, which
        /// rustls does when they need it.
        const KEY_UPDATE: [u8; 4] = [24, 0, 0, 1];
        let Some(&header) = buffer[start..].first_chunk::<HEADER_BYTES>() else { return Ok(None) };
        let sealed_bytes = HEADER_BYTES + usize::from(u16::from_be_bytes([header[3], header[4]]));
        if sealed_bytes > RECORD_BYTES_MAX {
            return Err(rustls::Error::PeerSentOversizedRecord);
        }
        let Some(buffer) = buffer.get_mut(..start + sealed_bytes) else { return Ok(None) };
        let mut plain_bytes = 0;
        match self.keys.open(header, buffer, start + HEADER_BYTES)? {
            (ContentType::ApplicationData, content) => plain_bytes = content.len(),
            (ContentType::Handshake, [message @ .., _]) if message == KEY_UPDATE => {
                self.keys = self.keys.next()
            }
            (ContentType::Alert, &[_level, description]) => match description.into() {
                AlertDescription::CloseNotify => self.end = Some(Ok(())),
                alert => return Err(rustls::Error::AlertReceived(alert)),
            },
            (got_type, _) => {
                let expect_types = vec![ContentType::ApplicationData];
                return Err(rustls::Error::InappropriateMessage { expect_types, got_type });
            }
        }
        Ok(Some(OpenedRecord { sealed_bytes, plain_bytes }))
    }
}

/// A record's length as it came, and that of its plain text.
struct OpenedRecord {
    sealed_bytes: usize,
    plain_bytes: usize,
}

/// The receiving half of a TLS 1.3 connection.
pub(crate) struct RecordReader {
    decryptor: Decryptor,
    /// Room for one record, for what cannot be read straight into its destination.
    inbox: Box<[u8]>,
    /// What in the inbox is decrypted, and has yet to be handed out.
    plain: Range<usize>,
    /// The start of a record that has not all come, in the inbox.
    sealed: Range<usize>,
}

impl RecordReader {
    /// Takes over from rustls, which must have read exactly `records_read` records since the handshake.
    pub(super) fn new(
        connection: &rustls::Connection,
        secret: &ReceivingSecret,
        records_read: u64,
    ) -> io::Result<Self> {
        let refusal = || io::Error::other("a link needs TLS 1.3");
        let algorithms = match connection.negotiated_cipher_suite().ok_or_else(refusal)?.suite() {
            CipherSuite::TLS13_AES_128_GCM_SHA256 => (&aead::AES_128_GCM, hkdf::HKDF_SHA256),
            CipherSuite::TLS13_AES_256_GCM_SHA384 => (&aead::AES_256_GCM, hkdf::HKDF_SHA384),
            CipherSuite::TLS13_CHACHA20_POLY1305_SHA256 => (&aead::CHACHA20_POLY1305, hkdf::HKDF_SHA256),
            _ => return Err(refusal()),
        };
        let keys = TrafficKeys::new(algorithms, &secret.secret.lock().take().ok_or_else(refusal)?);
        let decryptor = Decryptor { keys: TrafficKeys { sequence: records_read, ..keys }, end: None };
        Ok(Self { decryptor, inbox: vec![0; RECORD_BYTES_MAX].into(), plain: 0..0, sealed: 0..0 })
    }

    /// Puts the next plain text at the start of `into`, and may overwrite the rest. Returns its length, which is 0 if the
    /// other end has closed. It calls `receive` for more of the connection's bytes, and passes on its errors.
    pub(crate) fn read(
        &mut self,
        into: &mut [u8],
        mut receive: impl FnMut(&mut [u8]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        while !self.holds_input() && into.len() >= IN_PLACE_BYTES_MIN {
            if let count @ 1.. = self.read_in_place(into, &mut receive)? {
                return Ok(count);
            }
        }
        let count = self.peek(receive)?.read(into)?;
        self.plain.start += count;
        Ok(count)
    }

    /// Receives records into their destination, and decrypts them there. Only an unfinished one passes through the inbox.
    fn read_in_place(
        &mut self,
        into: &mut [u8],
        mut receive: impl FnMut(&mut [u8]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let held = self.sealed.len();
        let count = receive(&mut into[held..])?;
        into[..held].copy_from_slice(&self.inbox[self.sealed.clone()]);
        let mut sealed = 0..held + count;
        let plain_bytes = self.decryptor.open_all(into, &mut sealed);
        if count == 0 {
            self.decryptor.end = Some(Ok(()));
        } else if self.decryptor.end.is_none() {
            self.sealed = 0..sealed.len();
            self.inbox[self.sealed.clone()].copy_from_slice(&into[sealed]);
        }
        Ok(plain_bytes)
    }

    /// Like [`Self::read`], but it leaves the plain text in the inbox.
    pub(crate) fn peek(
        &mut self,
        mut receive: impl FnMut(&mut [u8]) -> io::Result<usize>,
    ) -> io::Result<&[u8]> {
        while !self.holds_input() {
            self.inbox.copy_within(self.sealed.clone(), 0);
            self.sealed = 0..self.sealed.len();
            match receive(&mut self.inbox[self.sealed.end..])? {
                0 => self.decryptor.end = Some(Ok(())),
                count => self.sealed.end += count,
            }
            self.plain = 0..self.decryptor.open_all(&mut self.inbox, &mut self.sealed);
        }
        match &self.decryptor.end {
            Some(Err(error)) if self.plain.is_empty() => Err(io::Error::other(error.clone())),
            _ => Ok(&self.inbox[self.plain.clone()]),
        }
    }

    /// Whether [`Self::read`] would return without receiving more.
    pub(crate) fn holds_input(&self) -> bool {
        !self.plain.is_empty() || self.decryptor.end.is_some()
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::sync::Arc;

    use rustls::crypto::CryptoProvider;
    use rustls::pki_types::PrivateKeyDer;
    use rustls::{ClientConfig, ClientConnection, Connection, ServerConfig, ServerConnection};

    use super::super::material::PROVIDER;
    use super::*;

    fn sent(connection: &mut Connection) -> Vec<u8> {
        let mut bytes = Vec::new();
        while connection.wants_write() {
            connection.write_tls(&mut bytes).unwrap();
        }
        bytes
    }

    /// A client of rustls, and a reader in place of the server that it has shaken hands with.
    fn pair(suite: rustls::SupportedCipherSuite) -> (Connection, RecordReader) {
        let provider = Arc::new(CryptoProvider { cipher_suites: vec![suite], ..(**PROVIDER).clone() });
        let made = rcgen::generate_simple_self_signed(["a".to_owned()]).unwrap();
        let mut roots = rustls::RootCertStore::empty();
        roots.add(made.cert.der().clone()).unwrap();
        let client = ClientConfig::builder_with_provider(Arc::clone(&provider));
        let client = client.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
        let client = ClientConnection::new(client.with_no_client_auth().into(), "a".try_into().unwrap());
        let key = PrivateKeyDer::try_from(made.signing_key.serialize_der()).unwrap();
        let server =
            ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
        let mut server = server.with_no_client_auth().with_single_cert(vec![made.cert.into()], key).unwrap();
        let secret = Arc::new(ReceivingSecret::of_server());
        server.key_log = secret.clone();
        let mut ends: [Connection; 2] =
            [client.unwrap().into(), ServerConnection::new(server.into()).unwrap().into()];
        for from in [0, 1, 0] {
            let mut flight = &sent(&mut ends[from])[..];
            while !flight.is_empty() {
                ends[1 - from].read_tls(&mut flight).unwrap();
                ends[1 - from].process_new_packets().unwrap();
            }
        }
        let [mut client, server] = ends;
        client.set_buffer_limit(None);
        (client, RecordReader::new(&server, &secret, 0).unwrap())
    }

    /// All the plain text in `stream`, which arrives in random pieces, and the error that ended it.
    fn read_all(
        reader: &mut RecordReader,
        mut stream: &[u8],
        random: &mut fastrand::Rng,
    ) -> (Vec<u8>, Option<String>) {
        let mut text = Vec::new();
        loop {
            let mut into = vec![0; random.usize(1..=IN_PLACE_BYTES_MIN << 3) >> random.u8(..4) | 1];
            let receive = |room: &mut [u8]| {
                let count = room.len().min(1 << random.usize(..18));
                stream.read(&mut room[..count])
            };
            match reader.read(&mut into, receive) {
                Ok(0) => return (text, None),
                Ok(count) => text.extend(&into[..count]),
                Err(error) => return (text, Some(error.to_string())),
            }
        }
    }

    #[test]
    fn it_reads_what_rustls_sends_under_every_cipher_and_through_updates_of_the_keys() {
        let mut random = fastrand::Rng::with_seed(1);
        for &suite in PROVIDER.cipher_suites.iter().filter(|suite| suite.tls13().is_some()) {
            let (mut client, mut reader) = pair(suite);
            let text: Vec<u8> = (0..600_000).map(|_| random.u8(..3)).collect();
            let mut stream = Vec::new();
            for piece in text.chunks(47_001) {
                client.writer().write_all(piece).unwrap();
                if random.bool() {
                    client.refresh_traffic_keys().unwrap();
                }
                stream.extend(sent(&mut client));
            }
            client.send_close_notify();
            stream.extend(sent(&mut client));
            stream.extend(b"nothing after the end is read");
            assert!(read_all(&mut reader, &stream, &mut random) == (text, None), "{suite:?}");
        }
    }

    #[test]
    fn a_changed_dropped_or_repeated_record_is_never_read() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..60 {
            let (mut client, mut reader) = pair(PROVIDER.cipher_suites[0]);
            let mut records = [b"one", b"two", b"six"].map(|text| {
                client.writer().write_all(text).unwrap();
                sent(&mut client)
            });
            let at = random.usize(..records[1].len());
            match random.u8(..4) {
                0 => records[1].clear(),
                1 => records[1] = records[0].clone(),
                _ => records[1][at] ^= 1 << random.u8(..8),
            }
            // The padding lets a record whose length has grown be complete.
            let stream = [records.concat(), vec![0; BODY_BYTES_MAX]].concat();
            let (text, error) = read_all(&mut reader, &stream, &mut random);
            assert!(text == b"one" && error.is_some());
        }
    }
}
