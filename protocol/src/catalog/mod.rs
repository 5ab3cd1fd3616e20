//! Editing the catalog: the limits file, the replicated document, and requests for increases.
