//! Round trips of real layouts, checked through the kernel.

#[path = "../support/mod.rs"]
mod support;
mod trees;

fn main() {
    support::main(&[trees::TESTS]);
}
