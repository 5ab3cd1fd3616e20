//! `quotamesh demo`.

use std::time::{Duration, Instant};

use clap::Args;

use super::output::{line, print, table};
use super::run::{LogFormat, start_logging, stop_requested};
use crate::demo::traffic::{LIMIT, TENANT};
use crate::demo::{Demo, REGIONS};

const REPORT_EVERY: Duration = Duration::from_secs(5);

#[derive(Args)]
pub struct RunDemo {
    /// The first of the ports to use; any that is taken, or 0, gives way to a free one
    #[arg(long, default_value_t = 7400)]
    port: u16,
    /// What the nodes log
    #[arg(long, env = "QUOTAMESH_LOG", default_value = "error")]
    log: String,
}

impl RunDemo {
    pub async fn execute(self) -> anyhow::Result<()> {
        start_logging(&self.log, LogFormat::Text)?;
        let stop = stop_requested()?;
        line("Starting three regions, with round trips of 70, 140 and 200 ms between them...")?;
        let demo = Demo::start(self.port).await?;
        let show = async {
            demo.ready().await;
            introduce(&demo)?;
            tokio::select! {
                () = demo.clone().send_traffic() => Ok(()),
                closed = report(&demo) => closed,
            }
        };
        let shown = tokio::select! {
            shown = show => shown,
            () = stop => Ok(()),
            () = demo.failed() => Ok(()),
        };
        demo.stop().await.and(shown)
    }
}

fn introduce(demo: &Demo) -> anyhow::Result<()> {
    line("")?;
    let row = |(number, region): (usize, &str)| {
        let at = demo.addresses(number);
        vec![region.to_owned(), format!("http://{}", at.http), at.grpc.to_string(), format!("http://{}", at.admin)]
    };
    table(&["region", "checks", "grpc", "admin"], REGIONS.into_iter().enumerate().map(row))?;
    let (eu, ap) = (demo.addresses(0), demo.addresses(2));
    let login = r#"-d '{"resource": "login", "labels": {"user": "ada"}}'"#;
    print(&format!(
        "
Logins are limited to 5 a minute for each user. Try six; the last gets a 429:

    curl -s -w ' %{{http_code}}\\n' {login} 'http://{eu_http}/v1/check?try=[1-6]'

The limit is global, so another region refuses too:

    curl -i {login} http://{ap_http}/v1/check

Move the traffic, cut off a region or stop the leader on the dashboard:

    http://{eu_admin}/

See the mesh, watch a region's share follow the traffic, and ask why a request is refused:

    quotamesh status --admin http://{eu_admin}
    quotamesh ledger --admin http://{eu_admin} --limit {LIMIT}
    quotamesh explain --admin http://{eu_admin} login user=ada

The tenant {TENANT} may make 500 requests a second. It is making {rate}, mostly in one region,
and moves every 10 s. Ctrl-C stops the demo and removes its data.

",
        eu_http = eu.http,
        ap_http = ap.http,
        eu_admin = eu.admin,
        rate = demo.traffic().per_second,
    ))
}

async fn report(demo: &Demo) -> anyhow::Result<()> {
    loop {
        let (before, began) = (demo.tallies(), Instant::now());
        tokio::time::sleep(REPORT_EVERY).await;
        let (after, seconds) = (demo.tallies(), began.elapsed().as_secs_f64());
        let allowed = |region: usize| (after[region].allowed - before[region].allowed) as f64 / seconds;
        let regions: String = (0..REGIONS.len()).map(|n| format!("{} {:>3.0}/s   ", REGIONS[n], allowed(n))).collect();
        let refused: u64 = after.iter().zip(before).map(|(after, before)| after.refused - before.refused).sum();
        let leader = demo.leader().map_or("none", |region| REGIONS[region]);
        line(format!("allowed: {regions}refused: {refused}   leader: {leader}"))?;
    }
}
