//! show, diff, ls, cat, extract and verify, against findmnt, stat and GNU tar.

mod checkpoints;
mod diff;
mod files;
mod show;
#[path = "../support/mod.rs"]
mod support;
mod verify;

const AS_NOBODY: &str = "setpriv --reuid 65534 --regid 65534 --clear-groups";
const CRIU_SETS: [&str; 8] = [
    "bubblewrap",
    "deleted-bind",
    "legacy-names",
    "nested-peers",
    "overmount",
    "runc-default",
    "runc-pod",
    "runc-userns",
];

/// Copies an image that CRIU wrote to where anyone can read it.
fn copy_criu_set(name: &str, to: &str) {
    support::sh(&format!(
        "cp -rT '{}/tests/fixtures/criu/{name}' {to}; chmod -R a+rX {to}",
        env!("CARGO_MANIFEST_DIR")
    ));
}

/// Makes the root and the externals that a set needs, and returns the flags that supply them.
fn supply(set: &str) -> String {
    support::sh(&format!(
        r#"mkdir -p root; echo -n --root root --allow host-views
        grep -E '^(root|external)' {set}/restore.txt | while read -r what kind name; do
            path=$what$(printf '%b' "${{name//\\/\\0}}")
            if [ $kind = dir ]; then mkdir -p "$path"; else install -D /dev/null "$path"; fi
            if [ $what = external ]; then echo -n " --external 'mnt[$name]:$path'"; fi
        done"#
    ))
}

fn main() {
    support::main(&[show::TESTS, diff::TESTS, files::TESTS, checkpoints::TESTS, verify::TESTS]);
}
