//! Tests of examine.

#[path = "../support/mod.rs"]
mod support;

fn main() {
    support::main(&[]);
}
