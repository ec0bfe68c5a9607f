use crate::support::*;
pub const TESTS: &[Test] = &[];
