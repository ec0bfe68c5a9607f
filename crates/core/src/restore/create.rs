//! The steps that make superblocks.

use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{self, Mode, OFlags};
use rustix::io::{self, Errno};

use super::agent::{Agent, Request, mount_by_path};
use super::execute::{Bare, Executor, Room};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::filesystems;
use crate::kernel::channel::exactly;
use crate::kernel::credentials::as_file_owner;
use crate::kernel::process::{in_child, value_from_child};
use crate::kernel::{classic, file, mount, namespace};
use crate::model::{Mount, MountId, ViewKind, options, path};
use crate::plan::{Engine, Layer, Name, Place, Recipe};
use crate::plugin::{Session, Stage};
use crate::text::Text;

impl Executor<'_> {
    pub fn create(&mut self, name: Name, recipe: &Recipe) -> Result<()> {
        let (job, yard) = (self.job, self.yard().bare()?);
        self.start_agent(recipe)?;
        let agent = self.agent(recipe);
        if job.plan.engine == Engine::V1 {
            let target = yard.make_room(name, true).bare()?;
            return match agent {
                Some(agent) => agent
                    .ask::<()>(&Request::Mount(recipe.clone()), &[self.rooms[&Room::Yard].as_fd(), target.as_fd()])
                    .map(drop),
                None => as_file_owner(recipe.creator, || mount_by_path(job.proc, target, recipe)),
            };
        }
        let [context] = match agent {
            Some(agent) => exactly(agent.ask::<()>(&Request::OpenContext(recipe.fstype.clone()), &[])?.1)?,
            None => [mount::open_context(&recipe.fstype)?],
        };
        let made =
            as_file_owner(recipe.creator, || mount::create(context, &recipe.source, recipe.flags, &recipe.options))?;
        yard.park(name, &made).bare()
    }

    /// Whoever opens a file system decides which user namespace owns it, and which pid namespace it shows.
    fn agent(&self, recipe: &Recipe) -> Option<&Agent> {
        let shows_pids = filesystems::lookup(&recipe.fstype).is_some_and(|row| row.shows == Some(ViewKind::Pid));
        let is_for_init =
            shows_pids && self.job.has_own_pids() || recipe.owner.is_some() && recipe.owner == self.job.root_owner();
        self.init.filter(|_| is_for_init).or_else(|| self.agents.get(&recipe.owner?))
    }

    fn start_agent(&mut self, recipe: &Recipe) -> Result<()> {
        if let (Some(owner), None) = (recipe.owner, self.agent(recipe)) {
            self.agents.insert(owner, self.job.start_agent(Some(owner), &Default::default())?);
        }
        Ok(())
    }

    /// The options are given as they were dumped, to a process whose root holds only the layers, at their old paths.
    pub fn create_inside(&mut self, name: Name, recipe: &Recipe, layers: &[Layer]) -> Result<()> {
        let (proc, yard, skeleton) = (self.job.proc, self.yard().bare()?, format!("layers-of-{name}"));
        let bones = yard.scratch(&skeleton).and_then(file::mount_of).bare()?.0;
        for layer in layers {
            let bind = || {
                let source = self.open(&Place { parent: layer.source, path: layer.below.clone() })?;
                let target = make_way(file::walk(yard.top(), skeleton.as_bytes())?, bones, &layer.path)?;
                // Locked submounts cannot be left behind, and overlay ignores them.
                classic::bind(proc, &source, &target, false).or_else(|_| classic::bind(proc, &source, &target, true))
            };
            bind().cannot(|| format!("bind its layer {:?}", layer.path))?;
        }
        let target = yard.make_room(name, true).bare()?;
        let needs_own_namespace = recipe.owner.is_some() && recipe.owner != self.yard_owner;
        let ((), detached) = in_child(|| {
            self.job.users.enter(proc, recipe.owner)?;
            rustix::process::fchdir(yard.top()).bare()?;
            if needs_own_namespace {
                namespace::copy_mounts()?;
            }
            let top = file::open_path(".".as_ref()).bare()?;
            let find = |name: &str| file::walk(&top, name.as_bytes()).bare();
            let target = find(&name.to_string())?;
            namespace::change_root(find(&skeleton)?)?;
            keeping_work_times(recipe, || mount_by_path(proc, target, recipe))?;
            Ok((
                (),
                needs_own_namespace
                    .then(|| mount::clone(find(&name.to_string())?, false).bare())
                    .into_iter()
                    .collect::<Result<_>>()?,
            ))
        })?;
        detached.iter().try_for_each(|made| mount::attach(made, &target)).bare()
    }

    pub fn run_plugin(&mut self, name: Name, id: MountId, at: Option<&Place>) -> Result<()> {
        let (job, yard) = (self.job, self.yard().bare()?);
        let is_directory =
            at.map_or(Ok(true), |at| self.open(at).and_then(file::is_directory)).cannot(|| "open its mountpoint")?;
        self.enter(Room::Yard)?;
        let room = yard.make_room(name, is_directory).bare()?;
        let (target, images) = (job.proc.location(&room).bare()?, job.image.store.directory()?);
        let session = match self.plugins.take() {
            Some(session) => self.plugins.insert(session),
            None => self.plugins.insert(Session::begin(&job.options.plugins, Stage::Restore, images)?),
        };
        if !session.offer(|plugin| plugin.restore(id.0, target.as_path(), images))? {
            return Err(Error::new(ErrorKind::Argument, "no plugin took it")
                .remedy("pass -L DIR, with the plugin that saved it"));
        }
        let made = yard.find(name).bare()?;
        if !file::mount_of(&made).bare()?.1 {
            return Err(Error::new(ErrorKind::System, "the plugin took it, but mounted nothing"));
        }
        classic::propagate(job.proc, made, classic::Propagation::Slave, true).bare()
    }

    /// An entry may have its interpreter opened at once, so this is done from inside the restored tree.
    pub fn register(&mut self, name: Name, mount: &Mount) -> Result<()> {
        let (top, superblock) = (self.get(name).bare()?, self.job.tree.superblock(mount));
        self.enter(Room::Restored(mount.namespace))?;
        value_from_child(|| {
            self.job.users.enter(self.job.proc, superblock.owner)?;
            superblock.settings.iter().try_for_each(|(file, value)| {
                let opened = fs::openat(
                    &top,
                    path::split_last(file).1,
                    OFlags::WRONLY | OFlags::NOFOLLOW | OFlags::CLOEXEC,
                    Mode::empty(),
                );
                opened
                    .and_then(|file| io::write(file, value))
                    .map(drop)
                    .cannot(|| format!("write {value:?} to {file:?}"))
            })
        })
    }
}

/// Walks to `path`, making the directories that are missing on the mount `bones`, and none elsewhere.
fn make_way(top: OwnedFd, bones: MountId, path: &Text) -> io::Result<OwnedFd> {
    path::components(path).try_fold(top, |reached, name| match file::walk(&reached, name) {
        Err(Errno::NOENT) if file::mount_of(&reached)?.0 == bones => file::make(&reached, name, true),
        found => found,
    })
}

/// Mounting an overlay makes a directory in its work directory anew.
fn keeping_work_times(recipe: &Recipe, mount: impl FnOnce() -> Result<()>) -> Result<()> {
    let work = recipe
        .options
        .iter()
        .filter(|option| options::name(option) == b"workdir")
        .filter_map(|option| options::value(option));
    let open = |path: &Text| file::open_path(path.as_path());
    let paths = work.flat_map(|work| [work.into(), path::join(work, b"work")]);
    let times: Vec<_> = paths.filter_map(|path| Some((open(&path).and_then(file::mtime).ok()?, path))).collect();
    mount()?;
    times.into_iter().try_for_each(|(time, path)| {
        open(&path)
            .and_then(|directory| file::set_mtime(directory, time))
            .cannot(|| format!("put back the time of {path:?}"))
    })
}
