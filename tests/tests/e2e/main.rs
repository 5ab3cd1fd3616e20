//! Every test that runs real processes. They share one binary, which is linked once.

mod founding;
