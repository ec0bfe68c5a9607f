//! Runs the steps of a plan. This process owns every half-built mount, so its death cleans them up.

use std::collections::{HashMap, HashSet};
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::time::Instant;

use rustix::io::{self, Errno};

use super::agent::Agent;
use super::survey::kinds_differ;
use super::yard::Yard;
use super::{Job, open_supplied};
use crate::error::{Cause, Context, Error, ErrorKind, Result};
use crate::guardian::Undo;
use crate::kernel::{classic, file, mount, namespace};
use crate::model::{IdMaps, Mount, MountId, NamespaceId, UserId, path};
use crate::plan::{IfMissing, Name, Place, Step};
use crate::plugin::Session;
use crate::report::{Code, Finding, Report};
use crate::volume::Refill;

/// A mount namespace that the executor works in. Most calls accept only mounts of the caller's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Room {
    /// The staging namespace, or the host's if the yard is detached.
    Yard,
    /// The copy of the staging namespace in which all is locked.
    Locked,
    /// A copy that has none of our mounts.
    Outside,
    Restored(NamespaceId),
}

/// A restored namespace.
pub struct Built {
    pub id: NamespaceId,
    pub mounts: OwnedFd,
    pub root: OwnedFd,
}

/// What is left once the yard is gone.
#[derive(Default)]
pub struct Outcome {
    pub namespaces: Vec<Built>,
    /// The detached tree for an existing namespace.
    pub delivery: Option<Rc<OwnedFd>>,
    pub refills: Vec<Refill>,
    /// The mounts that this kernel has no place for.
    pub skipped: HashSet<MountId>,
}

pub struct Executor<'a> {
    pub job: &'a Job<'a>,
    pub report: &'a mut Report,
    pub plugins: Option<Session<'a>>,
    pub init: Option<&'a Agent>,
    pub agents: HashMap<UserId, Agent>,
    pub outcome: Outcome,
    pub rooms: HashMap<Room, OwnedFd>,
    pub current: Option<Room>,
    pub yard: Option<Rc<Yard<'a>>>,
    pub yard_owner: Option<UserId>,
    pub locked_yard: Option<OwnedFd>,
    held: HashMap<Name, (Rc<OwnedFd>, Room)>,
    idmaps: std::collections::BTreeMap<IdMaps, OwnedFd>,
}

/// The failure of a single call needs no more words than its step has.
pub trait Bare<T> {
    fn bare(self) -> Result<T>;
}

impl<T> Bare<T> for io::Result<T> {
    fn bare(self) -> Result<T> {
        self.map_err(|errno| errno.explain(String::new()))
    }
}

pub fn execute<'a>(
    job: &'a Job<'a>,
    init: Option<&'a Agent>,
    report: &'a mut Report,
    clock: &mut Instant,
) -> Result<Outcome> {
    let mut executor = Executor {
        job,
        report,
        init,
        plugins: None,
        agents: HashMap::new(),
        outcome: Outcome::default(),
        rooms: HashMap::new(),
        current: None,
        yard: None,
        yard_owner: None,
        locked_yard: None,
        held: HashMap::new(),
        idmaps: Default::default(),
    };
    let steps = &job.plan.steps;
    let last_uses: HashMap<_, _> =
        steps.iter().enumerate().flat_map(|(index, step)| step.names().map(|name| (name, index))).collect();
    for (index, step) in steps.iter().enumerate() {
        let fills = matches!(step, Step::Fill { .. } | Step::Refill { .. });
        fills.then(|| executor.report.end_phase("mounts", clock));
        executor.run(step).cannot(|| step.describe(job.tree))?;
        fills.then(|| executor.report.end_phase("fill", clock));
        // Few descriptors are open at once, however many mounts there are.
        for name in step.names().into_iter().flatten().filter(|name| last_uses[&Some(*name)] == index) {
            executor.held.remove(&name);
        }
    }
    executor.plugins.iter_mut().for_each(|session| session.succeeded = true);
    Ok(std::mem::take(&mut executor.outcome))
}

fn mount_id(name: Name) -> Option<MountId> {
    match name {
        Name::Mount(id) | Name::Unlocked(id) => Some(id),
        _ => None,
    }
}

impl<'a> Executor<'a> {
    fn run(&mut self, step: &Step) -> Result<()> {
        let [subject, other] =
            step.names().map(|name| name.and_then(mount_id).filter(|id| self.outcome.skipped.contains(id)));
        match (step, subject, other) {
            (Step::Attach { name, .. }, None, Some(_)) => {
                return self.skip(*name, "the mount that it is on is left out");
            }
            (_, None, None) => {}
            _ => return Ok(()),
        }
        let proc = self.job.proc;
        match step {
            Step::Refill { mount, path, allow_devices } => self.refill(self.mount(*mount), path, *allow_devices),
            Step::Reserve { namespace, owner } => self.reserve(*namespace, *owner),
            Step::OpenYard { detached, owner } => self.open_yard(*detached, *owner),
            Step::Supply { name, path, recursive } => {
                let bind = open_supplied(path).and_then(|source| self.yard()?.bind(source, *recursive));
                self.hold(*name, bind.bare()?, Room::Yard)
            }
            Step::SupplyCovered { name, path, depth } => self.hold(*name, self.uncover(path, *depth)?, Room::Yard),
            Step::Create { name, recipe, .. } => self.create(*name, recipe),
            Step::CreateInside { name, recipe, layers, .. } => self.create_inside(*name, recipe, layers),
            Step::Fill { name, mount, creator, allow_devices } => {
                self.fill(*name, self.mount(*mount), *creator, *allow_devices)
            }
            Step::Plugin { name, mount, at } => self.run_plugin(*name, *mount, at.as_ref()),
            Step::StandIn { source, mount, at, creator } => self.stand_in(*source, self.mount(*mount), at, *creator),
            Step::Bind { name, from, recursive, optional } => self.bind(*name, from, *recursive, *optional),
            Step::Lock => self.lock(),
            Step::BindLocked { mount } => {
                self.enter(Room::Locked)?;
                let copy = self
                    .locked_yard
                    .as_ref()
                    .ok_or(Errno::BADF)
                    .and_then(|yard| file::walk(yard, Name::Unlocked(*mount).to_string().as_bytes()));
                self.hold(Name::Mount(*mount), copy.and_then(|copy| mount::clone(copy, true)).bare()?, Room::Locked)
            }
            Step::Reach { name, at } => self.hold(*name, self.open(at).bare()?, self.room_of(at.parent)),
            Step::Flags { name, flags } => {
                self.visit(*name).and_then(|mount| self.yard().and_then(|yard| yard.set_flags(&mount, *flags)).bare())
            }
            Step::Idmap { name, maps } => self.idmap(*name, maps),
            Step::Propagate { name, how, recursive } => {
                classic::propagate(proc, self.visit(*name)?, *how, *recursive).bare()
            }
            Step::Join { name, anchor } => self.join(*name, *anchor),
            Step::Park { name } => {
                let mount = self.visit(*name)?;
                self.held.remove(name);
                self.yard().and_then(|yard| yard.park(*name, &mount)).bare()
            }
            Step::Attach { name, at, if_missing, shield } => self.attach(*name, at, if_missing, shield.as_ref()),
            Step::Pivot { name, namespace } => self.pivot(*name, *namespace),
            Step::Deliver { name } => {
                let root = self.visit(*name)?;
                let is_detached = self.room_of(*name) == Room::Yard;
                self.outcome.delivery = Some(if is_detached { root } else { mount::clone(root, true).bare()?.into() });
                Ok(())
            }
            Step::OpenStage { namespace } => self.open_stage(*namespace),
            Step::Split { name, namespace, owner, keep_stage } => self.split(*name, *namespace, *owner, *keep_stage),
            Step::Unlink { name, mount, creator } => self.unlink_ghosts(*name, self.mount(*mount), *creator),
            Step::Register { name, mount } => self.register(*name, self.mount(*mount)),
            Step::Seal { name, flags } => {
                self.visit(*name).and_then(|mount| self.yard().and_then(|yard| yard.seal(&mount, *flags)).bare())
            }
        }
    }

    fn mount(&self, id: MountId) -> &'a Mount {
        self.job.tree.mount(id)
    }

    pub fn yard(&self) -> io::Result<Rc<Yard<'a>>> {
        self.yard.clone().ok_or(Errno::BADF)
    }

    pub fn enter(&mut self, room: Room) -> Result<()> {
        if self.current.replace(room) == Some(room) {
            return Ok(());
        }
        namespace::enter_mounts(self.rooms.get(&room).ok_or(Errno::BADF).bare()?)
    }

    pub fn hold(&mut self, name: Name, mount: impl Into<Rc<OwnedFd>>, room: Room) -> Result<()> {
        self.held.insert(name, (mount.into(), room));
        Ok(())
    }

    fn room_of(&self, name: Name) -> Room {
        self.held.get(&name).map_or(Room::Yard, |(_, room)| *room)
    }

    /// The root of a mount that is held or parked.
    pub fn get(&self, name: Name) -> io::Result<Rc<OwnedFd>> {
        self.held.get(&name).map_or_else(|| self.yard()?.find(name), |(mount, _)| Ok(mount.clone()))
    }

    /// The same, from inside its namespace.
    fn visit(&mut self, name: Name) -> Result<Rc<OwnedFd>> {
        self.enter(self.room_of(name))?;
        self.get(name).bare()
    }

    pub fn open(&self, place: &Place) -> io::Result<OwnedFd> {
        file::walk(self.get(place.parent)?, &place.path)
    }

    fn skip(&mut self, name: Name, why: &str) -> Result<()> {
        if let Some((mount, _)) = self.held.remove(&name) {
            self.yard().and_then(|yard| yard.discard(&mount)).bare()?;
        }
        if let Some(id) = mount_id(name) {
            self.outcome.skipped.insert(id);
            self.report.differences.push(Finding::about(
                self.mount(id),
                Code::MaskLeftOut,
                format!("is left out, since {why}"),
            ));
        }
        Ok(())
    }

    fn bind(&mut self, name: Name, from: &Place, recursive: bool, optional: bool) -> Result<()> {
        self.enter(Room::Yard)?;
        let bind = match self.open(from) {
            Err(Errno::NOENT) if optional => return self.skip(name, "what it shows does not exist on this kernel"),
            source => source.and_then(|source| self.yard()?.bind(source, recursive)),
        };
        let with_remedy = |error: Error| {
            mount_id(name)
                .into_iter()
                .fold(error, |error, id| error.remedy(format!("supply it with --external 'mnt[@{id}]:PATH'")))
        };
        self.hold(name, bind.bare().map_err(with_remedy)?, Room::Yard)
    }

    fn attach(&mut self, name: Name, at: &Place, if_missing: &IfMissing, shield: Option<&Place>) -> Result<()> {
        let (mount, room, yard) = (self.get(name).bare()?, self.room_of(at.parent), self.yard().bare()?);
        self.enter(room)?;
        let mountpoint = match (self.open(at), if_missing) {
            (Err(Errno::NOENT), IfMissing::Skip) => {
                return self.skip(name, "its mountpoint does not exist on this kernel");
            }
            (Err(Errno::NOENT), IfMissing::Create(place)) => {
                self.create_mountpoint(name, place, file::is_directory(&*mount).bare()?)?;
                self.open(at)
            }
            (found, _) => found,
        };
        let mountpoint = mountpoint
            .cannot(|| "open its mountpoint")
            .map_err(|error| error.remedy("if its parent is supplied, make it there or pass --create-mountpoints"))?;
        let attached = match shield {
            Some(shield) => self.open(shield).and_then(|in_peer| yard.attach_shielded(&mount, &mountpoint, in_peer)),
            None => yard.attach(&mount, &mountpoint),
        };
        if attached.is_err()
            && let (Some(id), Ok(is_directory)) = (mount_id(name), file::is_directory(&*mount))
            && file::is_directory(&mountpoint) == Ok(!is_directory)
        {
            return Err(kinds_differ(self.mount(id), is_directory).remedy("supply a source of the right kind"));
        }
        attached.bare().and_then(|()| self.hold(name, mount, room))
    }

    fn create_mountpoint(&mut self, name: Name, place: &Place, is_directory: bool) -> Result<()> {
        let mut reached = file::walk(self.get(place.parent).bare()?, b"").bare()?;
        let mut names = path::components(&place.path).peekable();
        while let Some(next) = names.next() {
            reached = match file::walk(&reached, next) {
                Err(Errno::NOENT) => {
                    self.job
                        .guardian()?
                        .remember(Undo::Remove(next.into(), file::mtime(&reached).bare()?), &reached)?;
                    file::make(&reached, next, is_directory || names.peek().is_some())
                }
                found => found,
            }
            .cannot(|| "make its mountpoint")?;
        }
        let made = mount_id(name).map(|id| {
            Finding::about(self.mount(id), Code::MountpointCreated, "its mountpoint was missing, and has been made")
        });
        self.report.notices.extend(made);
        Ok(())
    }

    fn idmap(&mut self, name: Name, maps: &IdMaps) -> Result<()> {
        if !self.idmaps.contains_key(maps) {
            self.idmaps.insert(maps.clone(), namespace::create_user(self.job.proc, maps, true)?);
        }
        self.get(name).and_then(|mount| mount::set_idmap(mount, self.idmaps[maps].as_fd())).bare()
    }

    fn join(&mut self, name: Name, anchor: Name) -> Result<()> {
        let joined = self.get(name).and_then(|mount| mount::join_group(self.get(anchor)?, mount));
        let has_locked_children = |id| self.job.tree.children(self.mount(id)).iter().any(|child| child.extra.locked);
        if joined == Err(Errno::INVAL) && mount_id(name).is_some_and(has_locked_children) {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "this kernel cannot regroup a mount that has locked children",
            )
            .remedy("make it private in the container before the dump"));
        }
        joined.bare()
    }
}
