//! `quotamesh export`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use reqwest::Method;

use super::client::Admin;
use super::output;
use super::usage::print_data;
use crate::meter::export::{CURSOR_HEADER, MORE_HEADER};

const PAGE_EVENTS: &str = "5000";
const FOLLOW_PAUSE: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct Export {
    #[command(flatten)]
    admin: Admin,
    /// Go on from this cursor [default: the beginning]
    #[arg(long, conflicts_with = "cursor_file")]
    cursor: Option<String>,
    /// Go on from the cursor in this file, if it exists, and save the new one there after each page
    #[arg(long, value_name = "FILE")]
    cursor_file: Option<PathBuf>,
    /// Wait for more events rather than end
    #[arg(long)]
    follow: bool,
}

impl Export {
    pub async fn execute(self) -> anyhow::Result<()> {
        let mut cursor = self.cursor_file.as_deref().map_or(Ok(self.cursor), load)?;
        loop {
            let query = [("count", Some(PAGE_EVENTS)), ("cursor", cursor.as_deref())];
            let response =
                self.admin.send(self.admin.request(Method::GET, &["v1", "usage", "export"])?.query(&query)).await?;
            let header = |name| Some(response.headers().get(name)?.to_str().ok()?.to_owned());
            let (next, more) = header(CURSOR_HEADER).zip(header(MORE_HEADER)).context("that is not a node's answer")?;
            print_data(&response.text().await?)?;
            if let Some(path) = self.cursor_file.as_ref().filter(|_| cursor.as_ref() != Some(&next)) {
                save(path, &next).with_context(|| format!("cannot write {}", path.display()))?;
            }
            match (more == "true", self.follow) {
                (true, _) => {}
                (false, true) => tokio::time::sleep(FOLLOW_PAUSE).await,
                (false, false) => break eprintln!("cursor: {}", output::printable(&next)),
            }
            cursor = Some(next);
        }
        Ok(())
    }
}

fn load(path: &Path) -> anyhow::Result<Option<String>> {
    match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        text => Ok(Some(text.with_context(|| format!("cannot read {}", path.display()))?.trim().to_owned())),
    }
}

/// The cursor never gets ahead of the lines, so a crash repeats some and loses none.
fn save(path: &Path, cursor: &str) -> io::Result<()> {
    let out = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    if out.metadata()?.is_file() {
        out.sync_data()?;
    }
    let draft = path.with_added_extension("new");
    let mut file = File::create(&draft)?;
    writeln!(file, "{cursor}")?;
    file.sync_all()?;
    fs::rename(draft, path)
}
