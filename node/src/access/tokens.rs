//! The tokens file: who may call, and in which roles.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use anyhow::Context;
use clap::ValueEnum;
use quotamesh_protocol::catalog::table::{Fault, Field, FileError, read_file};
use serde::Serialize;
use sha2::{Digest, Sha256};

use super::Actor;
use crate::files::read_text;

/// Room for some twenty thousand tokens.
const MAX_FILE_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Check, reserve and post events
    Check,
    /// Read limits, usage, the audit trail and the mesh's state
    Read,
    /// Read, and change limits, overrides, usage and members
    Edit,
    /// Read, and approve or deny others' increase requests
    Approve,
}

const ROLES: [(&str, Role); 4] =
    [("check", Role::Check), ("read", Role::Read), ("edit", Role::Edit), ("approve", Role::Approve)];

#[derive(Debug, PartialEq)]
pub struct Holder {
    pub actor: Actor,
    pub roles: Vec<Role>,
}

/// Holders by the hash of their token. A token is 256 random bits, so a slow hash would add nothing,
/// and the time that a look-up takes tells nothing about one.
#[derive(Debug, Default, PartialEq)]
pub struct Tokens(BTreeMap<[u8; 32], Holder>);

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(ROLES[*self as usize].0)
    }
}

impl Holder {
    pub fn may(&self, needed: Role) -> bool {
        self.roles.iter().any(|&role| role == needed || (needed == Role::Read && role != Role::Check))
    }

    /// A new token, and the entry that admits it.
    pub fn mint(&self) -> anyhow::Result<(String, String)> {
        let mut secret = [0; 32];
        getrandom::fill(&mut secret).context("the system gave no random bytes")?;
        let token = format!("qm_{}", hex::encode(secret));
        let (name, roles) = (toml::Value::from(self.actor.name()), toml::Value::try_from(&self.roles)?);
        let hash = hex::encode(Sha256::digest(&token));
        Ok((token, format!("[[token]]\nname = {name}\nroles = {roles}\nsha256 = \"{hash}\"\n")))
    }
}

impl Tokens {
    pub fn load(path: &Path) -> anyhow::Result<Tokens> {
        Tokens::parse(&read_text(path, MAX_FILE_BYTES)?).with_context(|| path.display().to_string())
    }

    pub fn parse(text: &str) -> Result<Tokens, FileError> {
        read_file(text, MAX_FILE_BYTES, &["token"], |top, faults| {
            let mut tokens = Tokens::default();
            faults.extend(top.items("token").iter().filter_map(|entry| tokens.add(entry).err()));
            Ok(tokens)
        })
    }

    fn add(&mut self, entry: &Field<'_>) -> Result<(), Fault> {
        const NOT_A_HASH: &str = "it is not 64 hex digits; make the entry with `quotamesh token new`";
        let in_clear = |name: &str| {
            ["token", "secret"].contains(&name).then_some("the file holds only `sha256`; run `quotamesh token new`")
        };
        let table = entry.table(&["name", "roles", "sha256"], in_clear)?;
        let actor = Actor(table.require("name")?.as_name()?.into());
        let roles = table.require("roles")?.items().iter().map(|role| role.choice(&ROLES)).collect::<Result<_, _>>()?;
        // The value is not quoted back: it may be a token pasted by mistake.
        let hash =
            table.require("sha256")?.parse(|text| hex::FromHex::from_hex(text.trim()).or(Err(NOT_A_HASH.into())))?;
        match self.0.insert(hash, Holder { actor, roles }) {
            Some(_) => Err(table.fault("sha256", "an earlier entry has the same token; give each holder its own")),
            None => Ok(()),
        }
    }

    pub fn holder_of(&self, token: &[u8]) -> Option<&Holder> {
        self.0.get(Sha256::digest(token).as_slice())
    }

    pub fn holders(&self) -> impl Iterator<Item = (&[u8; 32], &Holder)> {
        self.0.iter()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_minted_entry_admits_its_token_and_holds_no_secret() {
        let holder = Holder { actor: Actor("billing \"eu\"".into()), roles: vec![Role::Check, Role::Edit] };
        let (token, entry) = holder.mint().unwrap();
        let tokens = Tokens::parse(&format!("\u{feff}{}", entry.replace('\n', "\r\n"))).unwrap();
        assert_eq!(tokens.holder_of(token.as_bytes()), Some(&holder));
        assert_eq!(tokens.holder_of(entry.split('"').nth_back(1).unwrap().as_bytes()), None);
        assert!(!entry.contains(&token[3..]));
    }

    #[test]
    fn a_mistake_names_its_line_and_never_repeats_a_secret() {
        let complaint = |fields| Tokens::parse(&format!("[[token]]\nname = 'a'\n{fields}")).unwrap_err().to_string();
        assert_eq!(complaint("role = 'read'"), "line 3: unknown field \"role\"; did you mean `roles`?");
        assert!(complaint("roles = ['raed']").contains("did you mean `read`?"));
        for fields in ["roles = []\nsha256 = 'qm_secret'", "token = 'qm_secret'", "sha256 = qm_secret"] {
            assert!(!complaint(fields).contains("qm_secret"), "{}", complaint(fields));
        }
    }
}
