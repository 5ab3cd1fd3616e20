//! `/openapi.json`: each port's routes, gathered from the annotations on their handlers.

use std::sync::OnceLock;

use axum::Router;
use axum::routing::get;
use serde_json::{Value, json};
use utoipa::OpenApi;
use utoipa::openapi::OpenApi as Document;

use crate::access::Port;
use crate::http::{Json, PROBLEM_MEDIA_TYPE, Problem};

#[derive(OpenApi)]
#[openapi(components(schemas(Problem)))]
struct Shared;

/// Every module that serves routes on `port`.
fn parts(port: Port) -> Vec<Document> {
    match port {
        Port::Public => vec![
            crate::http::checks::Api::openapi(),
            crate::http::forward_auth::Api::openapi(),
            crate::reservations::Api::openapi(),
            crate::meter::Api::openapi(),
            crate::meter::SharedApi::openapi(),
        ],
        Port::Admin => vec![
            crate::inspect::AdminApi::openapi(),
            crate::metrics::AdminApi::openapi(),
            crate::catalog::backlog::AdminApi::openapi(),
            crate::catalog::api::AdminApi::openapi(),
            crate::meter::AdminApi::openapi(),
            crate::meter::SharedApi::openapi(),
            crate::membership::api::AdminApi::openapi(),
            crate::backup::AdminApi::openapi(),
            crate::reservations::AdminApi::openapi(),
            crate::http::checks::Api::openapi(),
        ],
    }
}

pub(crate) fn route(port: Port) -> Router {
    static DOCUMENTS: [OnceLock<Value>; 2] = [const { OnceLock::new() }; 2];
    Router::new()
        .route("/openapi.json", get(async move || Json(DOCUMENTS[port as usize].get_or_init(|| document(port)))))
}

fn document(port: Port) -> Value {
    let mut document = json!(parts(port).into_iter().fold(Shared::openapi(), Document::merge_from));
    let (title, description) = match port {
        Port::Public => ("quotamesh", "Checks, reservations, events and usage. The admin port has its own document."),
        Port::Admin => {
            ("quotamesh admin", "The catalog, the mesh and its ledgers. The HTTP port has its own document.")
        }
    };
    document["info"] = json!({"title": title, "description": description, "version": env!("CARGO_PKG_VERSION")});
    document["components"]["securitySchemes"] = json!({"token": {"type": "http", "scheme": "bearer"}});
    // A node without `--tokens-file` needs none.
    document["security"] = json!([{"token": []}, {}]);
    let mut paths = document["paths"].take();
    for (path, item) in paths.as_object_mut().into_iter().flatten() {
        for (method, operation) in item.as_object_mut().into_iter().flatten() {
            complete(operation, method, path, &document);
        }
    }
    document["paths"] = paths;
    mark_unsigned(&mut document);
    document
}

/// Adds what all operations share, and replaces the names that were taken from Rust's functions and modules.
fn complete(operation: &mut Value, method: &str, path: &str, document: &Value) {
    let words: Vec<&str> =
        path.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !["", "v1"].contains(word)).collect();
    operation["operationId"] = json!(format!("{method}_{}", words.join("_")));
    operation["tags"] = json!(words.iter().take(1).collect::<Vec<_>>());
    let content = json!({PROBLEM_MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}});
    let problem = |description| json!({"description": description, "content": content});
    operation["responses"]["4XX"] = problem("The request was not carried out");
    if matches!(words.first(), Some(&"check" | &"auth")) {
        return;
    }
    if operation["responses"].get("503").is_none() {
        operation["responses"]["503"] = problem("A node that is needed is out of reach");
    }
    // An empty body is read as `{}`.
    let reference = operation.pointer("/requestBody/content/application~1json/schema/$ref").and_then(Value::as_str);
    let schema = reference.and_then(|reference| document.pointer(reference.strip_prefix('#')?));
    if schema.is_some_and(|schema| schema["type"] == "object" && schema.get("required").is_none()) {
        operation["requestBody"]["required"] = json!(false);
    }
}

/// utoipa describes a `u64` as a signed integer with a minimum, which leaves out half of what is accepted.
fn mark_unsigned(value: &mut Value) {
    if let Some(format @ ("int32" | "int64")) = value["format"].as_str()
        && value["minimum"] == 0
    {
        value["format"] = json!(format!("u{format}"));
    }
    match value {
        Value::Object(fields) => fields.values_mut().for_each(mark_unsigned),
        Value::Array(items) => items.iter_mut().for_each(mark_unsigned),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn every_reference_resolves_and_no_two_schemas_share_a_name() {
        for port in [Port::Public, Port::Admin] {
            let document = document(port);
            for rest in document.to_string().split(r##""$ref":"#"##).skip(1) {
                let pointer = rest.split('"').next().unwrap();
                assert!(document.pointer(pointer).is_some(), "{pointer} is not in the {port:?} document");
            }
            let mut schemas = BTreeMap::new();
            for (name, schema) in parts(port).into_iter().filter_map(|part| part.components).flat_map(|all| all.schemas)
            {
                assert_eq!(
                    *schemas.entry(name.clone()).or_insert(json!(schema)),
                    json!(schema),
                    "two types are named {name}"
                );
            }
        }
    }
}
