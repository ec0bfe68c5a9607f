//! The steps that both engines take for each mount of a tree.

use super::Draft;
use super::origins::{Origin, Source};
use super::step::{IfMissing, Name, Place, Step};
use super::ties::{Master, Ties};
use crate::filesystems;
use crate::kernel::classic::Propagation;
use crate::model::{Mount, MountId, path};
use crate::report::Code;
use crate::text::Text;

/// What is done to a mount before and after its children.
pub enum Visit<'a> {
    Enter(&'a Mount),
    Leave(&'a Mount),
}

impl<'a> Draft<'a> {
    /// Depth first, without recursion. `children` gives those to visit, in order.
    pub(super) fn visits(&self, top: &'a Mount, children: impl Fn(&'a Mount) -> Vec<&'a Mount>) -> Vec<Visit<'a>> {
        let (mut visits, mut pending) = (Vec::new(), vec![Visit::Enter(top)]);
        while let Some(visit) = pending.pop() {
            if let Visit::Enter(mount) = visit {
                pending.push(Visit::Leave(mount));
                pending.extend(
                    children(mount)
                        .into_iter()
                        .rev()
                        .filter(|child| self.origins.of.contains_key(&child.id))
                        .map(Visit::Enter),
                );
            }
            visits.push(visit);
        }
        visits
    }

    /// The children, with those first that are there as soon as their parent is.
    pub(super) fn children_in_order(&self, mount: &Mount, comes_along: impl Fn(&Mount) -> bool) -> Vec<&'a Mount> {
        let mut children = self.tree.children(mount).to_vec();
        children.sort_by_key(|child| !comes_along(child));
        children
    }

    /// The mountpoint of `mount`, if its parent goes by `named`.
    pub(super) fn mountpoint(&self, mount: &'a Mount, named: fn(MountId) -> Name) -> Option<Place> {
        self.tree.parent(mount).map(|parent| Place { parent: named(parent.id), path: self.tree.place(mount).into() })
    }

    /// Binds `mount` as `name`, from its own source or from `anchor`.
    pub(super) fn bind(&mut self, mount: &'a Mount, name: Name, at: Option<Place>, anchor: Option<Place>) {
        let Some(Origin::Bound { source, below, recursive }) = self.origins.of.get(&mount.id).cloned() else { return };
        let (own, superblock) = (Name::Source(source), self.tree.superblock(mount));
        match (&self.origins.sources[source], at) {
            (Source::Plugin, at) => self.steps.push(Step::Plugin { name: own, mount: mount.id, at }),
            (Source::Made(_), Some(at)) if mount.extra.ghost.is_some() && self.tree.snapshot.written_by_criu => {
                let creator = self.identity.creator(self.tree.snapshot, superblock.owner);
                self.steps.push(Step::StandIn { source: own, mount: mount.id, at, creator });
                self.warn(
                    mount,
                    Code::ContentLeftOut,
                    "is empty, since CRIU records neither the mode nor the content of a deleted source",
                );
            }
            _ => {}
        }
        let optional = filesystems::varies_by_kernel(&superblock.fstype) && self.tree.parent(mount).is_some();
        self.steps.push(Step::Bind {
            name,
            from: anchor.unwrap_or(Place { parent: own, path: below }),
            recursive,
            optional,
        });
    }

    pub(super) fn attach(&mut self, mount: &'a Mount, name: Name, at: Place, shield: Option<Place>) {
        let parent = self.tree.mount(mount.parent);
        let if_missing = match self.origins.of.get(&parent.id) {
            _ if filesystems::varies_by_kernel(&self.tree.superblock(parent).fstype) => IfMissing::Skip,
            Some(Origin::Bound { source, below, .. })
                if self.options.create_mountpoints
                    && self.origins.supplied(parent).is_some()
                    && !self.origins.unasked.contains(&parent.id) =>
            {
                IfMissing::Create(Place { parent: Name::Source(*source), path: path::join(below, &at.path) })
            }
            _ => IfMissing::Fail,
        };
        self.steps.push(Step::Attach { name, at, if_missing, shield });
    }

    /// Ends the tie to the host that a new bind has, unless it is to stay. Covered submounts can only be reached this way.
    pub(super) fn cut_host_tie(&mut self, mount: &'a Mount, name: Name) {
        let keeps_tie =
            |mount: &Mount| matches!(self.groups.of.get(&mount.id), Some(Ties::Alone { master: Master::Host, .. }));
        let has_submounts = matches!(self.origins.of.get(&mount.id), Some(Origin::Bound { recursive: true, .. }));
        let recursive = has_submounts
            && !self.tree.subtree(mount).any(|below| self.origins.is_inherited(below) && keeps_tie(below));
        if !keeps_tie(mount) && (recursive || self.may_have_master(mount)) {
            self.steps.push(Step::Propagate { name, how: Propagation::Private, recursive });
        }
    }

    /// Makes a mount that has no peers shared or unbindable. Nothing is mounted on it after this.
    pub(super) fn close_alone(&mut self, mount: &Mount) {
        let is_shared = matches!(self.groups.of.get(&mount.id), Some(Ties::Alone { shared: true, .. }));
        let how = is_shared.then_some(Propagation::Shared).or(mount.unbindable.then_some(Propagation::Unbindable));
        self.steps.extend(how.map(|how| Step::Propagate { name: Name::Mount(mount.id), how, recursive: false }));
    }

    /// Where a mount that came along with `top` is found.
    pub(super) fn below_top(&self, mount: &Mount, top: &Mount, top_name: Name) -> Place {
        Place {
            parent: top_name,
            path: Text::from(path::below(&mount.mountpoint, &top.mountpoint).unwrap_or_default()),
        }
    }
}
