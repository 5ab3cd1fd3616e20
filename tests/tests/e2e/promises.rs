//! The short versions of the long runs. They hold the promises, and leave the targets to the command line.

use std::fmt::Write;

use quotamesh_protocol::Span;
use quotamesh_tests::chaos::Chaos;
use quotamesh_tests::scenarios::{Length, Replay, Scenario};

#[tokio::test]
async fn load_that_jumps_between_regions_stays_within_the_bound() {
    Scenario::Shifting.run(Length::Short).await.assert_promises();
}

#[tokio::test]
async fn greedy_clients_stay_within_the_bound_through_loss_a_kill_and_a_partition() {
    Scenario::Faults.run(Length::Short).await.assert_promises();
}

#[tokio::test]
async fn a_planned_change_of_leader_refuses_nothing() {
    Scenario::Rotation.run(Length::Short).await.assert_promises();
}

#[tokio::test]
async fn the_survivors_of_a_killed_leader_refuse_nothing_that_their_shares_cover() {
    Scenario::Failover.run(Length::Short).await.assert_promises();
}

#[tokio::test]
async fn a_cut_off_node_keeps_stops_or_spends_one_allowance_however_its_link_flaps() {
    Scenario::CutLeader.run(Length::Short).await.assert_promises();
}

#[tokio::test]
async fn small_limits_are_served_whole_and_retry_after_holds() {
    Scenario::Small.run(Length::Short).await.assert_promises();
}

#[tokio::test]
async fn a_clean_restart_keeps_tokens_and_a_crash_makes_none() {
    Scenario::Restarts.run(Length::Short).await.assert_promises();
}

#[tokio::test]
async fn random_faults_break_no_bound() {
    let (duration, lease, pause) = (Span::from_secs(30), Span::from_secs(5), Span::from_millis(250));
    Chaos { seed: 1, duration, nodes: 3, lease, pause }.run().await.assert_promises();
}

#[tokio::test]
async fn traces_replay_within_the_bound_of_a_limit_that_is_fitted_to_them() {
    let (directory, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
    let [steady, alternating] = ["steady.csv", "alternating.csv"].map(|name| {
        let mut text = "time,InputTokens,OutputTokens\n".to_owned();
        (0..100).for_each(|_| writeln!(text, "{},{},20", random.u32(..900), random.u32(..500)).unwrap());
        std::fs::write(directory.path().join(name), text).unwrap();
        directory.path().join(name)
    });
    let replay = Replay { steady, alternating, speed: 200.0, max_wait: Span::ZERO };
    replay.run(Length::Short).await.unwrap().assert_promises();
}
