//! Founding, joining, restarting and electing.

use std::collections::BTreeSet;

use quotamesh_tests::{Cluster, Plan, Process, until};
use serde_json::{Value, json};

async fn members(node: &Process) -> Vec<Value> {
    node.mesh_view().await["members"].as_array().cloned().unwrap_or_default()
}

async fn waits_for(node: &Process, text: &str) {
    let says_so = async || node.mesh_view().await["waiting_for"].as_str().is_some_and(|why| why.contains(text));
    until(&format!("{} waits for {text:?}", node.name), says_so).await;
    assert!(!node.is_ready().await);
}

#[tokio::test]
async fn seeds_found_one_mesh_whichever_starts_last_and_not_before() {
    for last in [0, 2] {
        let cluster = Cluster::prepare(Plan::default());
        let early = [&cluster[1], &cluster[2 - last]];
        early.iter().for_each(|node| node.spawn());
        waits_for(early[1], &cluster[last].advertise).await;
        cluster.start_all().await;
        cluster.settled(3).await;
        let shares: Vec<_> = members(&cluster[1]).await.iter().map(|member| member["share"].as_f64()).collect();
        assert_eq!(shares, [Some(1.0 / 3.0); 3]);
    }
}

#[tokio::test]
async fn founders_with_different_seed_lists_are_told_so() {
    let cluster = Cluster::prepare(Plan { nodes: 2, ..Plan::default() });
    cluster[1].set_flag("--seeds", format!("{},{}", cluster[1].advertise, cluster[0].advertise));
    cluster.nodes.iter().for_each(|node| node.spawn());
    waits_for(&cluster[0], "has other --seeds").await;
    waits_for(&cluster[1], "has other --seeds").await;
}

#[tokio::test]
async fn a_node_with_no_seeds_or_secret_is_a_mesh_of_one_that_can_later_grow() {
    let mut cluster = Cluster::prepare(Plan { nodes: 1, ..Plan::default() });
    ["--seeds", "--secret-file"].iter().for_each(|flag| cluster[0].remove_flag(flag));
    cluster[0].start().await;
    cluster[0].set_secret(quotamesh_tests::SECRET);
    cluster[0].set_flag("--region", "moved");
    cluster[0].restart().await;
    let second = cluster.grow().await;
    cluster.settled(2).await;
    until("the new region is known", async || members(&second).await[0]["region"] == "moved").await;
}

#[tokio::test]
async fn nodes_join_a_running_mesh_and_five_of_them_vote() {
    let mut cluster = Cluster::three("").await;
    for _ in 0..3 {
        cluster.prepare_node().spawn();
    }
    cluster.settled(6).await;
    let voters = async || members(&cluster[5]).await.iter().filter(|member| member["voter"] == true).count();
    until("five vote", async || voters().await == 5).await;
    assert!(members(&cluster[0]).await.iter().all(|member| member["share"] == 1.0 / 6.0));
}

#[tokio::test]
async fn a_new_leader_follows_a_kill_a_stop_and_a_partition_on_a_lossy_network() {
    let cluster = Cluster::start(Plan { distant: true, ..Plan::default() }).await;
    cluster.relay.set_loss(0.05);
    let killed = cluster.leader().await;
    cluster[killed].kill();
    let stopped = cluster.leader().await;
    cluster.start_all().await;
    cluster[stopped].stop().await;
    cluster.start_all().await;

    let isolated = cluster.leader().await;
    cluster.relay.isolate(isolated);
    cluster.leader_among(&[(isolated + 1) % 3, (isolated + 2) % 3]).await;
    until("the cut-off node knows no leader", async || cluster[isolated].mesh_view().await["leader"].is_null()).await;
    cluster[isolated].kill();
    cluster[isolated].start().await;
    cluster.relay.heal();
    cluster.leader().await;
    cluster.settled(3).await;
}

#[tokio::test]
async fn leadership_rotates_through_every_voter_even_round_a_broken_link() {
    let cluster = Cluster::start(Plan { flags: &[("--rotate-every", "1s")], ..Plan::default() }).await;
    cluster.relay.cut_one_way(0, 2);
    until("eu reaches ap through us", async || members(&cluster[0]).await[0]["via"] == "us").await;
    assert!(members(&cluster[0]).await[1]["via"].is_null(), "a node needs no detour to itself");
    let mut leaders = BTreeSet::new();
    until("each has led", async || {
        leaders.insert(cluster.leader().await);
        leaders.len() == 3
    })
    .await;
}

#[tokio::test]
async fn an_empty_disk_takes_neither_an_old_members_place_nor_founds_a_second_mesh() {
    let cluster = Cluster::three("").await;
    let before = cluster[0].mesh_view().await["id"].clone();
    cluster[0].destroy();
    cluster[0].spawn();
    waits_for(&cluster[0], "retire it first").await;
    assert!(members(&cluster[1]).await.iter().any(|member| member["id"] == before));
    assert!(members(&cluster[0]).await.is_empty());
}

#[tokio::test]
async fn seeds_may_be_host_names_that_differ_from_the_advertised_address() {
    let cluster = Cluster::prepare(Plan { nodes: 2, ..Plan::default() });
    let seeds = format!("{},{}", cluster[0].advertise, cluster[1].advertise).replace("127.0.0.1", "localhost");
    cluster.nodes.iter().for_each(|node| node.set_flag("--seeds", &seeds));
    cluster.start_all().await;
    cluster.settled(2).await;
}

#[tokio::test]
async fn a_node_that_was_away_while_the_log_was_compacted_catches_up_from_a_snapshot() {
    let mut cluster =
        Cluster::three("[[limit]]\nname = 'api'\nresource = 'api'\nper = ['tenant']\nrate = '30/s'").await;
    cluster[2].stop().await;
    let leader = cluster[cluster.leader().await].clone();
    let path = |tenant| format!("/v1/limits/api/overrides?tenant={tenant}");
    // Several times the entries that the log keeps.
    for tenant in 0..400 {
        let set = leader.admin.put(&path(tenant), &json!({"rate": "60/s", "wait_ms": 0})).await;
        assert!((200..300).contains(&set.status), "{}", set.text);
    }
    leader.restart().await;
    cluster[2].start().await;
    cluster.grow().await;
    cluster.settled(4).await;
    for node in &cluster.nodes[2..] {
        for tenant in [0, 399] {
            assert_eq!(node.admin.get(&path(tenant)).await.expect(200)["rate"], "60/s");
        }
    }
}

#[tokio::test]
async fn a_node_whose_disk_went_back_in_time_stops_and_the_others_go_on() {
    let cluster = Cluster::three("").await;
    let (node, copy) = (&cluster[2], cluster.directory.path().join("copy"));
    node.stop().await;
    assert!(std::process::Command::new("cp").arg("-R").args([&node.data_dir(), &copy]).status().unwrap().success());
    for _ in 0..2 {
        node.start().await;
        cluster.settled(3).await;
        node.stop().await;
    }
    let leader = cluster.leader().await;
    node.destroy();
    std::fs::rename(copy, node.data_dir()).unwrap();
    node.spawn();
    assert_eq!(node.exited().await.code(), Some(1));
    assert!(node.log().contains("back in time"), "{}", node.log());
    assert!(cluster[leader].is_running());
    cluster.leader_among(&[0, 1]).await;
}
