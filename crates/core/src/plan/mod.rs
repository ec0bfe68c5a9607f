//! From a snapshot, the supplied sources and the kernel's features to a list of steps. No system calls.

mod flags;
mod identity;
mod mounts;
mod needs;
mod origins;
mod powers;
mod recipes;
mod sources;
mod step;
mod survey;
#[cfg(test)]
mod tests;
mod ties;
mod v1;
mod v2;
mod volumes;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

pub use self::identity::Identity;
pub use self::needs::{Need, Purpose};
use self::origins::Origins;
pub use self::recipes::is_same_hierarchy;
pub use self::step::{IfMissing, Layer, Name, Place, Recipe, Step};
pub use self::survey::{Supplied, Survey};
use self::ties::Groups;
use crate::error::{Error, ErrorKind, Result};
use crate::filesystems;
use crate::model::{Mount, MountFlags, MountId, Namespace, Tree, ViewKind};
use crate::report::{Code, Finding, Report};
use crate::restore::{Destination, RestoreOptions};

/// A way to build mount trees.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Engine {
    /// With `mount(2)` alone. It fails unless the result is exact.
    V1,
    /// With the mount calls of Linux 5.15 and later.
    V2,
}

impl Display for Engine {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(if *self == Self::V1 { "v1" } else { "v2" })
    }
}

/// Where the trees are put together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Assembly {
    /// Detached, and attached with one `move_mount`.
    Offline,
    /// In a private namespace, for this reason.
    Staged(&'static str),
}

pub struct Plan {
    pub engine: Engine,
    pub assembly: Assembly,
    /// The kinds of namespace to make anew.
    pub fresh: BTreeSet<ViewKind>,
    pub steps: Vec<Step>,
    /// The mounts whose differences have been reported already.
    pub excused: HashSet<MountId>,
    /// The mounts of superblocks that restore makes.
    pub made: HashSet<MountId>,
}

/// A plan in the making. It collects every problem instead of stopping at the first.
pub struct Draft<'a> {
    tree: &'a Tree<'a>,
    host: &'a Tree<'a>,
    survey: &'a Survey,
    options: &'a RestoreOptions,
    identity: &'a Identity,
    report: &'a mut Report,
    engine: Engine,
    /// Those to restore.
    namespaces: Vec<&'a Namespace>,
    fresh: BTreeSet<ViewKind>,
    /// Sources are taken from a copy of the host's namespace that was made in another user namespace.
    copies_host: bool,
    /// The host's mounts are locked to their parents, as restore sees them.
    host_is_locked: bool,
    origins: Origins<'a>,
    groups: Groups,
    /// The flags of each mount, and which of them are locked, if its atime mode is.
    flags: HashMap<MountId, (MountFlags, Option<MountFlags>)>,
    excused: HashSet<MountId>,
    problems: Vec<Error>,
    steps: Vec<Step>,
}

impl<'a> Draft<'a> {
    pub fn new(
        tree: &'a Tree<'a>,
        host: &'a Tree<'a>,
        survey: &'a Survey,
        options: &'a RestoreOptions,
        identity: &'a Identity,
        report: &'a mut Report,
    ) -> Self {
        let (best, why) = survey.features.engine();
        let engine = options.engine.unwrap_or(best);
        let reason = if options.engine.is_some() { "as asked" } else { why };
        report.notices.push(Finding::new(Code::Engine, format!("engine {engine}: {reason}")));
        let namespaces: Vec<_> = tree.snapshot.namespaces.iter().collect();
        let copies_host = identity.base.is_some() || engine == Engine::V1 && namespaces[0].owner.is_some();
        let mut draft = Self {
            tree,
            host,
            survey,
            options,
            identity,
            report,
            engine,
            namespaces,
            fresh: &tree.snapshot.own - &survey.joined,
            copies_host,
            host_is_locked: copies_host || !survey.is_initial_user,
            origins: Origins::default(),
            groups: Groups::default(),
            flags: HashMap::new(),
            excused: HashSet::new(),
            problems: Vec::new(),
            steps: Vec::new(),
        };
        if engine == Engine::V2 && best == Engine::V1 {
            draft.problems.push(
                Error::new(ErrorKind::Unsupported, "engine v2 cannot run here")
                    .cause(why)
                    .remedy("use --engine v1 or --engine auto"),
            );
        }
        draft.choose_namespaces();
        draft.find_origins();
        draft.check_lifetimes();
        draft.check_powers();
        draft
    }

    /// `more` are the problems with what [`Self::needs`] listed.
    pub fn finish(mut self, more: Vec<Error>) -> Result<Plan> {
        self.problems.extend(more);
        self.find_flags();
        self.find_ties();
        self.refill_volumes();
        let assembly = if self.engine == Engine::V1 { self.plan_v1() } else { self.plan_v2() };
        self.finish_sources();
        Error::all(std::mem::take(&mut self.problems))?;
        let mounts = self.mounts();
        self.excused.extend(
            mounts
                .iter()
                .filter(|mount| self.origins.split.contains(&mount.device) && !self.origins.is_made(mount))
                .map(|mount| mount.id),
        );
        (self.report.namespaces, self.report.mounts) = (self.namespaces.len(), self.origins.of.len());
        let made = mounts.iter().filter(|mount| self.origins.is_made(mount)).map(|mount| mount.id).collect();
        self.excused.extend(mounts.iter().map(|mount| mount.id).filter(|id| !self.origins.of.contains_key(id)));
        Ok(Plan { engine: self.engine, assembly, fresh: self.fresh, steps: self.steps, excused: self.excused, made })
    }

    /// An existing namespace takes one tree.
    fn choose_namespaces(&mut self) {
        if !self.is_into() {
            return;
        }
        let wanted = self.options.namespace.unwrap_or(self.namespaces[0].id.0);
        let Some(&chosen) = self.namespaces.iter().find(|namespace| namespace.id.0 == wanted) else {
            let known: Vec<_> = self.namespaces.iter().map(|namespace| namespace.id.to_string()).collect();
            return self.problems.push(
                Error::new(ErrorKind::Argument, format!("the image has no namespace {wanted}"))
                    .remedy(format!("choose one of {}", known.join(", "))),
            );
        };
        for other in
            std::mem::replace(&mut self.namespaces, vec![chosen]).into_iter().filter(|other| other.id != chosen.id)
        {
            let message = format!("namespace {} is left out, since only one tree can be attached", other.id);
            match self.options.namespace {
                Some(_) => self.report.notices.push(Finding::new(Code::Skipped, message)),
                None => self.report.differences.push(Finding::new(Code::MountLeftOut, message)),
            }
        }
    }

    /// Without a process of ours, nothing would keep a fresh pid, ipc, net or cgroup namespace alive.
    fn check_lifetimes(&mut self) {
        if matches!(self.options.destination, Destination::Command(_) | Destination::Detach { .. }) {
            return;
        }
        let mut fresh = std::mem::take(&mut self.fresh);
        for (_, mount) in self.made_sources().collect::<Vec<_>>() {
            if let Some(kind) = filesystems::lookup(&self.tree.superblock(mount).fstype)
                .and_then(|row| row.shows)
                .filter(|kind| fresh.remove(kind))
            {
                let why = format!(
                    "it shows the tree's own {} namespace, and nothing would keep a new one alive",
                    kind.name()
                );
                self.problems
                    .push(recipes::cannot_make(mount, why).remedy(format!("pass --join-ns {}:PID", kind.name())));
            }
        }
    }

    /// The mounts of the namespaces to restore, parents first.
    fn mounts(&self) -> Vec<&'a Mount> {
        self.namespaces.iter().flat_map(|namespace| self.tree.subtree(self.tree.root(namespace))).collect()
    }

    fn is_into(&self) -> bool {
        matches!(self.options.destination, Destination::Into { .. })
    }

    /// Whether restore lacks the host's privilege.
    fn is_confined(&self) -> bool {
        self.identity.base.is_some() || !self.survey.is_initial_user
    }

    /// Whether the restored tree has a namespace of this kind that is not the host's.
    fn has_own(&self, kind: ViewKind) -> bool {
        self.tree.snapshot.own.contains(&kind) || self.survey.joined.contains(&kind)
    }

    fn warn(&mut self, mount: &Mount, code: Code, message: impl Display) {
        self.report.differences.push(Finding::about(mount, code, message));
    }
}

impl Plan {
    /// One line for each thing that restore will do.
    pub fn describe(&self, tree: &Tree) -> Vec<String> {
        let assembly = match self.assembly {
            Assembly::Offline => "assemble each tree off-line, and attach it with one move_mount".into(),
            Assembly::Staged(why) => format!("assemble each tree in a private staging namespace, since {why}"),
        };
        let users = tree.snapshot.users.iter().map(|user| format!("use user namespace {} with {}", user.id, user.maps));
        let fresh = self.fresh.iter().map(|kind| format!("make a new {} namespace", kind.name()));
        let steps = self.steps.iter().map(|step| step.describe(tree));
        [format!("use engine {}", self.engine), assembly].into_iter().chain(users).chain(fresh).chain(steps).collect()
    }
}
