//! Metering: usage events, the audit trail, and what is worked out from them.
