//! `mountsnap check`.

use mountsnap_core::{Engine, Features};
use serde::Serialize;

use crate::output::{self, Outcome};

/// Try the kernel features that mountsnap uses, and show the engine that they select
#[derive(clap::Args)]
#[command(after_help = "Example:
  mountsnap check --json")]
pub struct Args {
    /// Print JSON
    #[arg(short = 'J', long)]
    json: bool,
}

#[derive(Serialize)]
struct Document {
    features: Features,
    engine: Engine,
    reason: &'static str,
}

impl Args {
    pub fn run(self) -> Outcome {
        let features = Features::probe()?;
        let (engine, reason) = features.engine();
        if self.json {
            output::print_json(&Document { features, engine, reason })?;
            return Ok(0);
        }
        let rows = [
            ("fsopen, open_tree, move_mount", features.mount_api, "engine v2"),
            ("mount_setattr", features.mount_setattr, "engine v2, idmapped mounts"),
            ("MOVE_MOUNT_SET_GROUP", features.set_group, "engine v2"),
            ("mounting onto a detached mount", features.detached_assembly, "assembly off-line"),
            ("statmount with id maps", features.idmap_reporting, "dumping idmapped mounts"),
            ("user.* attributes on tmpfs", features.tmpfs_user_xattrs, "restoring them"),
            ("user namespaces", features.user_namespaces, "locks, rootless use"),
        ];
        let rows = rows.map(|(feature, works, purpose)| [feature, if works { "yes" } else { "no" }, purpose]);
        let table: Vec<_> =
            [["FEATURE", "WORKS", "NEEDED FOR"]].iter().chain(&rows).map(|row| row.map(String::from)).collect();
        output::print(|out| {
            output::write_table(out, &table).and_then(|()| writeln!(out, "\nengine {engine}: {reason}"))
        })?;
        Ok(0)
    }
}
