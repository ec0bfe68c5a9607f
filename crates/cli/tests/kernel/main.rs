//! Round trips of real layouts, checked through the kernel.

mod another_host;
mod criu_images;
mod destinations;
mod dumping;
mod engines;
mod filesystems;
mod hosts;
mod library;
mod plugins;
mod rootless;
#[path = "../support/mod.rs"]
mod support;
mod trees;
mod users;

fn main() {
    support::main(&[
        trees::TESTS,
        dumping::TESTS,
        destinations::TESTS,
        criu_images::TESTS,
        users::TESTS,
        rootless::TESTS,
        engines::TESTS,
        filesystems::TESTS,
        plugins::TESTS,
        another_host::TESTS,
        hosts::TESTS,
        library::TESTS,
    ]);
}
