//! The scratch tmpfs where sources and anchors wait, and the two ways of moving mounts in and out of it.

use std::cell::Cell;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

use rustix::io;

use crate::error::{Context, Result};
use crate::kernel::classic::{self, Propagation};
use crate::kernel::procfs::Proc;
use crate::kernel::{file, mount};
use crate::model::{MountFlags, SuperFlags};
use crate::plan::{Engine, Name};

/// A directory that every proc has, and that no source is likely to need.
const SITE: &str = "/proc/fs";

pub struct Yard<'a> {
    proc: &'a Proc,
    engine: Engine,
    top: OwnedFd,
    /// One source often serves many steps in a row.
    last_found: Cell<Option<(Name, Rc<OwnedFd>)>>,
}

impl<'a> Yard<'a> {
    pub fn detached(proc: &'a Proc) -> Result<Self> {
        Ok(Self { proc, engine: Engine::V2, top: mount::scratch()?, last_found: Cell::default() })
    }

    /// Call it in a new copy of the host's namespace. The rest of that keeps its ties, for binds of it to inherit.
    pub fn staged(proc: &'a Proc, engine: Engine) -> Result<Self> {
        let build = || {
            classic::propagate(proc, file::open_path("/proc".as_ref())?, Propagation::Slave, true)?;
            classic::scratch(proc, file::open_path(SITE.as_ref())?)?;
            let yard = Self { proc, engine, top: file::open_path(SITE.as_ref())?, last_found: Cell::default() };
            // A recursive bind of the host's root must not take it along.
            classic::propagate(proc, &yard.top, Propagation::Unbindable, false)?;
            if engine == Engine::V1 {
                let dummies = yard.scratch("dummies")?;
                for directory in [false, true] {
                    file::make(&dummies, &spot("dummy", directory), directory)?;
                    file::make(&yard.top, &spot("bench", directory), directory)?;
                    file::make(&yard.top, &spot("shield", directory), directory)?;
                }
            }
            Ok::<_, io::Errno>(yard)
        };
        build().cannot(|| format!("mount a tmpfs on {SITE} in a private namespace"))
    }

    pub fn top(&self) -> &OwnedFd {
        &self.top
    }

    /// A new tmpfs in a staged yard.
    pub fn scratch(&self, name: &str) -> io::Result<OwnedFd> {
        classic::scratch(self.proc, file::make(&self.top, name.as_bytes(), true)?)?;
        file::walk(&self.top, name.as_bytes())
    }

    /// An empty place for `name` to be mounted on.
    pub fn make_room(&self, name: Name, directory: bool) -> io::Result<OwnedFd> {
        file::make(&self.top, name.to_string().as_bytes(), directory)
    }

    pub fn find(&self, name: Name) -> io::Result<Rc<OwnedFd>> {
        let found = match self.last_found.take().filter(|(last, _)| *last == name) {
            Some((_, found)) => found,
            None => file::walk(&self.top, name.to_string().as_bytes())?.into(),
        };
        self.last_found.set(Some((name, found.clone())));
        Ok(found)
    }

    pub fn park(&self, name: Name, mount: &OwnedFd) -> io::Result<()> {
        self.attach(mount, self.make_room(name, file::is_directory(mount)?)?)
    }

    /// A new bind, to be attached or discarded before the next. `mount(2)` has to put it on a bench meanwhile.
    pub fn bind(&self, source: impl AsFd, recursive: bool) -> io::Result<OwnedFd> {
        match self.engine {
            Engine::V1 => self.bind_on("bench", source, recursive),
            Engine::V2 => mount::clone(source, recursive),
        }
    }

    fn bind_on(&self, place: &str, source: impl AsFd, recursive: bool) -> io::Result<OwnedFd> {
        let place = spot(place, file::is_directory(&source)?);
        classic::bind(self.proc, source, file::walk(&self.top, &place)?, recursive)?;
        file::walk(&self.top, &place)
    }

    pub fn discard(&self, mount: &OwnedFd) -> io::Result<()> {
        match self.engine {
            Engine::V1 => classic::propagate(self.proc, mount, Propagation::Private, true)
                .and_then(|()| classic::unmount(self.proc, mount)),
            Engine::V2 => Ok(()),
        }
    }

    pub fn attach(&self, mount: &OwnedFd, mountpoint: impl AsFd) -> io::Result<()> {
        match self.engine {
            Engine::V1 => classic::relocate(self.proc, mount, mountpoint),
            Engine::V2 => mount::attach(mount, mountpoint),
        }
    }

    /// Attaches on a shared mount without propagation. `in_peer` is the same mountpoint in a peer that has no children.
    pub fn attach_shielded(&self, mount: &OwnedFd, mountpoint: &OwnedFd, in_peer: OwnedFd) -> io::Result<()> {
        let dummy = file::walk(&self.top, &spot("dummies/dummy", file::is_directory(mountpoint)?))?;
        let shield = self.bind_on("shield", dummy, false)?;
        self.attach(&shield, mountpoint)?;
        classic::propagate(self.proc, &shield, Propagation::Private, false)?;
        self.attach(mount, shield)?;
        classic::unmount(self.proc, in_peer)
    }

    pub fn set_flags(&self, mount: &OwnedFd, flags: MountFlags) -> io::Result<()> {
        match self.engine {
            Engine::V1 => classic::set_flags(self.proc, mount, flags),
            Engine::V2 => mount::set_flags(mount, flags),
        }
    }

    pub fn seal(&self, mount: &OwnedFd, flags: SuperFlags) -> io::Result<()> {
        match self.engine {
            Engine::V1 => classic::set_super_flags(self.proc, mount, flags),
            Engine::V2 => mount::seal(mount),
        }
    }
}

/// A directory can be mounted only on a directory, and anything else only on a file.
fn spot(purpose: &str, directory: bool) -> Vec<u8> {
    format!("{purpose}-{}", if directory { "directory" } else { "file" }).into()
}
