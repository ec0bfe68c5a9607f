//! Planning from mountinfo text, and from arbitrary snapshots. `Scene::plan` checks the rules of every plan.

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::{Assembly, Engine, Name, Plan, Step, Supplied, Survey};
use crate::error::ErrorKind;
use crate::fuzzing::{self, Scene};
use crate::host::NamespaceRef;
use crate::kernel::features::Features;
use crate::kernel::mountinfo;
use crate::model::{Extra, IdRange, MountId, Supply, Tree};
use crate::report::Code;
use crate::restore::{Destination, RestoreOptions};

const HOST: &str = "
    1 0 8:1 / / rw shared:1 - ext4 /dev/sda1 rw
    2 1 0:9 / /rootfs/data rw - tmpfs data rw
    3 1 8:1 /rootfs /again rw - ext4 /dev/sda1 rw";
const ROOT: &str = "1 0 8:1 /rootfs / rw - ext4 /dev/sda1 rw";
const TMP: &str = "2 1 0:20 / /tmp rw - tmpfs tmpfs rw";

/// Root restores these lines of mountinfo, the first from `/rootfs` of `HOST`, on a kernel that has every feature.
fn scene(lines: &[&str]) -> Scene {
    let parse = |text: &str| mountinfo::parse(text.replace("\n    ", "\n").as_bytes()).unwrap();
    let features = Features {
        mount_api: true,
        mount_setattr: true,
        set_group: true,
        detached_assembly: true,
        ..Features::default()
    };
    let mut scene = Scene {
        snapshot: parse(&lines.join("\n")),
        survey: Survey { host: parse(HOST), features, is_initial_user: true, ..Survey::default() },
        options: RestoreOptions::new("image", Destination::Detach { pidfile: None }),
    };
    extra(&mut scene, 1).supply = Some(Supply::Root);
    scene.survey.root = Some(Ok(directory(&scene, "/rootfs")));
    scene
}

fn extra(scene: &mut Scene, id: u32) -> &mut Extra {
    &mut scene.snapshot.mounts.iter_mut().find(|mount| mount.id.0 == id).unwrap().extra
}

fn directory(scene: &Scene, path: &str) -> Supplied {
    let holder = Tree::new(&scene.survey.host).unwrap().resolve(path.as_bytes()).id;
    Supplied { path: path.into(), is_directory: true, holder }
}

fn changed(mut scene: Scene, change: impl FnOnce(&mut Scene)) -> Scene {
    change(&mut scene);
    scene
}

fn plan(scene: Scene) -> Plan {
    scene.plan().unwrap().0
}

fn causes(scene: Scene) -> Vec<String> {
    let error = scene.plan().err().expect("there is a plan");
    error.problems().iter().filter_map(|problem| problem.cause.clone()).collect()
}

fn mount(id: u32) -> Name {
    Name::Mount(MountId(id))
}

#[test]
fn a_tree_is_assembled_off_line_unless_something_prevents_that() {
    let assembly = |change: fn(&mut Scene)| plan(changed(scene(&[ROOT, TMP]), change)).assembly;
    assert_eq!(assembly(|_| {}), Assembly::Offline);
    assert_eq!(
        assembly(|scene| scene.survey.features.detached_assembly = false),
        Assembly::Staged("this kernel cannot mount onto a detached mount")
    );
    assert_eq!(assembly(|scene| extra(scene, 2).locked = true), Assembly::Staged("some mounts must be locked"));
    assert_eq!(
        assembly(|scene| scene.survey.unprivileged = Some((1000, 1000))),
        Assembly::Staged("restore runs in a user namespace")
    );
    assert_eq!(
        plan(scene(&[ROOT, "2 1 0:21 / /merged rw - overlay overlay rw,lowerdir=/a:/b"])).assembly,
        Assembly::Staged("a file system must be made with mount(2)")
    );
}

#[test]
fn a_kernel_without_set_group_gets_engine_v1() {
    let old = || changed(scene(&[ROOT, TMP]), |scene| scene.survey.features.set_group = false);
    assert_eq!(plan(old()).engine, Engine::V1);
    let insisting = changed(old(), |scene| scene.options.engine = Some(Engine::V2));
    assert_eq!(causes(insisting), ["MOVE_MOUNT_SET_GROUP is missing"]);
}

#[test]
fn only_an_off_line_tree_goes_into_a_namespace_without_one_of_its_own() {
    let into = Destination::Into { namespace: NamespaceRef::Pid(2), at: "/mnt".into() };
    let pivots = |detached_assembly| {
        let mut scene = scene(&[ROOT, TMP]);
        (scene.options.destination, scene.survey.features.detached_assembly) = (into.clone(), detached_assembly);
        plan(scene).steps.iter().any(|step| matches!(step, Step::Pivot { .. }))
    };
    assert_eq!([pivots(true), pivots(false)], [false, true]);
}

const PEERS_AND_A_CHILD_OF_ONE: [&str; 4] = [
    ROOT,
    "2 1 0:20 / /a rw shared:5 - tmpfs tmpfs rw",
    "3 1 0:20 / /b rw shared:5 - tmpfs tmpfs rw",
    "4 2 0:21 / /a/child rw - tmpfs tmpfs rw",
];

#[test]
fn engine_v2_joins_groups_after_the_children_are_attached() {
    let steps = plan(scene(&PEERS_AND_A_CHILD_OF_ONE)).steps;
    let event = |step: &Step| match step {
        Step::Attach { name, .. } => Some(format!("attach {name}")),
        Step::Join { name, anchor } => Some(format!("{name} joins {anchor}")),
        _ => None,
    };
    assert_eq!(
        steps.iter().filter_map(event).collect::<Vec<_>>(),
        ["attach mount-2", "attach mount-4", "mount-2 joins anchor-0", "attach mount-3", "mount-3 joins anchor-0"]
    );
}

#[test]
fn engine_v1_shields_only_the_children_of_peers() {
    let steps = plan(changed(scene(&PEERS_AND_A_CHILD_OF_ONE), |scene| scene.options.engine = Some(Engine::V1))).steps;
    let shielded = |step: &Step| match step {
        Step::Attach { name, shield: Some(shield), .. } => Some((*name, shield.parent, shield.path.clone())),
        _ => None,
    };
    assert_eq!(steps.iter().filter_map(shielded).collect::<Vec<_>>(), [(mount(4), Name::Anchor(0), "child".into())]);
}

#[test]
fn all_problems_are_reported_at_once() {
    let mut scene = scene(&[ROOT, "2 1 0:20 / /remote rw - fuse.sshfs me rw", "3 1 0:21 / /sys rw - sysfs sysfs rw"]);
    scene.survey.root = None;
    let error = scene.plan().err().unwrap();
    let found: Vec<_> =
        error.problems().iter().map(|problem| (problem.kind, problem.remedy.as_deref().unwrap())).collect();
    assert_eq!(
        found,
        [
            (ErrorKind::Argument, "pass --root DIR"),
            (ErrorKind::NotAllowed, "if you trust the image, pass --allow host-views"),
            (ErrorKind::Unsupported, "supply it with --external 'mnt[@2]:PATH'"),
        ]
    );
}

#[test]
fn a_root_that_is_its_own_parent_is_bound_before_it_is_attached() {
    let steps = plan(scene(&["1 1 8:1 /rootfs / rw - ext4 /dev/sda1 rw"])).steps;
    assert!(matches!(steps.last(), Some(Step::Pivot { name, .. }) if *name == mount(1)));
}

#[test]
fn a_source_with_locked_submounts_does_not_rejoin_the_hosts_group() {
    let mut scene = scene(&["1 0 8:1 /rootfs / rw shared:1 - ext4 /dev/sda1 rw"]);
    scene.snapshot.host_groups.extend(scene.snapshot.mounts[0].shared);
    scene.survey.is_initial_user = false;
    let (_, report) = scene.plan().unwrap();
    let told = report.differences.iter().find(|finding| finding.code == Code::PropagationDiffers).unwrap();
    assert!(told.message.ends_with("since its source has locked submounts"), "{told:?}");
}

/// Engine v1 then works in a copy of the host's namespace, in which every mount is locked.
fn with_v1_in_a_user_namespace(scene: &mut Scene) {
    (scene.options.engine, scene.options.map_users) = (Some(Engine::V1), vec![IdRange::new(0, 100_000, 65_536)]);
}

#[test]
fn a_copy_of_the_host_locks_what_was_not_locked() {
    let mut scene = changed(scene(&[ROOT]), with_v1_in_a_user_namespace);
    (scene.survey.is_initial_user, scene.survey.unlocked) = (false, [MountId(1)].into());
    assert!(plan(scene).steps.iter().any(|step| matches!(step, Step::Supply { recursive: true, .. })));
}

#[test]
fn engine_v1_refuses_peers_whose_sources_have_different_locked_submounts() {
    let peers = ["1 0 8:1 /rootfs / rw shared:5 - ext4 sda1 rw", "2 1 8:1 /rootfs /b rw shared:5 - ext4 sda1 rw"];
    let mut scene = changed(scene(&peers), with_v1_in_a_user_namespace);
    scene.survey.by_key.insert("@2".into(), Ok(directory(&scene, "/again")));
    assert!(matches!(&causes(scene)[..], [cause] if cause.ends_with("has other locked submounts")));
}

#[test]
fn an_escaped_comma_does_not_let_one_option_hold_another() {
    let accepts = |fstype: &str, option: &str| {
        let line = format!("2 1 0:20 / /m rw - {fstype} none {}", option.replace('\\', r"\134").replace(',', r"\054"));
        scene(&[ROOT, &line]).plan().is_ok()
    };
    assert!(accepts("overlay", r"lowerdir=/a\,b:/c"));
    assert!(!accepts("overlay", r"lowerdir=/a\,b,upperdir=/c"));
    assert!(!accepts("overlay", r"lowerdir=/a\\,upperdir=/c"));
    assert!(!accepts("bpf", r"smackfsdef=\,delegate_cmds=any"));
}

#[test]
fn plans_of_arbitrary_snapshots_keep_the_rules() {
    const CASES: usize = 3000;
    let (mut random, mut input) = (TestRng::from_seed(RngAlgorithm::XorShift, &[7; 16]), [0; 800]);
    let mut is_planned = |_: &usize| {
        random.fill_bytes(&mut input);
        fuzzing::plan(&input)
    };
    let planned = (0..CASES).filter(&mut is_planned).count();
    assert!(planned > CASES / 5, "only {planned} snapshots got as far as a plan");
}
