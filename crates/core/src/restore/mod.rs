//! Builds the namespaces of an image again, in a child process that owns every half-built mount.

mod agent;
mod create;
mod deliver;
mod execute;
mod fill;
mod holder;
mod options;
mod rooms;
mod survey;
mod users;
mod verify;
mod yard;

use std::collections::BTreeSet;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use rustix::fs::{Mode, OFlags};
use rustix::process::Rlimit;
use serde::{Deserialize, Serialize};

use self::agent::{Agent, Setting};
use self::deliver::Entry;
pub use self::options::{Allow, Destination, NamespaceKind, RestoreOptions};
use self::survey::Joined;
use self::users::Users;
use crate::bundle;
use crate::error::{Context, Error, Result};
use crate::guardian::Guardian;
use crate::image::Image;
use crate::kernel::channel::ended_early;
use crate::kernel::procfs::Proc;
use crate::kernel::{namespace, process};
use crate::model::{Tree, UserId, ViewKind};
use crate::plan::{Draft, Engine, Identity, Plan, Step};
use crate::report::Report;
use crate::text::Text;
use crate::worker::{self, Link};

/// The outcome of [`restore`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Restored {
    /// What was done, and what differs.
    pub report: Report,
    /// The engine that did it.
    pub engine: Engine,
    /// The idle process of [`Destination::Detach`]. It is not a child of the caller, unless that is a subreaper.
    pub pid: Option<u32>,
    /// The status of a [`Destination::Command`]: its exit code, or 128 and the signal that ended it.
    pub exit_status: Option<i32>,
}

/// The outcome of [`preview_restore`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RestorePreview {
    /// The differences that can be foreseen.
    pub report: Report,
    /// The engine that would be used.
    pub engine: Engine,
    /// The plan, one sentence for each step. The wording is for people, and may change.
    pub steps: Vec<String>,
}

/// Builds the mount namespaces of an image again.
///
/// On failure no mount, process or file is left behind.
pub fn restore(options: &RestoreOptions) -> Result<Restored> {
    worker::run(&options.monitor, |link| with_plan(options, |planned| build(options, link, planned)))
}

/// Plans a restore and reports every problem that can be known, without mounting anything.
pub fn preview_restore(options: &RestoreOptions) -> Result<RestorePreview> {
    let describe = |planned: Planned| {
        Ok(RestorePreview {
            engine: planned.plan.engine,
            steps: planned.plan.describe(planned.tree),
            report: planned.report,
        })
    };
    worker::run(&options.monitor, |_| with_plan(options, describe))
}

struct Planned<'a> {
    proc: &'a Proc,
    image: &'a Image,
    tree: &'a Tree<'a>,
    identity: &'a Identity,
    plan: &'a Plan,
    joined: Joined,
    entry: Option<Entry>,
    open_files: Rlimit,
    report: Report,
    clock: Instant,
}

fn with_plan<T>(options: &RestoreOptions, then: impl FnOnce(Planned) -> Result<T>) -> Result<T> {
    let (proc, mut report, mut clock) = (Proc::open()?, Report::default(), Instant::now());
    let open_files = process::allow_many_files()?;
    let mut image = Image::open(&options.images, &options.limits)?;
    report.end_phase("read", &mut clock);

    let joined = Joined::open(&proc, &image.snapshot, options)?;
    if let Some(host) = &options.host_namespace {
        namespace::enter_mounts(host.open(&proc, "mnt")?)?;
    }
    let options = &*bundle::complete(&proc, options, &mut image, &mut report)?;
    let survey = survey::survey(&proc, &image.snapshot, options, &joined)?;
    let identity = Identity::settle(&mut image.snapshot, options, &survey, &mut report)?;
    let (tree, host) = (Tree::new(&image.snapshot)?, Tree::index(&survey.host).cannot(|| "read the host's mounts")?);
    let draft = Draft::new(&tree, &host, &survey, options, &identity, &mut report);
    let mut problems = survey::check(&draft.needs(), &tree, &host, options);
    problems
        .extend(image.archives().filter_map(|name| image.size(name).err()).chain(image.confirm_other_files().err()));
    let entry = deliver::prepare(&proc, &image.snapshot, options, joined.target.as_ref())
        .map_err(|problem| problems.push(problem))
        .ok()
        .flatten();
    let plan = draft.finish(problems)?;
    report.require_exact(options.strict)?;
    report.end_phase("plan", &mut clock);
    then(Planned {
        proc: &proc,
        image: &image,
        tree: &tree,
        identity: &identity,
        plan: &plan,
        joined,
        entry,
        open_files,
        report,
        clock,
    })
}

/// What stays the same while a plan runs.
pub(crate) struct Job<'a> {
    proc: &'a Proc,
    image: &'a Image,
    tree: &'a Tree<'a>,
    identity: &'a Identity,
    plan: &'a Plan,
    options: &'a RestoreOptions,
    link: &'a Link,
    users: &'a Users,
    /// The host's mount namespace.
    home: &'a OwnedFd,
    pid_namespace: Option<&'a OwnedFd>,
    guardian: Option<&'a Guardian>,
    open_files: Rlimit,
}

fn build(options: &RestoreOptions, link: &Link, planned: Planned) -> Result<Restored> {
    let Planned { proc, image, tree, identity, plan, joined, entry, open_files, mut report, mut clock } = planned;
    let changes_host = entry.is_some()
        || options.create_mountpoints
        || plan.steps.iter().any(|step| matches!(step, Step::Refill { .. }));
    let guardian = changes_host.then(|| Guardian::start(proc)).transpose()?;
    rustix::process::set_child_subreaper(Some(rustix::process::getpid())).cannot(|| "become a subreaper")?;
    let home = proc.namespace("self", "mnt")?;
    let users = Users::make(proc, &image.snapshot, identity, joined.user)?;
    joined
        .views
        .iter()
        .filter(|(kind, _)| **kind != ViewKind::Pid)
        .try_for_each(|(kind, handle)| namespace::enter(handle, *kind))?;
    let (pid_namespace, guardian) = (joined.views.get(&ViewKind::Pid), guardian.as_ref());
    let job = Job {
        proc,
        image,
        tree,
        identity,
        plan,
        options,
        link,
        users: &users,
        home: &home,
        pid_namespace,
        guardian,
        open_files,
    };
    let needs_init =
        pid_namespace.is_some() || matches!(options.destination, Destination::Command(_) | Destination::Detach { .. });
    let init = needs_init.then(|| job.start_agent(job.root_owner(), &plan.fresh)).transpose()?;
    if link.is_watched() {
        link.expect(image.archives().filter_map(|name| image.size(name).ok()).sum());
    }
    // Others must be able to pass through the directories that we make. A command has its umask already.
    rustix::process::umask(Mode::from(0o022));

    let outcome = execute::execute(&job, init.as_ref(), &mut report, &mut clock)?;
    report.end_phase("mounts", &mut clock);
    verify::verify(&job, &outcome, &mut report)?;
    report.require_exact(options.strict)?;
    report.end_phase("verify", &mut clock);
    deliver::deliver(&job, outcome, init, entry, joined.target, report)
}

impl Job<'_> {
    fn guardian(&self) -> Result<&Guardian, Error> {
        self.guardian.ok_or_else(ended_early)
    }

    /// The user namespace that owns the root namespace, unless restore works in it anyway.
    fn root_owner(&self) -> Option<UserId> {
        self.identity.foreign(self.tree.snapshot.namespaces[0].owner)
    }

    fn has_own_pids(&self) -> bool {
        self.pid_namespace.is_some() || self.plan.fresh.contains(&ViewKind::Pid)
    }

    fn start_agent(&self, user: Option<UserId>, fresh: &BTreeSet<ViewKind>) -> Result<Agent> {
        let (user, lifeline) = (self.users.get(user), self.link.as_fd());
        Agent::start(
            self.proc,
            &Setting { user, pid_namespace: self.pid_namespace, fresh, lifeline, open_files: self.open_files },
        )
    }
}

/// Opens a path that the survey resolved; if it ends in a symlink, that is what is meant.
fn open_supplied(path: &Text) -> rustix::io::Result<OwnedFd> {
    rustix::fs::open(path.as_path(), OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}
