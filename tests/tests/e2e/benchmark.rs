//! The benchmark command works. Its figures are not judged here.

use tokio::process::Command;

#[tokio::test]
async fn the_benchmark_measures_us_and_the_floors_and_skips_a_missing_peer() {
    let directory = tempfile::tempdir().unwrap();
    let mut bench = Command::new(env!("CARGO_BIN_EXE_quotamesh-tests"));
    bench.current_dir(&directory).env("QUOTAMESH_BIN", quotamesh_tests::binary()).kill_on_drop(true);
    bench.args("bench check grpc --duration 200ms --rounds 1 --chart chart.svg".split(' '));
    bench.args(["--throttlecrab", "absent", "--redis", "absent"]);
    let output = bench.output().await.unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{printed}{}", String::from_utf8_lossy(&output.stderr));
    assert!(printed.contains("skipped Redis with Lua: absent is not installed"), "{printed}");
    let chart = std::fs::read_to_string(directory.path().join("chart.svg")).unwrap();
    for name in ["quotamesh /v1/check", "axum, doing nothing", "quotamesh gRPC 4 x 64", "tonic, doing nothing, 50 x 1"]
    {
        assert!(printed.lines().any(|line| line.starts_with(name)) && chart.contains(name), "{name}: {printed}");
    }
}
