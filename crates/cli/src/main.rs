//! The mountsnap command.

fn main() {}
