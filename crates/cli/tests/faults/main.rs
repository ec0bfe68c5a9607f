//! Faults, damaged and hostile images, limits, and images of earlier releases.

#[path = "../support/mod.rs"]
mod support;

mod compatibility;
mod damage;
mod directory;
mod dump_steps;
mod forge;
mod hostile;
mod limits;
mod restore_steps;
mod state;
mod supervisor;
mod sweep;
mod targets;

fn main() {
    support::main(&[
        dump_steps::TESTS,
        restore_steps::TESTS,
        targets::TESTS,
        directory::TESTS,
        damage::TESTS,
        hostile::TESTS,
        limits::TESTS,
        compatibility::TESTS,
    ]);
}
