//! Compares what was built with the snapshot, as the kernel lists it.

use std::collections::{BTreeSet, HashMap};

use super::Job;
use super::execute::Outcome;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::kernel::{mountinfo, namespace, statmount};
use crate::model::compare::{Aspect, Change, compare};
use crate::model::{Idmapping, Mount, Snapshot, Tree, options};
use crate::plan::Engine;
use crate::report::{Code, Finding, Report};

/// Reports each difference that nothing has explained yet. For engine V1, one in the tree itself is an error.
pub fn verify(job: &Job, outcome: &Outcome, report: &mut Report) -> Result<()> {
    let mut built = Snapshot::default();
    for restored in &outcome.namespaces {
        namespace::enter_mounts(&restored.mounts)?;
        namespace::change_root(&restored.root)?;
        let first = built.mounts.len();
        mountinfo::add(&mut built, restored.id, &job.proc.mountinfo()?)?;
        if statmount::is_needed(&built.mounts[first..]) {
            let maps = statmount::idmaps().cannot(|| "read the id maps of mounts")?;
            statmount::apply(maps, &mut built.mounts[first..], job.identity.tree_ids());
        }
    }
    if built.namespaces.is_empty() {
        return Ok(());
    }
    let built = Tree::index(&built)?;
    let wanted_root =
        |id| job.tree.snapshot.namespaces.iter().find(|wanted| wanted.id == id).map(|wanted| job.tree.root(wanted));
    let roots: Vec<_> = built
        .snapshot
        .namespaces
        .iter()
        .filter_map(|built_one| Some((wanted_root(built_one.id)?, built.root(built_one))))
        .collect();
    let comparison = compare(job.tree, &built, &roots);
    let is_excused = |mount: &Mount| job.plan.excused.contains(&mount.id) || outcome.skipped.contains(&mount.id);
    let under_excused: BTreeSet<_> =
        comparison.pairs.iter().filter(|(wanted, _)| is_excused(wanted)).map(|(_, built)| built.id).collect();
    let (mut failures, mut told) = (Vec::new(), BTreeSet::new());
    for change in &comparison.changes {
        let explained = |extra: &Mount| {
            std::iter::successors(built.get(extra.id), |mount| built.parent(mount))
                .any(|mount| under_excused.contains(&mount.id))
        };
        let Some(mount) = change
            .before
            .filter(|wanted| !is_excused(wanted))
            .or(change.after.filter(|extra| change.before.is_none() && !explained(extra)))
        else {
            continue;
        };
        let Some((code, what)) = judge(job, change, mount) else { continue };
        let finding = Finding::about(mount, code, format!("{what} {} instead of {}", change.now, change.was));
        match code {
            Code::OptionsDiffer => report.differences.extend(told.insert(mount.device).then_some(finding)),
            _ if job.plan.engine == Engine::V1 => failures
                .push(Error::new(ErrorKind::Unsupported, "engine v1 cannot express a mount").cause(finding.message)),
            _ => report.differences.push(finding),
        }
    }
    // The tree gets one namespace of each kind, where it may have had several.
    let mut first_on = HashMap::new();
    for (wanted, built) in comparison.pairs.iter().filter(|(wanted, _)| job.plan.made.contains(&wanted.id)) {
        let first = *first_on.entry(built.device).or_insert(wanted);
        if first.device != wanted.device && told.insert(wanted.device) {
            let message = format!("showed another namespace than {first}, and now shows the same");
            report.differences.push(Finding::about(wanted, Code::NamespaceDiffers, message));
        }
    }
    Error::all(failures).map_err(|error| error.remedy("restore with --engine v2, on Linux 5.15 or later"))
}

/// `None` for what a supplied source is free to change, and for what mountinfo cannot tell.
fn judge(job: &Job, change: &Change, mount: &Mount) -> Option<(Code, &'static str)> {
    let is_made = job.plan.made.contains(&mount.id);
    let is_same_map_possible = || match [change.before, change.after].map(|mount| mount?.extra.idmap.as_ref()) {
        [Some(Idmapping::Unknown), Some(_)] => true,
        [Some(_), Some(Idmapping::Unknown)] => !statmount::reports_maps(),
        _ => false,
    };
    match change.aspect {
        Aspect::Presence => Some((Code::TreeDiffers, "it is")),
        Aspect::Flags => Some((Code::FlagsDiffer, "it is")),
        Aspect::Propagation => Some((Code::PropagationDiffers, "its ties differ: it is")),
        Aspect::Idmap if !is_same_map_possible() => Some((Code::TreeDiffers, "its id map is")),
        Aspect::Fstype | Aspect::Root if is_made => Some((Code::TreeDiffers, "it shows")),
        Aspect::Options if is_made && comparable(job, mount, &change.was) != comparable(job, mount, &change.now) => {
            Some((Code::OptionsDiffer, "its options are"))
        }
        _ => None,
    }
}

/// Leaves out ids, which are translated, what a kernel shows only by how it was built, and what was replaced on request.
fn comparable(job: &Job, mount: &Mount, text: &[u8]) -> (u32, BTreeSet<crate::text::Text>) {
    let (flags, listed) = options::parse(text);
    let is_comparable = |name: &[u8]| {
        !(matches!(name, b"uid" | b"gid" | b"inode32" | b"inode64")
            || name == b"context" && job.options.lsm_mount_context.is_some())
    };
    // The flags of a superblock that the host shares are the host's, and the mount's own decide.
    let flags = if job.tree.superblock(mount).on_host { 0 } else { flags.bits() };
    (flags, listed.into_iter().filter(|option| is_comparable(options::name(option))).collect())
}
