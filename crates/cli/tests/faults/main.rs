//! Tests of faults.

#[path = "../support/mod.rs"]
mod support;

fn main() {
    support::main(&[]);
}
