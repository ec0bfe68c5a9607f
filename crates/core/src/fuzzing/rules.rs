//! What holds for every plan, checked by following its steps.

use std::collections::{HashMap, HashSet};

use super::Scene;
use crate::kernel::classic::Propagation;
use crate::model::{Mount, MountId, Tree, options, path};
use crate::plan::{IfMissing, Name, Place, Plan, Recipe, Step};
use crate::report::{Code, Report};
use crate::restore::Destination;
use crate::text::Text;

pub fn assert_printable(text: &str) {
    assert!(!text.contains(char::is_control), "a control character is shown in {text:?}");
}

pub fn assert_stays_below(relative: &Text) {
    let is_plain = !relative.starts_with(b"/") && path::is_normal(&path::join(b"/", relative));
    assert!(is_plain, "{relative:?} is not a plain relative path");
}

pub fn check(plan: &Plan, report: &Report, tree: &Tree, host: &Tree, scene: &Scene) {
    let lines = plan.describe(tree);
    lines.iter().for_each(|line| assert_printable(line));
    let mut run = Run {
        tree,
        host,
        scene,
        made: HashMap::new(),
        locked: HashSet::new(),
        attached: HashSet::new(),
        copies_host: false,
    };
    let outcome = plan.steps.iter().try_for_each(|step| run.follow(step).map_err(|why| format!("{why}: {step:?}")));
    if let Err(why) = outcome.and_then(|()| run.has_every_mount(report)) {
        panic!("{why}\n{}\nimage: {:?}\nhost: {:?}", lines.join("\n"), tree.snapshot, host.snapshot);
    }
}

/// A mount of the host, and a path that is on it, or would be without its submounts.
type Location = (MountId, Text);

#[derive(Clone, Default)]
struct State {
    /// What it shows, if that is the host's.
    shows: Option<Location>,
    has_submounts: bool,
    is_shared: bool,
    is_parked: bool,
}

struct Run<'a> {
    tree: &'a Tree<'a>,
    host: &'a Tree<'a>,
    scene: &'a Scene,
    made: HashMap<Name, State>,
    /// What was in the yard when that was locked.
    locked: HashSet<Name>,
    attached: HashSet<MountId>,
    /// The yard is in a copy of the host's namespace that another user namespace owns, where every mount is locked.
    copies_host: bool,
}

fn require(holds: bool, otherwise: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

fn mount_id(name: Name) -> Option<MountId> {
    match name {
        Name::Mount(id) | Name::Unlocked(id) => Some(id),
        _ => None,
    }
}

/// `mount(2)` takes the options with commas between them, and only overlay lets a backslash escape one.
fn keeps_options_apart(recipe: &Recipe) -> Result<(), String> {
    let is_overlay = &*recipe.fstype == b"overlay";
    let is_one = |option: &Text| {
        let has_comma = option.windows(2).any(|pair| pair[1] == b',' && !(is_overlay && pair[0] == b'\\'));
        !has_comma || options::parse(option).1.len() == 1
    };
    require(recipe.options.iter().all(is_one), "an option holds another")
}

impl Run<'_> {
    fn follow(&mut self, step: &Step) -> Result<(), String> {
        let parked = State { is_parked: true, ..State::default() };
        match step {
            Step::OpenYard { owner, .. } => {
                self.copies_host = owner.is_some() || self.scene.survey.unprivileged.is_some();
                Ok(())
            }
            Step::Refill { path, .. } => {
                let mut named = self.scene.survey.by_key.values().flatten();
                require(named.any(|supplied| supplied.path == *path), "nobody named this directory")
            }
            Step::Supply { name, path, recursive } => {
                require(self.may_be_supplied(path), "the survey leads to no such path")?;
                let holder = self.host.resolve(path);
                let (shows, is_shared) = (Some((holder.id, path.clone())), holder.shared.is_some());
                self.bind(*name, State { shows, is_shared, has_submounts: true, is_parked: false }, *recursive)
            }
            Step::SupplyCovered { name, path, depth } => {
                let holder = self.stack_at(path).nth(*depth).ok_or("no mount lies there")?;
                let (shows, is_shared) = (Some((holder.id, path.clone())), holder.shared.is_some());
                require(self.is_offered(&(holder.id, path.clone())), "the survey leads to no such path")?;
                self.bind(*name, State { shows, is_shared, ..State::default() }, false)
            }
            Step::Create { name, recipe, .. } => keeps_options_apart(recipe).and(self.make(*name, parked)),
            Step::CreateInside { name, recipe, layers, .. } => {
                keeps_options_apart(recipe)?;
                for layer in layers {
                    require(path::is_normal(&layer.path), "a layer's path is not plain")?;
                    let state = self.in_yard(&Place { parent: layer.source, path: layer.below.clone() })?;
                    require(self.may_be_shown(&state), "a layer is outside what was supplied")?;
                }
                self.make(*name, parked)
            }
            Step::Plugin { name, at, .. } => {
                at.iter().try_for_each(|at| self.open(at).map(drop))?;
                self.make(*name, parked)
            }
            Step::StandIn { source, at, .. } => self.open(at).and(self.get(*source)).map(drop),
            Step::Bind { name, from, recursive, .. } => {
                let state = self.in_yard(from)?;
                require(mount_id(*name).is_none() || self.may_be_shown(&state), "it shows more than was supplied")?;
                self.bind(*name, state, *recursive)
            }
            Step::Lock => {
                self.locked.extend(self.made.iter().filter(|(_, state)| state.is_parked).map(|(name, _)| *name));
                Ok(())
            }
            Step::BindLocked { mount } => {
                require(self.locked.contains(&Name::Unlocked(*mount)), "there is no locked copy")?;
                let state = self.get(Name::Unlocked(*mount))?.clone();
                self.make(Name::Mount(*mount), State { is_parked: false, ..state })
            }
            Step::Reach { name, at } => self.open(at).and_then(|_| self.make(*name, State::default())),
            Step::Propagate { name, how, .. } => {
                self.get(*name).map(|state| state.is_shared = *how == Propagation::Shared)
            }
            Step::Join { name, anchor } => {
                let anchor = self.in_yard(&Place { parent: *anchor, path: Text::default() })?;
                require(anchor.is_shared, "the anchor is in no group")?;
                require(!std::mem::replace(&mut self.get(*name)?.is_shared, true), "it is in a group already")
            }
            Step::Park { name } => self.get(*name).map(|state| state.is_parked = true),
            Step::Attach { name, at, if_missing, shield } => {
                require(self.open(at)?.is_shared == shield.is_some(), "a shield is needed on shared mounts, only")?;
                shield.iter().try_for_each(|shield| self.in_yard(shield).map(drop))?;
                if let IfMissing::Create(place) = if_missing {
                    let state = self.in_yard(place)?;
                    require(state.shows.is_some_and(|at| self.is_offered(&at)), "it would write where nobody asked")?;
                }
                self.attach(*name, Some(at))
            }
            Step::Pivot { name, .. } => self.attach(*name, None),
            Step::Deliver { name } if mount_id(*name).is_some_and(|id| self.attached.contains(&id)) => Ok(()),
            Step::Deliver { name } => self.attach(*name, None),
            Step::OpenStage { namespace } => self.make(Name::Stage(*namespace), parked),
            _ => step.names().into_iter().flatten().try_for_each(|name| self.get(name).map(drop)),
        }
    }

    fn make(&mut self, name: Name, state: State) -> Result<(), String> {
        require(self.made.insert(name, state).is_none(), "its name is taken")
    }

    fn bind(&mut self, name: Name, source: State, recursive: bool) -> Result<(), String> {
        let survey = &self.scene.survey;
        let has_locked_submounts = source.shows.as_ref().is_some_and(|(holder, top)| {
            let mut submounts = self.host.children(self.host.mount(*holder)).iter();
            (self.copies_host || !survey.is_initial_user && !survey.unlocked.contains(holder))
                && submounts.any(|submount| path::below(&submount.mountpoint, top).is_some())
        });
        require(recursive || !has_locked_submounts, "the kernel will not leave locked submounts behind")?;
        require(source.has_submounts || !recursive, "its source lacks the submounts")?;
        self.make(name, State { has_submounts: recursive, is_parked: false, ..source })
    }

    fn get(&mut self, name: Name) -> Result<&mut State, String> {
        self.made.get_mut(&name).ok_or_else(|| format!("no earlier step made {name}"))
    }

    /// What a bind of `place` would be.
    fn open(&mut self, place: &Place) -> Result<State, String> {
        assert_stays_below(&place.path);
        let state = self.get(place.parent)?.clone();
        Ok(State { shows: state.shows.map(|(holder, top)| (holder, path::join(&top, &place.path))), ..state })
    }

    fn in_yard(&mut self, place: &Place) -> Result<State, String> {
        self.open(place).and_then(|state| require(state.is_parked, "what it needs is not parked").map(|()| state))
    }

    fn attach(&mut self, name: Name, at: Option<&Place>) -> Result<(), String> {
        self.get(name)?;
        let mount = self.tree.mount(mount_id(name).ok_or("it is no mount of the tree")?);
        let found = at.and_then(|at| Some((mount_id(at.parent)?, &*at.path)));
        let wanted = self.tree.parent(mount).map(|parent| (parent.id, self.tree.place(mount)));
        require(found == wanted, "it was somewhere else")?;
        require(self.attached.insert(mount.id), "it is attached twice")
    }

    /// Each mount is attached, or comes along with one that is, unless the report says that it is left out.
    fn has_every_mount(&self, report: &Report) -> Result<(), String> {
        let (options, namespaces) = (&self.scene.options, &self.tree.snapshot.namespaces);
        let only = matches!(options.destination, Destination::Into { .. })
            .then(|| options.namespace.unwrap_or(namespaces[0].id.0));
        let left_out =
            report.differences.iter().filter(|found| matches!(found.code, Code::MountLeftOut | Code::TerminalLeftOut));
        let left_out: HashSet<_> = left_out.filter_map(|finding| finding.mount.map(MountId)).collect();
        let mut restored = 0;
        for mount in self.tree.all() {
            let is_wanted = only.is_none_or(|id| id == mount.namespace.0) && !left_out.contains(&mount.id);
            let is_attached = self.attached.contains(&mount.id);
            let is_right = is_attached == is_wanted || is_wanted && self.comes_along(mount);
            require(is_right, &format!("{mount} is {}", if is_wanted { "missing" } else { "not left out" }))?;
            restored += usize::from(is_wanted);
        }
        require(restored == report.mounts, "the report miscounts the mounts")
    }

    fn comes_along(&self, mount: &Mount) -> bool {
        let mut above = std::iter::successors(self.tree.parent(mount), |mount| self.tree.parent(mount));
        let top = above.find(|top| self.attached.contains(&top.id));
        let names = top.into_iter().flat_map(|top| [Name::Mount(top.id), Name::Unlocked(top.id)]);
        names.filter_map(|name| self.made.get(&name)).any(|state| state.has_submounts)
    }

    /// Whether `inner` is the same file as `outer` or lies below it, through whichever mounts.
    fn holds(&self, outer: &Location, inner: &Location) -> bool {
        let [outer, inner] = [outer, inner].map(|(holder, path)| {
            let holder = self.host.mount(*holder);
            (holder.device, path::join(&holder.root, path::below(path, &holder.mountpoint).unwrap()))
        });
        outer.0 == inner.0 && path::below(&inner.1, &outer.1).is_some()
    }

    /// The host's mounts at `path`, from the top down.
    fn stack_at(&self, path: &Text) -> impl Iterator<Item = &Mount> {
        let above = std::iter::successors(Some(self.host.resolve(path)), |upper| self.host.parent(upper));
        above.take_while(move |mount| mount.mountpoint == *path)
    }

    fn offered(&self) -> impl Iterator<Item = &Text> {
        let survey = &self.scene.survey;
        survey.root.iter().chain(survey.by_key.values()).chain(survey.noted.values()).flatten().map(|found| &found.path)
    }

    /// The host's mounts that need not be offered: its views of the kernel, and the submounts of those and of sources.
    fn implied(&self) -> impl Iterator<Item = &Mount> {
        let is_view =
            |mount: &&Mount| matches!(&*self.host.superblock(mount).fstype, b"sysfs" | b"cgroup" | b"cgroup2");
        let tops: Vec<_> = self.host.all().filter(is_view).map(|view| &view.mountpoint).chain(self.offered()).collect();
        self.host.all().filter(move |mount| tops.iter().any(|top| path::below(&mount.mountpoint, top).is_some()))
    }

    /// Anchors may also need the whole of the mount that a source is on.
    fn may_be_supplied(&self, path: &Text) -> bool {
        self.offered().any(|offered| offered == path || self.host.resolve(offered).mountpoint == *path)
            || self.implied().any(|mount| mount.mountpoint == *path)
    }

    fn is_offered(&self, at: &Location) -> bool {
        self.offered().any(|offered| self.holds(&(self.host.resolve(offered).id, offered.clone()), at))
            || self.scene.survey.noted.values().flatten().any(|noted| {
                self.stack_at(&noted.path).any(|covered| self.holds(&(covered.id, noted.path.clone()), at))
            })
    }

    fn may_be_shown(&self, state: &State) -> bool {
        state.shows.as_ref().is_none_or(|at| {
            self.is_offered(at) || self.implied().any(|mount| self.holds(&(mount.id, mount.mountpoint.clone()), at))
        })
    }
}
