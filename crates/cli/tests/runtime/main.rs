//! mountsnap with the real runc and CRIU, and as it is installed.

mod bundle;
mod container;
mod hook;
mod images;
mod manual;
#[path = "../support/mod.rs"]
mod support;
mod tar;

fn main() {
    support::main(&[tar::TESTS, hook::TESTS, images::TESTS, bundle::TESTS, manual::TESTS]);
}
