//! Reads the namespaces of a process tree into a snapshot.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::OFlags;

use super::tasks::{Members, Thread, unless_gone};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::filesystems;
use crate::host::NamespaceRef;
use crate::kernel::process::{fds_from_child, value_from_child};
use crate::kernel::procfs::Proc;
use crate::kernel::{credentials, file, mountinfo, namespace, statmount};
use crate::model::{IdMaps, MountId, NamespaceId, Snapshot, UserId, UserNamespace, ViewKind};
use crate::report::{Code, Finding};
use crate::text::Text;

/// The way into one mount namespace.
pub struct Entrance {
    mounts: OwnedFd,
    owner: Option<OwnedFd>,
    /// The tasks' root, where something has been mounted over it; joining alone would land on top.
    root: Option<OwnedFd>,
}

impl Entrance {
    /// Joins the namespace as its owner, from where a copy of it locks nothing.
    pub fn enter(&self, proc: &Proc) -> Result<()> {
        self.owner.iter().try_for_each(|owner| namespace::enter_user(proc, owner))?;
        self.look()
    }

    /// Joins it as this process's own user.
    fn look(&self) -> Result<()> {
        namespace::enter_mounts(&self.mounts)
            .map_err(|error| error.remedy("run as root, or as the owner of its user namespace"))?;
        self.root.iter().try_for_each(namespace::change_root)
    }

    fn mountinfo(&self, proc: &Proc, cgroups: Option<&OwnedFd>) -> Result<Vec<u8>> {
        // The text depends on the reader's root when the file is opened, and on its cgroup namespace when it is read.
        let [text] = fds_from_child(|| {
            self.look()?;
            let Some(cgroups) = cgroups else {
                return Ok([proc.file("self/mountinfo", OFlags::RDONLY).cannot(|| "open mountinfo")?]);
            };
            namespace::enter(cgroups, ViewKind::Cgroup)?;
            Ok([file::in_memory(&proc.mountinfo()?).cannot(|| "copy mountinfo")?])
        })?;
        let mut content = Vec::new();
        File::from(text).read_to_end(&mut content).cannot(|| "read mountinfo")?;
        Ok(content)
    }

    /// The mount whose root `path` leads to, following symlinks within the namespace.
    pub fn mount_at(&self, proc: &Proc, path: &Text) -> Result<Option<MountId>> {
        value_from_child(|| {
            self.enter(proc)?;
            let found = file::open_path(path.as_path()).and_then(file::mount_of).ok();
            Ok(found.filter(|(_, is_root)| *is_root).map(|(id, _)| id))
        })
    }
}

/// The mounts of the host, and which namespaces are its own.
pub struct Host {
    pub table: Snapshot,
    pub mount_namespaces: Vec<u32>,
    /// The task below `/proc` whose other namespaces count as the host's.
    task: String,
}

impl Host {
    pub fn read(proc: &Proc, named: Option<&NamespaceRef>) -> Result<Self> {
        let mut mount_namespaces = vec![proc.namespace_id("self", "mnt").cannot(|| "identify our mount namespace")?];
        let text = match named {
            None => proc.mountinfo()?,
            Some(named) => {
                let entrance = Entrance { mounts: named.open(proc, "mnt")?, owner: None, root: None };
                mount_namespaces.push(namespace::id(&entrance.mounts)?);
                entrance.mountinfo(proc, None)?
            }
        };
        let task = if let Some(NamespaceRef::Pid(pid)) = named { pid.to_string() } else { "self".into() };
        Ok(Self { table: mountinfo::parse(&text)?, mount_namespaces, task })
    }
}

pub struct Live {
    /// Every mount, as the kernel lists it.
    pub snapshot: Snapshot,
    pub entrances: HashMap<NamespaceId, Entrance>,
    /// From the ids of the image to those of this process.
    pub ids: IdMaps,
    /// From the ids of this process's first user namespace to those that mount options show.
    pub shown_ids: IdMaps,
    /// Whether this process has joined the tree's user namespace, for want of privilege outside it.
    pub is_inside: bool,
    /// The pid namespace that a restored proc will stand for.
    pub pid_namespace: Option<u32>,
    /// Mounts of cgroups that lie outside the tree's cgroup namespace.
    pub foreign_cgroups: Vec<MountId>,
    pub findings: Vec<Finding>,
}

impl Live {
    /// Without privilege, this process joins the tree's user namespace for good.
    pub fn read(proc: &Proc, host: &Host, members: &Members) -> Result<Self> {
        let shown_ids = if proc.in_initial_user_namespace() { IdMaps::identity() } else { proc.id_maps("self")? };
        let mut users = Users::default();
        let mut opened = Vec::new();
        for resident in &members.residents {
            let mounts = proc.namespace(&resident.path(), "mnt")?;
            let owner = namespace::owner(proc, &mounts)?;
            let task_user = proc.namespace(&resident.path(), "user")?;
            let task_user = (!namespace::is_own_user(proc, &task_user)?).then_some(task_user);
            let ids = (users.add(proc, owner.as_ref())?, users.add(proc, task_user.as_ref())?);
            opened.push((resident, ids, Entrance { mounts, owner, root: None }));
        }
        let own = own_namespaces(proc, host, members)?;
        let cgroups = own.get(&ViewKind::Cgroup).map(|thread| proc.namespace(&thread.path(), "cgroup")).transpose()?;
        let pid_namespace =
            own.get(&ViewKind::Pid).map_or(Ok(None), |thread| namespace_of(proc, &thread.path(), ViewKind::Pid))?;
        let snapshot = Snapshot {
            users: std::mem::take(&mut users.listed),
            own: own.into_keys().collect(),
            ..Snapshot::default()
        };
        let tree_user = snapshot.lineage(opened.first().and_then(|(_, (owner, _), _)| *owner)).last().cloned();
        let is_inside = !credentials::is_privileged() && tree_user.is_some();
        let ids = match tree_user {
            Some(user) if is_inside => {
                namespace::enter_user(proc, &users.handles[&user.id].0).map(|()| user.maps.seen_from_inside())?
            }
            Some(user) => user.maps,
            None => IdMaps::identity(),
        };
        let (entrances, foreign_cgroups, findings) = Default::default();
        let mut live =
            Self { snapshot, entrances, ids, shown_ids, is_inside, pid_namespace, foreign_cgroups, findings };
        for (resident, (owner, task_user), entrance) in opened {
            live.read_namespace(proc, resident, entrance, cgroups.as_ref())
                .cannot(|| format!("read the mounts of process {}", resident.pid))?;
            if let Some(namespace) = live.snapshot.namespaces.last_mut() {
                (namespace.owner, namespace.task_user) = (owner, task_user);
            }
        }
        Ok(live)
    }

    fn read_namespace(
        &mut self,
        proc: &Proc,
        resident: &Thread,
        mut entrance: Entrance,
        cgroups: Option<&OwnedFd>,
    ) -> Result<()> {
        let (id, first) = (NamespaceId(namespace::id(&entrance.mounts)?), self.snapshot.mounts.len());
        let mut text = entrance.mountinfo(proc, None)?;
        let root = proc.file(&format!("{}/root", resident.path()), OFlags::PATH).cannot(|| "open its root")?;
        let (root_mount, is_mount_root) = file::mount_of(&root).cannot(|| "examine its root")?;
        if !mountinfo::lists(&text, root_mount) {
            entrance.root = Some(root);
            let beneath = entrance.mountinfo(proc, None)?;
            if is_mount_root && mountinfo::lists(&beneath, mountinfo::parse(&text)?.namespaces[0].root) {
                text = beneath;
            } else {
                entrance.root = None;
                let message = format!(
                    "process {} has its root on a mount that is hidden or unmounted, which is not saved",
                    resident.pid
                );
                self.findings.push(Finding::new(Code::MountLeftOut, message));
            }
        }
        mountinfo::add(&mut self.snapshot, id, &text)?;
        if cgroups.is_some() {
            self.take_cgroup_roots(first, &mountinfo::parse(&entrance.mountinfo(proc, cgroups)?)?);
        }
        if statmount::is_needed(&self.snapshot.mounts[first..]) {
            let maps = value_from_child(|| {
                entrance.look().and_then(|()| statmount::idmaps().cannot(|| "read the id maps of mounts"))
            })?;
            statmount::apply(maps, &mut self.snapshot.mounts[first..], &self.ids);
        }
        self.entrances.insert(id, entrance);
        Ok(())
    }

    /// A tree with its own cgroup namespace gets a new one, so its cgroup mounts are saved as it sees them.
    fn take_cgroup_roots(&mut self, first: usize, seen_inside: &Snapshot) {
        let is_cgroup =
            |fstype: &[u8]| filesystems::lookup(fstype).is_some_and(|row| row.shows == Some(ViewKind::Cgroup));
        let inside = seen_inside.mounts.iter().filter(|mount| is_cgroup(&seen_inside.superblock(mount).fstype));
        let roots: HashMap<_, _> = inside.map(|mount| (mount.id, &mount.root)).collect();
        for mount in &mut self.snapshot.mounts[first..] {
            match roots.get(&mount.id) {
                Some(root) if root.starts_with(b"/..") => self.foreign_cgroups.push(mount.id),
                Some(root) => mount.root = (*root).clone(),
                None => {}
            }
        }
    }
}

/// `None` if the task has ended or is hidden, or the kernel has no such namespaces.
fn namespace_of(proc: &Proc, task: &str, kind: ViewKind) -> Result<Option<u32>> {
    unless_gone(proc.namespace_id(task, kind.name()).map_err(Into::into))
        .cannot(|| format!("read /proc/{task}/ns/{}", kind.name()))
}

/// For each kind of which the tree has its own namespace, the first thread in one.
fn own_namespaces(proc: &Proc, host: &Host, members: &Members) -> Result<BTreeMap<ViewKind, Thread>> {
    let mut own = BTreeMap::new();
    for kind in ViewKind::ALL {
        let Some(of_host) = namespace_of(proc, &host.task, kind)? else { continue };
        let leaders = members.tree.iter().filter(|thread| thread.tid == thread.pid);
        for thread in members.residents.iter().take(1).chain(leaders) {
            if namespace_of(proc, &thread.path(), kind)?.is_some_and(|id| id != of_host) {
                own.insert(kind, *thread);
                break;
            }
        }
    }
    Ok(own)
}

#[derive(Default)]
struct Users {
    listed: Vec<UserNamespace>,
    /// With the maps to this process's ids.
    handles: HashMap<UserId, (OwnedFd, IdMaps)>,
}

impl Users {
    /// Lists a user namespace after its ancestors, of which the kernel allows 32.
    fn add(&mut self, proc: &Proc, user: Option<&OwnedFd>) -> Result<Option<UserId>> {
        let Some(user) = user else { return Ok(None) };
        let id = UserId(namespace::id(user)?);
        if !self.handles.contains_key(&id) {
            let parent = self.add(proc, namespace::owner(proc, user)?.as_ref())?;
            let (to_ours, setgroups) = namespace::describe_user(proc, user.as_fd())?;
            let maps = parent.map_or(Some(to_ours.clone()), |parent| to_ours.then(&self.handles[&parent].1.inverse()));
            let maps = maps.ok_or_else(|| {
                Error::new(ErrorKind::System, format!("user namespace {id} maps ids that its parent lacks"))
            })?;
            self.listed.push(UserNamespace { id, parent, maps, setgroups });
            self.handles.insert(id, (user.try_clone().cannot(|| "keep a user namespace open")?, to_ours));
        }
        Ok(Some(id))
    }
}
