//! The API as programs in other languages use it.

use std::process::Output;

use quotamesh_tests::{Cluster, example, example_text, tool};

async fn run(command: std::process::Command) -> (Output, String) {
    let output = tokio::process::Command::from(command).kill_on_drop(true).output().await.unwrap();
    let printed = String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned();
    (output, printed)
}

async fn reserves_and_commits(interpreter: &str, script: &str) {
    let Some(_) = tool(interpreter) else { return };
    let cluster = Cluster::one(&example_text("clients/limits.toml")).await;
    for (code, expected) in [(0, "committed 640\n"), (1, "refused: over_limit\n")] {
        let mut command = tool(interpreter).unwrap();
        command.arg(example(script)).arg("acme").env("QUOTAMESH_URL", cluster[0].http.url("")).env("no_proxy", "*");
        let (output, printed) = run(command).await;
        assert_eq!((output.status.code(), printed.as_str()), (Some(code), expected));
    }
    let look = serde_json::json!({"resource": "tokens", "labels": {"org": "acme"}, "amount": 0});
    assert_eq!(cluster[0].check(&look).await.expect(200)["limits"][0]["remaining"], 1_500 - 640);
}

#[tokio::test]
async fn python_reserves_and_commits() {
    reserves_and_commits("python3", "clients/reserve.py").await;
}

#[tokio::test]
async fn javascript_reserves_and_commits() {
    reserves_and_commits("node", "clients/reserve.mjs").await;
}

/// `QUOTAMESH_SCHEMATHESIS_EXAMPLES` asks for a longer run.
#[tokio::test]
async fn schemathesis_finds_no_server_error_and_no_answer_that_the_documents_lack() {
    let Some(_) = tool("schemathesis") else { return };
    let limits = r#"limit = [
        { name = "tenant-api", resource = "api", per = ["tenant"], when = { tenant = "*" }, rate = "5/min" },
        { name = "org-tokens", resource = "tokens", budget = "1000/month", adjustable = true },
    ]"#;
    let cluster = Cluster::one(limits).await;
    let examples = std::env::var("QUOTAMESH_SCHEMATHESIS_EXAMPLES").unwrap_or("10".to_owned());
    let checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance,\
                  response_headers_conformance,negative_data_rejection,unsupported_method";
    for port in [&cluster[0].http, &cluster[0].admin] {
        let mut command = tool("schemathesis").unwrap();
        command.current_dir(&cluster.directory).env("no_proxy", "*").args(["run", &port.url("/openapi.json")]);
        command.args(["--checks", checks, "--max-examples", &examples, "--phases", "examples,coverage,fuzzing"]);
        command.args(["--seed", "1", "--suppress-health-check", "all", "--request-timeout", "60", "--no-color"]);
        let (output, printed) = run(command).await;
        println!("{printed}");
        assert!(output.status.success());
    }
    assert!(cluster[0].is_ready().await);
}
