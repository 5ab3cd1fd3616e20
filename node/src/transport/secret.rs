//! The mesh's shared secret, and proofs of knowing it.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, ensure};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

const MIN_CHARACTERS: usize = 32;
/// The old one and the new one, while the secret is being rotated.
const MAX_SECRETS: usize = 2;

pub type Proof = [u8; 32];

/// Not `Debug`, so that it cannot reach a log.
pub struct Secrets(Vec<Hmac<Sha256>>);

impl Secrets {
    pub fn read(path: &Path) -> anyhow::Result<Secrets> {
        let read = || {
            let secrets = Secrets::parse(&crate::files::read_text(path, 1 << 20)?)?;
            if std::fs::metadata(path)?.permissions().mode() & 0o004 != 0 {
                tracing::warn!(file = %path.display(), "every user can read the mesh secret; chmod 600 it");
            }
            anyhow::Ok(secrets)
        };
        read().with_context(|| format!("cannot use --secret-file {}", path.display()))
    }

    pub(super) fn parse(text: &str) -> anyhow::Result<Secrets> {
        let lines: Vec<&str> = text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        ensure!(
            (1..=MAX_SECRETS).contains(&lines.len()),
            "it must hold one line, or two while the secret is rotated, and holds {}",
            lines.len()
        );
        ensure!(
            lines.iter().all(|line| line.chars().count() >= MIN_CHARACTERS),
            "a secret needs {MIN_CHARACTERS} characters or more; make one with `openssl rand -hex 32`"
        );
        let keyed = |line: &&str| Hmac::new_from_slice(line.as_bytes()).expect("HMAC takes a key of any length");
        Ok(Secrets(lines.iter().map(keyed).collect()))
    }

    /// One proof for each secret. `challenge` is unique to one direction of one TLS session.
    pub fn prove(&self, challenge: &[u8]) -> Vec<Proof> {
        self.0.iter().map(|secret| secret.clone().chain_update(challenge).finalize().into_bytes().into()).collect()
    }

    /// Whether the maker of `proofs` knows any of these secrets.
    pub fn accept(&self, challenge: &[u8], proofs: &[Proof]) -> bool {
        let is_ours = |proof: &Proof| {
            self.0.iter().any(|secret| secret.clone().chain_update(challenge).verify_slice(proof).is_ok())
        };
        proofs.iter().take(MAX_SECRETS).any(is_ours)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_that_share_either_secret_accept_each_other_in_this_session_only() {
        let (old, new) = ("o".repeat(32), "n".repeat(32));
        let [both, old, new] = [format!("{old}\r\n{new}\n\n"), old, new].map(|text| Secrets::parse(&text).unwrap());
        assert!(both.accept(b"session", &old.prove(b"session")) && new.accept(b"session", &both.prove(b"session")));
        assert!(!new.accept(b"session", &old.prove(b"session")));
        assert!(!both.accept(b"session", &both.prove(b"another session")));
        assert!(!both.accept(b"session", &[]));
    }

    #[test]
    fn a_short_secret_is_refused_without_being_shown() {
        let complaint = Secrets::parse("hunter2").err().unwrap().to_string();
        assert!(complaint.contains("32 characters") && !complaint.contains("hunter2"));
        assert!(Secrets::parse("\n").is_err());
    }
}
