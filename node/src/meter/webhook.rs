//! The leader posts each alert until the receiver takes it. The log is the queue, so a new leader goes on from there.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures_util::future::join_all;
use hmac::{Hmac, KeyInit, Mac};
use quotamesh_protocol::meter::Alert;
use reqwest::{Client, Url, redirect};
use sha2::Sha256;

use super::billing::AlertBody;
use super::{MeterOptions, Metering};
use crate::files::read_text;

const MIN_SECRET_CHARACTERS: usize = 32;
const MAX_SECRET_BYTES: usize = 1 << 20;
/// Alerts in flight.
const AT_ONCE: usize = 16;
const TIMEOUT: Duration = Duration::from_secs(10);
/// The pause between passes over the queue, which doubles while the receiver takes nothing.
const MIN_PAUSE: Duration = Duration::from_millis(500);
const MAX_PAUSE: Duration = Duration::from_secs(30);

pub(super) struct Webhook {
    url: Url,
    secret_file: PathBuf,
    client: Client,
}

impl Webhook {
    pub fn from_options(options: &MeterOptions) -> anyhow::Result<Option<Webhook>> {
        let Some(url) = &options.alert_webhook else { return Ok(None) };
        let url = Url::parse(url).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let url = url.context("--alert-webhook must be an http or https URL")?;
        let secret_file = options.alert_secret_file.clone();
        let secret_file =
            secret_file.context("--alert-webhook needs --alert-secret-file; make one with `openssl rand -hex 32`")?;
        let _ = crate::crypto::provider().install_default();
        let mut client = Client::builder().timeout(TIMEOUT).redirect(redirect::Policy::none()).no_proxy();
        if url.scheme() == "http" {
            client = client.tls_certs_only([]);
        }
        let webhook = Webhook { url, secret_file, client: client.build().context("--alert-webhook")? };
        webhook.secret()?;
        Ok(Some(webhook))
    }

    /// Read for each delivery, so that it can be changed without a restart.
    fn secret(&self) -> anyhow::Result<String> {
        let secret = read_text(&self.secret_file, MAX_SECRET_BYTES).context("--alert-secret-file")?.trim().to_owned();
        ensure!(
            secret.len() >= MIN_SECRET_CHARACTERS,
            "--alert-secret-file must hold {MIN_SECRET_CHARACTERS} characters or more"
        );
        Ok(secret)
    }

    /// It goes on from where it left off after a failure, so an alert that is always refused holds up no other.
    pub async fn deliver_all(self, meter: Metering) {
        let (mut from, mut pause, mut leadership) = (Vec::new(), MIN_PAUSE, meter.node.watch_leadership());
        while leadership.wait_for(|now| now.leader == Some(meter.node.id())).await.is_ok() {
            let Ok(page) = meter.read(move |view| Some(view.undelivered(&from, AT_ONCE))).await else { return };
            let outcomes = join_all(page.items.into_iter().map(|alert| self.deliver(&meter, alert))).await;
            let failure = outcomes.iter().find_map(|outcome| outcome.as_ref().err());
            if let Some(error) = failure {
                tracing::warn!("the alert webhook failed, and will be tried again: {error:#}");
            }
            let is_down = failure.is_some() && outcomes.iter().all(Result::is_err);
            pause = if is_down { MAX_PAUSE.min(pause * 2) } else { MIN_PAUSE };
            if is_down || page.next.is_none() {
                tokio::time::sleep(pause).await;
            }
            from = page.next.unwrap_or_default();
        }
    }

    async fn deliver(&self, meter: &Metering, alert: Alert) -> anyhow::Result<()> {
        let (body, seconds) = (serde_json::to_string(&AlertBody::of(&alert))?, meter.node.now().wall_ms / 1_000);
        let request = (self.client.post(self.url.clone()))
            .header("content-type", "application/json")
            .header("quotamesh-alert-id", alert.id())
            .header("quotamesh-signature", signature(&self.secret()?, seconds, &body));
        // A URL may hold a secret, so it stays out of the log.
        let status = request.body(body).send().await.map_err(reqwest::Error::without_url)?.status();
        ensure!(status.is_success(), "it answered {status}");
        meter.tell(|meter, _| meter.handle_delivered(alert));
        Ok(())
    }
}

/// The time is signed too, so that a receiver can refuse a replay.
fn signature(secret: &str, seconds: i64, body: &str) -> String {
    let mac = Hmac::<Sha256>::new_from_slice(secret.as_bytes()).expect("HMAC takes a key of any length");
    format!("t={seconds},v1={}", hex::encode(mac.chain_update(format!("{seconds}.{body}")).finalize().into_bytes()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_signature_is_what_openssl_gives() {
        // printf '17.{}' | openssl dgst -sha256 -hmac secret
        assert_eq!(
            super::signature("secret", 17, "{}"),
            "t=17,v1=8af83b0673ef7fdabfca93bc1f9c0893a4de95938051a9959b16f9e2a9e16802"
        );
    }
}
