//! Passes a secret to one process through a place that others can read.
//!
//! The receiver and the sender each draw an X25519 key for that one secret. Their shared key gives a pad, which hides it.

use ring::agreement::{EphemeralPrivateKey, UnparsedPublicKey, X25519, agree_ephemeral};
use ring::hkdf::{HKDF_SHA256, Salt};
use ring::rand::SystemRandom;

use crate::error::{Error, Result, error};
use crate::system::id::Id;

const PUBLIC_KEY_BYTES: usize = 32;

/// A key that opens one sealed secret.
pub(crate) struct OneTimeKey {
    private: EphemeralPrivateKey,
    pub(crate) public: Vec<u8>,
}

impl OneTimeKey {
    pub(crate) fn random() -> Result<Self> {
        let failed = |_| error!(Internal, "cannot draw a key");
        let private = EphemeralPrivateKey::generate(&X25519, &SystemRandom::new()).map_err(failed)?;
        Ok(Self { public: private.compute_public_key().map_err(failed)?.as_ref().to_vec(), private })
    }

    /// Reads what [`seal`] has made for this key's public half.
    pub(crate) fn open(self, sealed: &[u8]) -> Result<Id> {
        let (sender, hidden) = sealed.split_at_checked(PUBLIC_KEY_BYTES).ok_or_else(malformed)?;
        self.apply_pad(sender, bytemuck::try_pod_read_unaligned(hidden).map_err(|_| malformed())?)
    }

    /// Hides a secret, or reveals one that the holder of `other` has hidden.
    fn apply_pad(self, other: &[u8], mut secret: Id) -> Result<Id> {
        let mut pad = [0; 32];
        agree_ephemeral(self.private, &UnparsedPublicKey::new(&X25519, other), |shared| {
            Salt::new(HKDF_SHA256, b"crossrep")
                .extract(shared)
                .expand(&[b"secret"], HKDF_SHA256)?
                .fill(&mut pad)
        })
        .flatten()
        .map_err(|_| malformed())?;
        bytemuck::bytes_of_mut(&mut secret).iter_mut().zip(pad).for_each(|(byte, mask)| *byte ^= mask);
        Ok(secret)
    }
}

/// Makes `secret` readable only with the key whose public half is `receiver`.
pub(crate) fn seal(secret: Id, receiver: &[u8]) -> Result<Vec<u8>> {
    let key = OneTimeKey::random()?;
    let mut sealed = key.public.clone();
    sealed.extend(bytemuck::bytes_of(&key.apply_pad(receiver, secret)?));
    Ok(sealed)
}

fn malformed() -> Error {
    error!(InvalidArgument, "a key or a sealed secret is malformed")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_receiver_s_key_opens_a_secret() {
        let (secret, [receiver, other]) = (Id::random(), [(); 2].map(|()| OneTimeKey::random().unwrap()));
        let sealed = seal(secret, &receiver.public).unwrap();
        assert!(!sealed.ends_with(bytemuck::bytes_of(&secret)));
        assert_ne!(other.open(&sealed), Ok(secret));
        assert_eq!(receiver.open(&sealed), Ok(secret));
    }

    #[test]
    fn malformed_input_is_refused() {
        for len in [0, 31, 32, 48, 49] {
            assert!(seal(Id::random(), &vec![0; len]).is_err());
            assert!(OneTimeKey::random().unwrap().open(&vec![0; len]).is_err());
        }
    }
}
