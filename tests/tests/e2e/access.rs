//! Tokens, roles and approvals.

use std::path::Path;

use quotamesh_tests::{Cluster, Plan, Reply, eventually, quotamesh, until};
use reqwest::Method;
use serde_json::{Value, json};

use crate::persistent::{change, command};

const LIMITS: &str = "[[limit]]\nname = 'seats'\nresource = 'seats'\nper = ['org']\nbudget = '10/year'\n\
                      adjustable = true\nauto_approve_up_to = 20\n";

async fn new_token(file: &Path, name: &str, roles: &str) -> String {
    let file = file.to_str().unwrap();
    quotamesh(&["token", "new", name, "--roles", roles, "--tokens-file", file]).await.ok().trim().to_owned()
}

/// Running nodes that share one tokens file, and a token for each of `holders`.
async fn guarded<const N: usize>(nodes: usize, holders: [(&str, &str); N]) -> (Cluster, [String; N]) {
    let cluster = Cluster::prepare(Plan { nodes, limits: LIMITS, ..Plan::default() });
    let (file, mut tokens) = (cluster.directory.path().join("tokens.toml"), Vec::new());
    for (name, roles) in holders {
        tokens.push(new_token(&file, name, roles).await);
    }
    for node in &cluster.nodes {
        node.set_flag("--tokens-file", file.display());
        node.spawn();
    }
    for node in &cluster.nodes {
        node.ready().await;
    }
    (cluster, tokens.try_into().unwrap())
}

#[tokio::test]
async fn each_role_is_refused_on_every_route_that_is_not_its_own() {
    const ROLES: [&str; 4] = ["check", "read", "edit", "approve"];
    let (cluster, tokens) = guarded(1, ROLES.map(|role| (role, role))).await;
    let mut routes = 0;
    for client in [&cluster[0].http, &cluster[0].admin] {
        let document = client.get("/openapi.json").await.expect(200);
        for (path, methods) in document["paths"].as_object().unwrap().iter().filter(|(path, _)| !path.ends_with('z')) {
            for method in methods.as_object().unwrap().keys() {
                let spends =
                    ["check", "auth", "reservations", "events"].contains(&path.split('/').nth(2).unwrap_or(""));
                let allowed: &[&str] = match () {
                    () if spends => &["check"],
                    () if method == "get" || path.ends_with("/diff") => &["read", "edit", "approve"],
                    () if path.ends_with("/approve") || path.ends_with("/deny") => &["approve"],
                    () => &["edit"],
                };
                let method: Method = method.to_uppercase().parse().unwrap();
                let request = || client.request(method.clone(), &path.replace(['{', '}'], ""));
                Reply::to(request()).await.expect(401);
                for (role, token) in ROLES.iter().zip(&tokens) {
                    let status = request().bearer_auth(token).send().await.unwrap().status().as_u16();
                    assert_eq!(
                        [401, 403].contains(&status),
                        !allowed.contains(role),
                        "{role}: {method} {path}: {status}"
                    );
                }
                routes += 1;
            }
        }
    }
    assert!(routes >= 20, "the documents list only {routes} routes");
}

#[tokio::test]
async fn an_increase_is_approved_by_a_second_person_or_the_rule_and_audited() {
    let (cluster, [support, finance]) = guarded(3, [("support", "check,edit,approve"), ("finance", "approve")]).await;
    let admin = |node: usize, token| cluster[node].admin.with_token(token);
    let ask = async |budget: &str| {
        let body = json!({"limit": "seats", "labels": {"org": "acme"}, "budget": budget, "reason": "launch", "wait_ms": 60_000});
        change(&admin(0, &support), Method::POST, "/v1/increases", &body).await
    };
    let size = async || {
        let look = json!({"resource": "seats", "labels": {"org": "acme"}, "amount": 0});
        cluster[2].http.with_token(&support).post("/v1/check", &look).await.body["limits"][0]["limit"].take()
    };
    ask("9/year").await.expect(409);
    assert_eq!(ask("20/year").await.expect(201)["decided_by"], "auto_approve_up_to");
    let id = ask("50/year").await.expect(201)["id"].as_str().unwrap().to_owned();
    change(&admin(1, &support), Method::POST, &format!("/v1/increases/{id}/approve"), &json!({})).await.expect(403);
    assert_eq!(size().await, 20);

    let pending = command(&cluster[2], &["increases", "list", "--state", "pending", "--token", &finance]).await.ok();
    assert!(pending.contains(&id) && pending.contains("budget=50/year"), "{pending}");
    command(&cluster[2], &["increases", "approve", &id, "--reason", "paid", "--wait", "60s", "--token", &finance])
        .await
        .ok();
    assert_eq!(size().await, 50);
    change(&admin(0, &finance), Method::POST, &format!("/v1/increases/{id}/deny"), &json!({})).await.expect(409);

    let file = json!({"file": LIMITS.replace("10/year", "11/year"), "reason": "new plan"});
    assert!(change(&admin(1, &support), Method::POST, "/v1/catalog/apply", &file).await.status < 300);
    for (action, actor, reason, before, after) in [
        ("increase.approve", "finance", "paid", "20/year", "50/year"),
        ("limit.change", "support", "new plan", "10/year", "11/year"),
    ] {
        let record = eventually("the change is audited", async || {
            let trail = admin(0, &finance).get("/v1/audit").await.expect(200);
            let is_it = |record: &&Value| record["action"] == action && record["actor"] == actor;
            trail["records"].as_array().unwrap().iter().find(is_it).cloned()
        });
        let record = record.await;
        let holds = |field: &str, text| record[field].as_str().unwrap().contains(text);
        assert!(holds("reason", reason) && holds("before", before) && holds("after", after), "{record}");
    }
}

#[tokio::test]
async fn sighup_replaces_the_tokens_unless_the_file_is_bad() {
    let (cluster, [old]) = guarded(1, [("first", "read")]).await;
    let (node, file) = (&cluster[0], cluster.directory.path().join("tokens.toml"));
    let status = async |token: &str| node.admin.with_token(token).get("/v1/limits").await.status;
    std::fs::write(&file, "[[tokens]]").unwrap();
    node.reload();
    node.logged("the earlier tokens stay in force").await;
    assert_eq!(status(&old).await, 200);

    std::fs::remove_file(&file).unwrap();
    let new = new_token(&file, "second", "read").await;
    node.reload();
    until("the new token works", async || status(&new).await == 200).await;
    assert_eq!(status(&old).await, 401);
    assert!(!node.log().contains(&old) && !std::fs::read_to_string(&file).unwrap().contains(&new));
}

#[tokio::test]
async fn without_tokens_a_web_page_changes_nothing_and_nobody_approves() {
    let cluster = Cluster::one(LIMITS).await;
    let admin = &cluster[0].admin;
    for (name, value) in [("origin", "https://page.example"), ("host", "page.example"), ("sec-fetch-site", "same-site")]
    {
        let request = admin.request(Method::PUT, "/v1/limits/seats/overrides?org=acme").header(name, value);
        Reply::to(request.body(r#"{"budget": "99/year"}"#)).await.expect(403);
    }
    assert_eq!(admin.get("/v1/limits/seats/overrides").await.expect(200)["overrides"], json!([]));
    let request = ["increases", "request", "seats", "org=acme", "--to", "budget=99/year", "--json"];
    let id = command(&cluster[0], &request).await.json()["id"].as_str().unwrap().to_owned();
    assert!(command(&cluster[0], &["increases", "approve", &id]).await.error().contains("nobody approves their own"));
    assert_eq!(command(&cluster[0], &["increases", "deny", &id, "--json"]).await.json()["state"], "denied");
}
