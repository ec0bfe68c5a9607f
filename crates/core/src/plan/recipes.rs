//! How each superblock is made, and which options an image may give it.

use std::collections::BTreeSet;
use std::fmt::Display;

use super::origins::{Origin, Source};
use super::step::{Layer, Name, Recipe};
use super::survey::Supplied;
use super::{Draft, Engine};
use crate::error::{Error, ErrorKind, Result};
use crate::filesystems::{self, Filesystem, Method};
use crate::kernel::mount::LONGEST_VALUE;
use crate::model::{Mount, SuperFlags, Superblock, ViewKind, options, path};
use crate::text::Text;

/// Whether two superblocks of sysfs or cgroup are of the same type and have the same controllers.
pub fn is_same_hierarchy(one: &Superblock, other: &Superblock) -> bool {
    const SETTINGS: [&[u8]; 7] =
        [b"xattr", b"noprefix", b"clone_children", b"release_agent", b"cpuset_v2_mode", b"favordynmods", b"none"];
    let controllers = |superblock: &Superblock| -> BTreeSet<Text> {
        superblock.options.iter().filter(|option| !SETTINGS.contains(&options::name(option))).cloned().collect()
    };
    one.fstype == other.fstype && (&*one.fstype != b"cgroup" || controllers(one) == controllers(other))
}

pub fn cannot_make(mount: &Mount, why: impl Display) -> Error {
    Error::new(ErrorKind::Unsupported, format!("cannot restore {mount}")).cause(why)
}

fn supply_instead(mount: &Mount, why: impl Display) -> Error {
    cannot_make(mount, why).remedy(format!("supply it with --external 'mnt[{}]:PATH'", mount.id_key()))
}

/// Whether `mount(2)` would read `option` as several, or as one with the next.
fn smuggles(row: &Filesystem, option: &[u8]) -> bool {
    if option.contains(&0) {
        return true;
    }
    if row.method != Method::Overlay || options::is_context(options::name(option)) {
        return options::parse(option).1.len() != 1;
    }
    let mut bytes = option.iter();
    std::iter::from_fn(|| bytes.next().map(|&byte| byte == b',' || byte == b'\\' && bytes.next().is_none()))
        .any(|ends_it| ends_it)
}

impl<'a> Draft<'a> {
    /// The recipe, and whether it must be followed by `mount(2)` in a process of its own.
    pub(super) fn recipe(&self, mount: &Mount) -> Result<(Recipe, bool)> {
        let (snapshot, superblock) = (self.tree.snapshot, self.tree.superblock(mount));
        let mut recipe = Recipe {
            fstype: superblock.fstype.clone(),
            source: mount.source.clone(),
            flags: superblock.flags,
            options: superblock.options.clone(),
            owner: self.identity.foreign(superblock.owner),
            creator: self.identity.creator(snapshot, superblock.owner),
        };
        let row = filesystems::lookup(&superblock.fstype);
        match row {
            Some(row) => self.fit_to_row(mount, row, &mut recipe)?,
            None => self.fit_unlisted(mount, &mut recipe)?,
        }
        if let Some(context) = &self.options.lsm_mount_context {
            options::replace_context(&mut recipe.options, context);
        }
        let is_long = |text: &Text| text.len() > LONGEST_VALUE;
        let is_inside = row.is_some_and(|row| matches!(row.method, Method::Overlay | Method::Binfmt))
            || self.engine == Engine::V2
                && row.is_some_and(|row| row.shows.is_none())
                && (is_long(&recipe.source) || recipe.options.iter().any(is_long));
        // The kernel reads ids in the user namespace of whoever gives it the options.
        let unmapped = |option| {
            cannot_make(mount, format!("its option {option} names an id that is not mapped"))
                .remedy("map that id with --map-users or --map-groups")
        };
        recipe.options = options::map_ids(&recipe.options, self.identity.ids_for(superblock)).map_err(unmapped)?;
        if let Some(maps) = recipe
            .owner
            .filter(|_| is_inside || self.engine == Engine::V1)
            .and_then(|owner| self.identity.ids_inside(snapshot, owner))
        {
            recipe.options = options::map_ids(&recipe.options, &maps.inverse()).map_err(unmapped)?;
        }
        Ok((recipe, is_inside))
    }

    fn fit_to_row(&self, mount: &Mount, row: &Filesystem, recipe: &mut Recipe) -> Result<()> {
        let superblock = self.tree.superblock(mount);
        match row.method {
            Method::Blocked(why) => return Err(supply_instead(mount, why)),
            _ if *superblock.fstype != *row.name.as_bytes() => {
                return Err(supply_instead(mount, "its type is unknown"));
            }
            // Mounting a hierarchy with other options than the host's would change them for the host.
            Method::Singleton if row.shows == Some(ViewKind::Cgroup) => {
                let of_host = self.host.snapshot.superblocks.values().find(|host| is_same_hierarchy(superblock, host));
                if of_host.is_none() && (row.name == "cgroup" || !self.has_own(ViewKind::Cgroup)) {
                    return Err(supply_instead(mount, "this host has not mounted that cgroup hierarchy"));
                }
                recipe.options = of_host
                    .iter()
                    .flat_map(|host| &host.options)
                    .filter(|option| options::name(option) != b"release_agent")
                    .cloned()
                    .collect();
                recipe.flags = SuperFlags::default();
            }
            Method::HostWide | Method::Binfmt => (recipe.options, recipe.flags) = Default::default(),
            Method::Content => recipe.flags = recipe.flags - SuperFlags::READ_ONLY,
            _ => {}
        }
        let unknown = recipe
            .options
            .iter()
            .filter(|_| row.shows != Some(ViewKind::Cgroup))
            .find(|option| !row.accepts(option) || smuggles(row, option));
        if let Some(option) = unknown {
            return Err(supply_instead(
                mount,
                format!("its option {option} is not one that an image may give to {}", row.name),
            ));
        }
        if !matches!(row.method, Method::Content | Method::View | Method::Overlay | Method::Binfmt) && row.name != "bpf"
        {
            // The namespace that it shows decides who owns it.
            recipe.owner = None;
        }
        Ok(())
    }

    /// A type that is not in the table could name anything in its source or options, so the operator must ask for it.
    fn fit_unlisted(&self, mount: &Mount, recipe: &mut Recipe) -> Result<()> {
        let superblock = self.tree.superblock(mount);
        let (fstype, is_deviceless) = (&superblock.fstype, self.survey.deviceless.contains(&superblock.fstype));
        let names_a_device = |option: &&Text| {
            option.contains(&b'/')
                || option.contains(&b',')
                || matches!(
                    options::name(option),
                    b"source" | b"journal_dev" | b"journal_path" | b"device" | b"logdev" | b"rtdev"
                )
        };
        if let Some(option) = superblock.options.iter().filter(|option| &***option != b"subvol=/").find(names_a_device)
        {
            return Err(supply_instead(mount, format!("its option {option} may name something of the host's")));
        }
        recipe.owner = None;
        match &superblock.device_key {
            Some(key) if !is_deviceless => {
                let missing = || {
                    cannot_make(mount, "it is on a block device, and none was given")
                        .remedy(format!("pass --external 'dev[{key}]:PATH'"))
                };
                recipe.source = self.survey.devices.get(key).ok_or_else(missing)?.clone()?;
                Ok(())
            }
            _ if !is_deviceless => {
                Err(supply_instead(mount, format!("{fstype} needs a block device, or this kernel lacks it")))
            }
            _ if mount.source.contains(&b'/') => {
                Err(supply_instead(mount, format!("its source {:?} names something of the host's", mount.source)))
            }
            _ if filesystems::is_enabled(&self.options.enable_fs, fstype) => Ok(()),
            _ => Err(Error::new(ErrorKind::NotAllowed, format!("cannot restore {mount}"))
                .cause(format!("mountsnap does not know what mounting a {fstype} gives access to"))
                .remedy(format!("if you trust the image, pass --enable-fs {fstype}"))),
        }
    }

    /// What an overlay's options must lead to, parents first. The upper and the work directory share one mount.
    pub(super) fn layers(&mut self, overlay: &'a Mount) -> Result<Vec<Layer>> {
        if filesystems::method(&self.tree.superblock(overlay).fstype) != Some(Method::Overlay) {
            return Ok(Vec::new());
        }
        let outside = |layer: &Text| supply_instead(overlay, format!("its layer {layer:?} is not inside the tree"));
        let (writable, mut layers): (Vec<_>, Vec<_>) = filesystems::layers(self.tree, overlay)
            .map_err(|layer| outside(&layer))?
            .into_iter()
            .partition(|layer| matches!(layer.role, filesystems::Role::Upper | filesystems::Role::Work));
        if let Some(first) = writable.first() {
            let holds_all = |above: &&[u8]| writable.iter().all(|layer| path::below(&layer.path, above).is_some());
            let path = path::ancestors(&first.path).find(holds_all).unwrap_or(b"/").into();
            layers.push(filesystems::Layer { path, ..*first });
        }
        layers.sort_by_key(|layer| layer.path.len());
        let mut placed = Vec::new();
        for layer in layers {
            // Through proc the kernel would follow links out of the tree, and devtmpfs has the host's devices.
            let method = filesystems::method(&self.tree.superblock(layer.holder).fstype);
            if (self.origins.is_made(layer.holder) || self.origins.unasked.contains(&layer.holder.id))
                && !matches!(method, None | Some(Method::Content | Method::Overlay))
            {
                return Err(outside(&layer.path));
            }
            let inside = path::below(&layer.path, &layer.holder.mountpoint).ok_or_else(|| outside(&layer.path))?;
            let (source, below) =
                match self.origins.of.get(&layer.holder.id).cloned().ok_or_else(|| outside(&layer.path))? {
                    Origin::Bound { source, below, .. } if !matches!(self.origins.sources[source], Source::Plugin) => {
                        (source, below)
                    }
                    Origin::Bound { .. } => return Err(outside(&layer.path)),
                    Origin::Inherited(holder) => {
                        let source = self.origins.host_source(
                            &Supplied { path: holder.mountpoint.clone(), is_directory: true, holder: holder.id },
                            holder,
                        );
                        self.origins.recursive.insert(source);
                        (source, Text::default())
                    }
                };
            placed.push(Layer { source: Name::Source(source), below: path::join(&below, inside), path: layer.path });
        }
        Ok(placed)
    }
}
