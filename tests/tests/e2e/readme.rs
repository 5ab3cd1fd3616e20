//! The README's commands, run as they are written but for the binary's path and the ports.

use std::process::Command;

use quotamesh_tests::{Child, binary, quotamesh, until};

const README: &str = include_str!("../../../README.md");

fn blocks(language: &str) -> impl Iterator<Item = &'static str> {
    README.split("```").skip(1).step_by(2).filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

#[tokio::test]
async fn the_first_screen_gets_a_newcomer_to_a_429_and_explains_it() {
    let commands: Vec<&str> = blocks("sh").flat_map(str::lines).collect();
    let [demo, curl, explain, "cargo test"] = commands[..] else { panic!("untested commands in {commands:?}") };
    let arguments = |line: &'static str| line.strip_prefix("cargo run --bin quotamesh -- ").unwrap();

    let directory = tempfile::tempdir().unwrap();
    let log = directory.path().join("log");
    let mut command = Command::new(binary());
    command.args(arguments(demo).split(' ')).args(["--port", "0"]).env("TMPDIR", directory.path());
    let _demo = Child::spawn(&mut command, &log);
    let printed = || std::fs::read_to_string(&log).unwrap();
    until("it reports its traffic", async || printed().contains("allowed: eu")).await;
    let printed = printed();
    let eu: Vec<&str> = printed.lines().find(|line| line.starts_with("eu ")).unwrap().split_whitespace().collect();

    let curl = curl.replace("http://127.0.0.1:7400", eu[1]);
    let answers = Command::new("sh").args(["-c", &curl]).env("no_proxy", "*").output().unwrap().stdout;
    let answers = String::from_utf8(answers).unwrap();
    assert!(answers.contains(" 200\n") && answers.contains(" 429\n"), "{answers}");
    let explain = arguments(explain).replace("http://127.0.0.1:7402", eu[3]);
    assert!(quotamesh(&explain.split(' ').collect::<Vec<_>>()).await.ok().contains("login"));
}

#[test]
fn the_limits_file_is_valid() {
    let limits = quotamesh_protocol::catalog::LimitsFile::parse(blocks("toml").next().unwrap()).unwrap().limits;
    assert_eq!(limits.len(), 2);
}
