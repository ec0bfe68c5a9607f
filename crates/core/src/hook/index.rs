//! `mountsnap-volumes.json`: the volumes that the hook saved beside CRIU's files. It is written last.

use serde::{Deserialize, Serialize};

use crate::error::{Error, ErrorKind, Result};
use crate::image::{FileSum, Store, damaged, names};
use crate::limits::Limits;
use crate::model::{Mount, MountId, Snapshot};
use crate::text::Text;

pub const NAME: &str = "mountsnap-volumes.json";
const FORMAT: u64 = 1;
const DO_WITHOUT: &str = "to do without the volumes, remove mountsnap-volume* from the image";

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Index {
    format: u64,
    /// Of the file as it would be written with 0 here.
    checksum: u32,
    /// The run of CRIU that the volumes were saved for.
    pub run: Option<String>,
    /// The checksum of that dump's inventory, in which CRIU 4.1 and later name the run.
    inventory: u32,
    pub volumes: Vec<Volume>,
}

/// The owners in its archive are the host's ids, since CRIU restores a user namespace with the same maps.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Volume {
    pub mount: MountId,
    pub mountpoint: Text,
    pub key: Text,
    pub file: FileSum,
}

impl Volume {
    /// Which of the mounts of `snapshot` it is.
    pub fn position_in(&self, snapshot: &Snapshot) -> Result<usize> {
        let is_it = |mount: &Mount| mount.id == self.mount && mount.mountpoint == self.mountpoint;
        let lacking = || of_another_dump(format!("it lists a volume at {:?} that this one lacks", self.mountpoint));
        snapshot.mounts.iter().position(is_it).ok_or_else(lacking)
    }
}

fn of_another_dump(why: String) -> Error {
    Error::new(ErrorKind::Image, format!("{NAME} belongs to another dump")).cause(why).remedy(DO_WITHOUT)
}

pub fn inventory_checksum(store: &Store) -> Result<u32> {
    let name = names::INVENTORY.as_bytes();
    store.member(name)?.checksum(name)
}

impl Index {
    pub fn new(run: Option<String>, inventory: u32, volumes: Vec<Volume>) -> Self {
        let blank = Self { format: FORMAT, checksum: 0, run, inventory, volumes };
        Self { checksum: crc32fast::hash(&blank.encode()), ..blank }
    }

    pub fn encode(&self) -> Vec<u8> {
        (serde_json::to_string(self).expect("it has no maps") + "\n").into_bytes()
    }

    /// `None` if the hook saved nothing there.
    pub fn read(store: &Store, limits: &Limits) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Header {
            format: u64,
        }
        if !store.has(NAME.as_bytes()) {
            let Some(orphan) = store.names()?.into_iter().find(|name| name.starts_with(b"mountsnap-volume-")) else {
                return Ok(None);
            };
            return Err(Error::new(ErrorKind::Image, format!("the image {:?} is incomplete", store.path))
                .cause(format!("it has {orphan:?}, but {NAME} is missing"))
                .remedy(format!("copy the whole image directory, or {DO_WITHOUT}")));
        }
        let bytes = store.reader(limits).read(NAME.as_bytes())?;
        let malformed = |error: serde_json::Error| damaged(NAME.as_bytes(), Text::from(error.to_string()));
        let Header { format } = serde_json::from_slice(&bytes).map_err(malformed)?;
        if format > FORMAT {
            return Err(Error::new(ErrorKind::Version, format!("{NAME} is of format version {format}"))
                .cause(format!("this mountsnap reads versions up to {FORMAT}"))
                .remedy("use a later mountsnap"));
        }
        let Self { run, inventory, volumes, .. } = serde_json::from_slice(&bytes).map_err(malformed)?;
        let index = Self::new(run, inventory, volumes);
        if index.encode() != bytes {
            return Err(damaged(NAME.as_bytes(), "its checksum is wrong"));
        }
        if inventory != inventory_checksum(store)? {
            return Err(of_another_dump(format!("{} has changed since the hook ran", names::INVENTORY)));
        }
        Ok(Some(index))
    }

    /// Makes the volumes part of what CRIU dumped, and returns what their archives must be.
    pub fn attach(self, snapshot: &mut Snapshot) -> Result<Vec<FileSum>> {
        for volume in &self.volumes {
            let position = volume.position_in(snapshot)?;
            let mount = &mut snapshot.mounts[position];
            mount.extra.volume = Some(volume.file.name.clone());
            snapshot.superblocks.entry(mount.device).or_default().host_ids = true;
        }
        Ok(self.volumes.into_iter().map(|volume| volume.file).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_is_read() {
        let text = concat!(
            r#"{"format":1,"checksum":1435695894,"run":null,"inventory":0,"#,
            r#""volumes":[{"mount":7,"mountpoint":"/m","key":"k","file":{"name":"a","size":3,"crc32":5}}]}"#,
            "\n"
        );
        let directory = tempfile::tempdir().unwrap();
        std::fs::write(directory.path().join(NAME), text).unwrap();
        std::fs::write(directory.path().join(names::INVENTORY), "").unwrap();
        let index = Index::read(&Store::open(directory.path()).unwrap(), &Limits::default()).unwrap().unwrap();
        assert_eq!((index.volumes[0].mount, index.volumes[0].file.size), (MountId(7), 3));
    }

    #[test]
    fn every_changed_byte_is_noticed() {
        let file = FileSum::of("archive".into(), b"content");
        let volume = Volume { mount: MountId(7), mountpoint: "/é".into(), key: b"\xff"[..].into(), file };
        let (directory, good) =
            (tempfile::tempdir().unwrap(), Index::new(Some("run".into()), 0, vec![volume]).encode());
        std::fs::write(directory.path().join(names::INVENTORY), "").unwrap();
        let read = |bytes: &[u8]| {
            std::fs::write(directory.path().join(NAME), bytes).unwrap();
            Index::read(&Store::open(directory.path()).unwrap(), &Limits::default())
        };
        assert_eq!(read(&good).unwrap().unwrap().encode(), good);
        for at in 0..good.len() {
            let mut bad = good.clone();
            bad[at] ^= 1;
            assert!(read(&bad).is_err(), "byte {at}");
        }
    }
}
