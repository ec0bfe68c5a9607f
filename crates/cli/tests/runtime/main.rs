//! Tests of runtime.

#[path = "../support/mod.rs"]
mod support;

fn main() {
    support::main(&[]);
}
