//! Every test that runs real processes. They share one binary, which is linked once.

mod backup;
mod commands;
mod access;
mod changing_limits;
mod founding;
mod membership;
mod mesh_security;
