//! An OCI bundle: what its `config.json` says of the root, the binds and the masks, under the keys that runc gives CRIU.

mod cgroups;
mod declare;
mod masks;
mod supply;

use std::path::{Path, PathBuf};

use serde::{Deserialize, Deserializer, Serialize};

pub use self::supply::complete;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::model::{IdRange, Mount, path};
use crate::text::Text;

/// The key of every masked file, and what is bound over it.
const MASK: &str = "/dev/null";
/// In a user namespace, where no device can be made, a runtime binds these from the host.
const DEFAULT_DEVICES: [&str; 6] = [MASK, "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];
const MOST_SYMLINKS: usize = 40;

pub fn is_masked_file(mount: &Mount) -> bool {
    mount.key().is_some_and(|key| **key == *MASK.as_bytes())
}

/// The few fields of `config.json` that concern mounts.
#[derive(Deserialize)]
struct Config {
    root: Root,
    #[serde(default, deserialize_with = "nullable")]
    mounts: Vec<MountEntry>,
    #[serde(default, deserialize_with = "nullable")]
    linux: Linux,
}

#[derive(Deserialize)]
struct Root {
    path: PathBuf,
    #[serde(default)]
    readonly: bool,
}

#[derive(Deserialize)]
struct MountEntry {
    destination: String,
    #[serde(default, rename = "type")]
    fstype: String,
    #[serde(default)]
    source: PathBuf,
    #[serde(default, deserialize_with = "nullable")]
    options: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Linux {
    #[serde(deserialize_with = "nullable")]
    masked_paths: Vec<String>,
    #[serde(deserialize_with = "nullable")]
    readonly_paths: Vec<String>,
    #[serde(deserialize_with = "nullable")]
    uid_mappings: Vec<Mapping>,
    #[serde(deserialize_with = "nullable")]
    gid_mappings: Vec<Mapping>,
    #[serde(deserialize_with = "nullable")]
    devices: Vec<DeviceEntry>,
    cgroups_path: String,
}

#[derive(Deserialize)]
struct Mapping {
    #[serde(rename = "containerID")]
    inside: u32,
    #[serde(rename = "hostID")]
    outside: u32,
    size: u32,
}

#[derive(Deserialize)]
struct DeviceEntry {
    path: String,
}

/// Go writes an empty list as `null`.
fn nullable<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(deserializer: D) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

/// Paths on the host are absolute. Paths in the container are normal, and without the symlinks that were on the way.
#[derive(Default, Serialize, Deserialize)]
pub struct Bundle {
    root: Text,
    root_is_read_only: bool,
    pub mounts: Vec<Planned>,
    pub masked: Vec<Text>,
    read_only: Vec<Text>,
    pub devices: Vec<Text>,
    cgroup: Text,
    uids: Vec<IdRange>,
    gids: Vec<IdRange>,
}

/// A mount that the runtime is told to make.
#[derive(Serialize, Deserialize)]
pub struct Planned {
    /// For a bind, this is its key too.
    pub destination: Text,
    pub kind: Kind,
    pub is_read_only: bool,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub enum Kind {
    Bind { source: Text, recursive: bool, seals_submounts: bool },
    Cgroup,
    Other,
}

impl Bundle {
    pub fn read(directory: &Path) -> Result<Self> {
        let file = directory.join("config.json");
        let action = || format!("read {:?}", Text::from(&*file));
        let text = std::fs::read(&file)
            .cannot(action)
            .map_err(|error| error.remedy("name the directory that holds the container's config.json"))?;
        let config = serde_json::from_slice(&text).map_err(|error| {
            Error::new(ErrorKind::Argument, format!("cannot {}", action())).cause(Text::from(error.to_string()))
        })?;
        Self::new(&directory.canonicalize().cannot(action)?, config).cannot(action)
    }

    fn new(directory: &Path, Config { root, mounts, linux }: Config) -> Result<Self> {
        let ranges =
            |mappings: &[Mapping]| mappings.iter().map(|map| IdRange::new(map.inside, map.outside, map.size)).collect();
        let devices = DEFAULT_DEVICES.into_iter().chain(linux.devices.iter().map(|device| &*device.path));
        let mut bundle = Self {
            root: directory.join(root.path).into(),
            root_is_read_only: root.readonly,
            devices: devices.filter_map(|device| path::normalize(device.as_bytes())).collect(),
            cgroup: linux.cgroups_path.into(),
            uids: ranges(&linux.uid_mappings),
            gids: ranges(&linux.gid_mappings),
            ..Self::default()
        };
        for entry in mounts {
            let has = |wanted: &str| entry.options.iter().any(|option| option == wanted);
            let access = entry.options.iter().rfind(|option| matches!(option.as_str(), "ro" | "rw"));
            let kind = match &*entry.fstype {
                fstype if fstype == "bind" || has("bind") || has("rbind") => Kind::Bind {
                    source: directory.join(&entry.source).into(),
                    recursive: has("rbind"),
                    seals_submounts: has("rro"),
                },
                "cgroup" | "cgroup2" => Kind::Cgroup,
                _ => Kind::Other,
            };
            let is_read_only = has("rro") || access.is_some_and(|access| access == "ro");
            bundle.mounts.push(Planned {
                destination: bundle.resolve(entry.destination.as_bytes())?,
                kind,
                is_read_only,
            });
        }
        let resolve_all =
            |paths: &[String]| paths.iter().map(|path| bundle.resolve(path.as_bytes())).collect::<Result<_>>();
        (bundle.masked, bundle.read_only) = (resolve_all(&linux.masked_paths)?, resolve_all(&linux.readonly_paths)?);
        Ok(bundle)
    }

    /// Follows the symlinks in `destination` as a process in the container would, given the mounts so far.
    pub fn resolve(&self, destination: &[u8]) -> Result<Text> {
        let mut ahead: Vec<Text> = path::components(destination).rev().map(Text::from).collect();
        let (mut reached, mut followed) = (Text::from("/"), 0);
        while let Some(name) = ahead.pop() {
            let next = match &*name {
                b"." => continue,
                b".." => path::ancestors(&reached).nth(1).unwrap_or(b"/").into(),
                name => path::join(&reached, name),
            };
            let Some(target) = self.link_at(&next) else {
                reached = next;
                continue;
            };
            followed += 1;
            if followed > MOST_SYMLINKS {
                let why = format!("{:?} leads through too many symlinks", Text::from(destination));
                return Err(Error::new(ErrorKind::Argument, why));
            }
            if target.starts_with(b"/") {
                reached = "/".into();
            }
            ahead.extend(path::components(&target).rev().map(Text::from));
        }
        Ok(reached)
    }

    fn link_at(&self, place: &[u8]) -> Option<Text> {
        self.on_host(place)?.as_path().read_link().ok().map(Text::from)
    }

    /// Where the host has `place`, if that is below the root or a bind.
    fn on_host(&self, place: &[u8]) -> Option<Text> {
        let (base, below) = match self.mount_holding(place) {
            Some((Planned { kind: Kind::Bind { source, .. }, .. }, below)) if !below.is_empty() => (source, below),
            Some(_) => return None,
            None if place == b"/" => return None,
            None => (&self.root, &place[1..]),
        };
        Some(path::join(base, below))
    }

    /// The mount that is visible at `place`, and the path below it.
    pub fn mount_holding<'a>(&self, place: &'a [u8]) -> Option<(&Planned, &'a [u8])> {
        self.mounts.iter().rev().find_map(|mount| Some((mount, path::below(place, &mount.destination)?)))
    }

    /// The bind that has this key, and its source.
    pub fn bind(&self, key: &[u8]) -> Option<(&Planned, &Text)> {
        self.mounts.iter().rev().find_map(|mount| match &mount.kind {
            Kind::Bind { source, .. } if *mount.destination == *key => Some((mount, source)),
            _ => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn read(directory: &Path, mounts: &str) -> Result<Bundle> {
        let config = format!(r#"{{"root": {{"path": "rootfs"}}, "mounts": [{mounts}], "linux": {{"devices": null}}}}"#);
        std::fs::write(directory.join("config.json"), config).unwrap();
        Bundle::read(directory)
    }

    #[test]
    fn destinations_follow_symlinks_and_stay_in_the_container() {
        let directory = tempfile::tempdir().unwrap();
        let at = |path: &str| directory.path().canonicalize().unwrap().join(path);
        ["rootfs/var", "rootfs/tmp", "volume"].iter().for_each(|path| std::fs::create_dir_all(at(path)).unwrap());
        for (target, link) in
            [("/run", "rootfs/var/run"), ("../../..", "rootfs/up"), ("/x", "rootfs/tmp/hidden"), ("b", "volume/a")]
        {
            symlink(target, at(link)).unwrap();
        }
        let mounts = r#"{"destination": "/var/run/./s/", "source": "volume", "options": ["rbind", "ro", "rw"]},
            {"destination": "up/etc", "type": "bind", "source": "/etc", "options": ["ro"]},
            {"destination": "/tmp", "type": "tmpfs", "options": null},
            {"destination": "/tmp/hidden"}, {"destination": "/run/s/a"}"#;
        let bundle = read(directory.path(), mounts).unwrap();
        let found: Vec<_> = bundle.mounts.iter().map(|mount| mount.destination.to_string()).collect();
        assert_eq!(found, ["/run/s", "/etc", "/tmp", "/tmp/hidden", "/run/s/b"]);
        let bind = |key: &[u8]| bundle.bind(key).map(|(mount, source)| (source.clone(), mount.is_read_only));
        assert_eq!(bind(b"/run/s"), Some((at("volume").into(), false)));
        assert_eq!(bind(b"/etc"), Some(("/etc".into(), true)));
        assert_eq!(bind(b"/tmp"), None);
    }

    #[test]
    fn the_root_may_be_a_symlink() {
        let directory = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(directory.path().join("real/var")).unwrap();
        symlink("real", directory.path().join("rootfs")).unwrap();
        symlink("../run", directory.path().join("real/var/run")).unwrap();
        let bundle = read(directory.path(), r#"{"destination": "/var/run/s"}"#).unwrap();
        assert_eq!(bundle.mounts[0].destination.to_string(), "/run/s");
    }

    #[test]
    fn a_loop_of_symlinks_is_an_error() {
        let directory = tempfile::tempdir().unwrap();
        std::fs::create_dir(directory.path().join("rootfs")).unwrap();
        symlink("loop", directory.path().join("rootfs/loop")).unwrap();
        let error = read(directory.path(), r#"{"destination": "/loop"}"#).err().unwrap();
        assert!(error.to_string().contains("too many symlinks"), "{error}");
    }
}
