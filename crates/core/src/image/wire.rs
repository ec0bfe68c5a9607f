//! CRIU's framing, and the protobuf messages that concern mounts.
//!
//! Strings are declared as bytes, since they need not be UTF-8. Required fields are declared optional, since prost
//! would otherwise read a missing one as 0.

use prost::Message;

use super::damaged;
use crate::error::Result;
use crate::limits::{Limits, within};

const COMMON_MAGIC: u32 = 0x5456_4319;

pub trait Record: Message + Default {
    const MAGIC: u32;
}

#[derive(Message)]
pub struct Inventory {
    #[prost(uint32, optional, tag = "1")]
    pub img_version: Option<u32>,
    /// CRIU's own namespaces.
    #[prost(message, optional, tag = "3")]
    pub root_ids: Option<Ids>,
}

#[derive(Message)]
pub struct Process {
    #[prost(uint32, optional, tag = "1")]
    pub pid: Option<u32>,
    #[prost(uint32, optional, tag = "2")]
    pub ppid: Option<u32>,
}

#[derive(Message)]
pub struct Ids {
    #[prost(uint32, optional, tag = "5")]
    pub pid: Option<u32>,
    #[prost(uint32, optional, tag = "6")]
    pub net: Option<u32>,
    #[prost(uint32, optional, tag = "7")]
    pub ipc: Option<u32>,
    #[prost(uint32, optional, tag = "9")]
    pub mnt: Option<u32>,
    #[prost(uint32, optional, tag = "10")]
    pub user: Option<u32>,
    #[prost(uint32, optional, tag = "11")]
    pub cgroup: Option<u32>,
}

#[derive(Message)]
pub struct UserMaps {
    #[prost(message, repeated, tag = "1")]
    pub uid_map: Vec<Extent>,
    #[prost(message, repeated, tag = "2")]
    pub gid_map: Vec<Extent>,
}

#[derive(Message)]
pub struct Extent {
    #[prost(uint32, optional, tag = "1")]
    pub inside: Option<u32>,
    #[prost(uint32, optional, tag = "2")]
    pub outside: Option<u32>,
    #[prost(uint32, optional, tag = "3")]
    pub count: Option<u32>,
}

#[derive(Message)]
pub struct MountRecord {
    #[prost(uint32, optional, tag = "1")]
    pub fstype: Option<u32>,
    #[prost(uint32, optional, tag = "2")]
    pub mnt_id: Option<u32>,
    #[prost(uint32, optional, tag = "3")]
    pub root_dev: Option<u32>,
    #[prost(uint32, optional, tag = "4")]
    pub parent_mnt_id: Option<u32>,
    #[prost(uint32, optional, tag = "5")]
    pub flags: Option<u32>,
    #[prost(bytes = "vec", optional, tag = "6")]
    pub root: Option<Vec<u8>>,
    #[prost(bytes = "vec", optional, tag = "7")]
    pub mountpoint: Option<Vec<u8>>,
    #[prost(bytes = "vec", optional, tag = "8")]
    pub source: Option<Vec<u8>>,
    #[prost(bytes = "vec", optional, tag = "9")]
    pub options: Option<Vec<u8>>,
    #[prost(uint32, optional, tag = "10")]
    pub shared_id: Option<u32>,
    #[prost(uint32, optional, tag = "11")]
    pub master_id: Option<u32>,
    #[prost(bool, optional, tag = "12")]
    pub with_plugin: Option<bool>,
    #[prost(bool, optional, tag = "13")]
    pub ext_mount: Option<bool>,
    #[prost(bytes = "vec", optional, tag = "14")]
    pub fsname: Option<Vec<u8>>,
    #[prost(bool, optional, tag = "15")]
    pub internal_sharing: Option<bool>,
    #[prost(bool, optional, tag = "16")]
    pub deleted: Option<bool>,
    #[prost(uint32, optional, tag = "17")]
    pub sb_flags: Option<u32>,
    #[prost(bytes = "vec", optional, tag = "18")]
    pub ext_key: Option<Vec<u8>>,
}

macro_rules! magics {
    ($($record:ty = $magic:expr),*) => {$(
        impl Record for $record {
            const MAGIC: u32 = $magic;
        }
    )*};
}

magics!(
    Inventory = 0x5831_3116,
    Process = 0x5027_3030,
    Ids = 0x5443_2030,
    UserMaps = 0x5547_4906,
    MountRecord = 0x5556_3928
);

pub fn encode<R: Record>(records: impl IntoIterator<Item = R>) -> Vec<u8> {
    let mut file = [COMMON_MAGIC, R::MAGIC].map(u32::to_le_bytes).concat();
    for record in records {
        file.extend((record.encoded_len() as u32).to_le_bytes());
        file.extend(record.encode_to_vec());
    }
    file
}

/// Calls `each` with every record of the file `name`.
pub fn decode<R: Record>(
    name: &[u8],
    file: &[u8],
    limits: &Limits,
    mut each: impl FnMut(R) -> Result<()>,
) -> Result<()> {
    // The inventory, and every file of the first version, has only its own magic.
    let file = file.strip_prefix(&COMMON_MAGIC.to_le_bytes()).unwrap_or(file);
    let mut rest =
        file.strip_prefix(&R::MAGIC.to_le_bytes()).ok_or_else(|| damaged(name, "its magic number is wrong"))?;
    while !rest.is_empty() {
        let cut_short = || damaged(name, "it ends within a record");
        let (length, after) = rest.split_first_chunk().ok_or_else(cut_short)?;
        let (record, after) = after.split_at_checked(u32::from_le_bytes(*length) as usize).ok_or_else(cut_short)?;
        within("record-bytes", record.len() as u64, limits.record_bytes)?;
        each(R::decode(record).map_err(|error| damaged(name, error))?)?;
        rest = after;
    }
    Ok(())
}

/// The first record of a file.
pub fn decode_one<R: Record>(name: &[u8], file: &[u8], limits: &Limits) -> Result<R> {
    let mut first = None;
    decode(name, file, limits, |record| {
        first.get_or_insert(record);
        Ok(())
    })?;
    first.ok_or_else(|| damaged(name, "it has no record"))
}
