//! `quotamesh token`: the entries of a tokens file.

use std::fs::OpenOptions;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::{Args, Subcommand};
use quotamesh_protocol::catalog::table::check_name;
use serde_json::{Value, json};

use super::output;
use crate::access::{Actor, Holder, Role, Tokens};

#[derive(Args)]
pub struct Token {
    #[command(subcommand)]
    action: Action,
    /// The file that nodes are given as --tokens-file
    #[arg(long, global = true, env = "QUOTAMESH_TOKENS_FILE", default_value = "tokens.toml")]
    tokens_file: PathBuf,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Action {
    /// Make a token, add its hash to the file, and print it once
    New {
        /// Who holds it, as the audit trail will name them
        #[arg(value_parser = |name: &str| check_name(name).map(|()| name.to_owned()))]
        name: String,
        /// What it may do
        #[arg(long, visible_alias = "role", required = true, value_delimiter = ',')]
        roles: Vec<Role>,
    },
    /// Check the file, and list its names and roles
    List,
}

impl Token {
    pub fn execute(self) -> anyhow::Result<()> {
        match self.action {
            Action::New { name, roles } => {
                let token = add(&self.tokens_file, &Holder { actor: Actor(name.as_str().into()), roles })?;
                eprintln!("Added to {}; nodes read it at start and on SIGHUP.", self.tokens_file.display());
                if self.json { output::json(&json!({"name": name, "token": token})) } else { output::line(token) }
            }
            Action::List => {
                let row = |(hash, holder): (&[u8; 32], &Holder)| json!({"name": holder.actor.name(), "roles": holder.roles, "sha256": hex::encode(hash)});
                let mut rows: Vec<Value> = Tokens::load(&self.tokens_file)?.holders().map(row).collect();
                rows.sort_by_key(|row| output::cell(&row["name"]));
                if self.json {
                    output::json(&rows)
                } else {
                    output::table_of(&rows.into(), &["name", "roles", "sha256"])
                }
            }
        }
    }
}

fn add(path: &Path, holder: &Holder) -> anyhow::Result<String> {
    let cannot_write = || format!("cannot write {}", path.display());
    let mut file = OpenOptions::new().append(true).create(true).mode(0o600).open(path).with_context(cannot_write)?;
    Tokens::load(path)?;
    let (token, entry) = holder.mint()?;
    file.write_all(format!("\n{entry}").as_bytes()).and_then(|()| file.sync_all()).with_context(cannot_write)?;
    Ok(token)
}
