//! Every test that runs real processes. They share one binary, which is linked once.

mod access;
mod backup;
mod benchmark;
mod changing_limits;
mod clients;
mod commands;
mod dashboard;
mod explaining;
mod founding;
mod garbage;
mod membership;
mod mesh_security;
mod metering;
mod persistent;
mod promises;
mod proxies;
mod quotas;
mod rate_cases;
mod readme;
mod stored_format;
