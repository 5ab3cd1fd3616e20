//! `limits validate`.

use std::path::Path;

use quotamesh_protocol::catalog::worst_case::{describe, warning};
use quotamesh_protocol::limit::Limit;
use serde_json::{Value, json};

use crate::catalog::limits_file;
use crate::cli::client::Admin;
use crate::cli::output;

pub(super) fn validate(admin: &Admin, path: &Path, nodes: Option<u64>) -> anyhow::Result<()> {
    let file = limits_file::load(path)?;
    let report = |limit: &Limit| {
        let largest = limit.overrides.iter().map(|rule| &rule.quantity).max_by_key(|quantity| quantity.size());
        json!({
            "name": limit.name,
            "resource": limit.resource,
            "per": limit.per,
            "worst_case": describe(limit, &limit.quantity, nodes),
            "overrides": limit.overrides.len(),
            "largest_override": largest.map(|quantity| describe(limit, quantity, nodes)),
            "warning": nodes.and_then(|nodes| warning(limit, nodes)),
        })
    };
    let reports: Vec<Value> = file.limits.iter().map(report).collect();
    admin.show(&json!({"limits": reports, "reject_unmatched": file.reject_unmatched}), |_| {
        for (limit, report) in file.limits.iter().zip(&reports) {
            let scope = if limit.per.is_empty() {
                "in all".to_owned()
            } else {
                format!("for each {}", limit.per.join(" and "))
            };
            output::line(format_args!("{}: {} {scope}", limit.name, limit.resource))?;
            output::line(format_args!("  {}", output::cell(&report["worst_case"])))?;
            if let Some(largest) = report["largest_override"].as_str() {
                output::line(format_args!("  overrides: {}; the largest allows {largest}", limit.overrides.len()))?;
            }
            if let Some(warning) = report["warning"].as_str() {
                output::line(format_args!("  warning: {warning}"))?;
            }
        }
        for resource in &file.reject_unmatched {
            output::line(format_args!("{resource}: a request that no limit matches is refused"))?;
        }
        output::line(if file.limits.is_empty() {
            "warning: the file is valid, but holds no limits"
        } else {
            "The file is valid."
        })
    })
}
