//! Stock that members take with them, and what they leave behind.

use quotamesh_protocol::charter::Entry;

use crate::story::Story;

fn retire(story: &mut Story, node: usize) {
    let id = story.hosts[node].id;
    story.commit(Entry::Retire { node: id, wall_ms: story.now(0).wall_ms });
    story.wait_until(|story| !story.log.charter().members.contains_key(&id));
    story.settle();
    story.wait(1.0);
}

#[test]
fn forgiving_a_lost_member_frees_its_share_once_although_it_had_given_it_away() {
    let mut story = Story::of("budget = '300/year'");
    assert!(story.admits(0, 250));
    story.destroy(2);
    retire(&mut story, 2);
    story.commit(Entry::Forgive("api".to_owned()));
    story.settle();
    story.wait(1.0);
    assert!(!story.admits(0, 51) && story.admits(0, 50));
}

#[test]
fn a_member_lost_before_a_lowering_is_written_off_at_the_old_size() {
    let mut story = Story::of("budget = '900/year'");
    story.network.isolate(2);
    assert!(story.admits(2, 300));
    story.destroy(2);
    story.change("budget = '330/year'");
    retire(&mut story, 2);
    assert!(!story.admits(0, 31) && story.admits(0, 30));
}

#[test]
fn a_drained_debtor_leaves_its_debt_and_no_lasting_block() {
    let mut story = Story::of("budget = '300/year'");
    assert!(story.admits(2, 90));
    story.change("budget = '60/year'");
    story.settle();
    let id = story.hosts[2].id;
    story.commit(Entry::Drain(id));
    story.wait_until(|story| story.log.charter().is_drained(id));
    story.destroy(2);
    retire(&mut story, 2);
    assert!(!story.admits(0, 1) && !story.admits(1, 1));
    story.change("budget = '100/year'");
    story.settle();
    story.wait(1.0);
    assert!(!story.admits(0, 11) && story.admits(0, 10));
}
