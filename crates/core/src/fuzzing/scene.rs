//! All that the planner is given.

use std::io;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::Arc;

use super::rules::{self, assert_printable};
use super::{Dice, snapshot};
use crate::error::{Error, ErrorKind, Result};
use crate::host::NamespaceRef;
use crate::kernel::features::Features;
use crate::model::{MountId, Snapshot, Supply, Tree, ViewKind};
use crate::plan::{Draft, Engine, Identity, Plan, Supplied, Survey};
use crate::plugin::Plugin;
use crate::report::Report;
use crate::restore::{Allow, Destination, RestoreOptions};

pub struct Scene {
    pub snapshot: Snapshot,
    pub survey: Survey,
    pub options: RestoreOptions,
}

/// The planner asks only whether there is a plugin.
struct Declining;

impl Plugin for Declining {
    fn name(&self) -> &str {
        "declining"
    }

    fn dump(&self, _: u32, _: &Path, _: BorrowedFd) -> io::Result<bool> {
        Ok(false)
    }

    fn restore(&self, _: u32, _: &Path, _: BorrowedFd) -> io::Result<bool> {
        Ok(false)
    }
}

impl Scene {
    /// An arbitrary host and operator, who mostly supplies what `snapshot` needs.
    pub fn around(snapshot: Snapshot, dice: &mut Dice) -> Self {
        let options = options(dice);
        let mut survey = Survey {
            features: Features {
                mount_api: true,
                mount_setattr: true,
                set_group: !dice.one_in(16),
                detached_assembly: !dice.one_in(4),
                ..Features::default()
            },
            unprivileged: dice.maybe(8, |_| (1000, 1000)),
            is_initial_user: !dice.one_in(5),
            deviceless: vec!["new\x1b".into()],
            joined: ViewKind::ALL.into_iter().filter(|_| dice.one_in(3)).collect(),
            joined_user: dice.maybe(16, Dice::id_maps),
            host: snapshot::of_host(dice),
            ..Survey::default()
        };
        if survey.unprivileged.is_none() && !survey.is_initial_user {
            survey.unlocked = survey.host.mounts.iter().map(|mount| mount.id).filter(|_| dice.one_in(3)).collect();
        }
        supply(&mut survey, &snapshot, &options, dice);
        Self { snapshot, survey, options }
    }

    /// Plans as a restore does, and checks the rules that hold for every plan.
    pub fn plan(mut self) -> Result<(Plan, Report)> {
        let (survey, options, mut report) = (&self.survey, &self.options, Report::default());
        let identity = Identity::settle(&mut self.snapshot, options, survey, &mut report)?;
        let tree = Tree::new(&self.snapshot).expect("settling the user namespaces keeps a snapshot consistent");
        let host = Tree::index(&survey.host).unwrap();
        let draft = Draft::new(&tree, &host, survey, options, &identity, &mut report);
        draft.needs().iter().for_each(|need| rules::assert_stays_below(&need.below));
        let plan = draft.finish(Vec::new());
        report.differences.iter().chain(&report.notices).for_each(|finding| assert_printable(&finding.message));
        let plan = plan?;
        rules::check(&plan, &report, &tree, &host, &self);
        Ok((plan, report))
    }
}

fn options(dice: &mut Dice) -> RestoreOptions {
    let destination = dice.pick(&[
        Destination::Detach { pidfile: None },
        Destination::Command(vec!["true".into()]),
        Destination::Pin("pins".into()),
        Destination::Into { namespace: NamespaceRef::File("target".into()), at: "/".into() },
    ]);
    let plugin: Arc<dyn Plugin> = Arc::new(Declining);
    RestoreOptions {
        engine: dice.pick(&[None, Some(Engine::V1), Some(Engine::V2)]),
        trust_paths: dice.one_in(2),
        map_users: dice.maybe(8, Dice::id_map).unwrap_or_default().0,
        map_groups: dice.maybe(12, Dice::id_map).unwrap_or_default().0,
        namespace: dice.maybe(4, |dice| dice.below(3) as u32),
        create_mountpoints: dice.one_in(2),
        lsm_mount_context: dice.maybe(8, |_| "u:r:t:s0:c1,c2".into()),
        enable_fs: dice.up_to(1, |_| "all".into()),
        allow: [Allow::HostViews, Allow::Devices, Allow::HostRoot].into_iter().filter(|_| !dice.one_in(6)).collect(),
        plugins: Vec::from_iter((!dice.one_in(8)).then_some(plugin)),
        ..RestoreOptions::new("image", destination)
    }
}

fn supply(survey: &mut Survey, snapshot: &Snapshot, options: &RestoreOptions, dice: &mut Dice) {
    let host = Tree::index(&survey.host).unwrap();
    let look = |dice: &mut Dice| {
        let top = &host.snapshot.mounts[dice.below(host.snapshot.mounts.len())].mountpoint;
        let path = if dice.one_in(2) { dice.path(top) } else { top.clone() };
        match dice.below(64) {
            62 => Err(Error::new(ErrorKind::System, "it is missing")),
            63 => Ok(Supplied { holder: MountId(u32::MAX), is_directory: true, path }),
            kind => Ok(Supplied { holder: host.resolve(&path).id, is_directory: kind < 56, path }),
        }
    };
    survey.root = (!dice.one_in(32)).then(|| look(dice));
    for mount in &snapshot.mounts {
        let key = match &mount.extra.supply {
            _ if dice.one_in(20) => Some(mount.id_key()),
            Some(Supply::Found { key, host_path: Some(path) }) if options.trust_paths => {
                survey.noted.insert(path.clone(), look(dice));
                dice.maybe(4, |_| key.clone())
            }
            Some(Supply::Declared { key } | Supply::Found { key, .. }) => (!dice.one_in(16)).then(|| key.clone()),
            _ => None,
        };
        survey.by_key.extend(key.map(|key| (key, look(dice))));
    }
    let device_keys = snapshot.superblocks.values().filter_map(|superblock| superblock.device_key.clone());
    survey.devices = device_keys.filter(|_| !dice.one_in(8)).map(|key| (key, Ok("/dev/disk".into()))).collect();
}
