//! Writes images that no dump would, both with a manifest and as CRIU does. It shares no code with the product.

use serde_json::{Value, json};

use crate::support::sh;

pub const READ_ONLY: u32 = 1;
pub const NODEV: u32 = 4;

#[derive(Clone, Default)]
pub struct Mount {
    pub id: u32,
    pub parent: u32,
    pub device: u32,
    pub fstype: String,
    pub root: String,
    pub at: String,
    pub source: String,
    pub options: Vec<String>,
    pub flags: u32,
    pub shared: u32,
    pub master: u32,
    pub key: Option<String>,
    /// A plain tar file, to be the content of its file system.
    pub content: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    Ours,
    Criu,
}

pub struct Image {
    pub mounts: Vec<Mount>,
    /// The uid and gid map of its user namespace, if it has one: inside, outside, count.
    pub map: Vec<[u32; 3]>,
    /// The last word on the manifest.
    pub edit: Box<dyn Fn(&mut Value)>,
}

impl Image {
    /// The root, which is mount 1, and `/usr`.
    pub fn new() -> Self {
        let mut image = Self { mounts: Vec::new(), map: Vec::new(), edit: Box::new(|_| {}) };
        image.add("ext4", "/").parent = 0;
        image.add("ext4", "/usr").key = Some("usr".into());
        image.mounts[1].flags = READ_ONLY;
        image
    }

    /// A mount on the root, with a file system of its own. Its id and device are its place in the list, from 1.
    pub fn add(&mut self, fstype: &str, at: &str) -> &mut Mount {
        let (id, [fstype, at, root, source]) =
            (self.mounts.len() as u32 + 1, [fstype, at, "/", "none"].map(Into::into));
        self.mounts.push(Mount { id, parent: 1, device: id, fstype, root, at, source, ..Mount::default() });
        self.mounts.last_mut().unwrap()
    }

    /// A tmpfs with the content of a tar file.
    pub fn tmpfs(&mut self, at: &str, content: &str) -> &mut Mount {
        let mount = self.add("tmpfs", at);
        mount.content = Some(content.into());
        mount
    }

    pub fn write(&self, format: Format) {
        sh("rm -rf image; mkdir image");
        let mut files = vec![put("mountpoints-5.img", &framed(0x5556_3928, self.mounts.iter().rev().map(record)))];
        let mut superblocks = json!({});
        for mount in self.mounts.iter().rev() {
            let owner = (!self.map.is_empty() && matches!(&*mount.fstype, "tmpfs" | "binfmt_misc")).then_some(6);
            let mut superblock = json!({"fstype": mount.fstype, "options": mount.options, "owner": owner});
            if let Some(tar) = &mount.content {
                let name = format!("tmpfs-dev-{}.tar.gz.img", mount.device);
                let size: u64 = sh(&format!("gzip -1 < {tar} | tee image/{name} | wc -c")).parse().unwrap();
                files.push(json!({"name": name, "size": size, "crc32": crc32fast::hash(&std::fs::read(tar).unwrap())}));
                superblock["archive"] = name.into();
            }
            superblocks[mount.device.to_string()] = superblock;
        }
        match format {
            Format::Ours => self.write_manifest(superblocks, files),
            Format::Criu => self.write_inventory(),
        }
    }

    fn write_manifest(&self, superblocks: Value, files: Vec<Value>) {
        let user = (!self.map.is_empty()).then_some(6);
        let range = |[inside, outside, count]: &[u32; 3]| json!({"inside": inside, "outside": outside, "count": count});
        let map: Vec<_> = self.map.iter().map(range).collect();
        let users = user.map(|id| json!({"id": id, "parent": null, "uids": map, "gids": map, "setgroups": true}));
        let mut extras = json!({"1": {"supply": "root"}});
        for mount in self.mounts.iter().filter(|mount| mount.key.is_some()) {
            extras[mount.id.to_string()] = json!({"supply": {"declared": {"key": mount.key}}});
        }
        let mut manifest = json!({
            "format": 1, "namespaces": [{"id": 5, "root": 1, "owner": user, "task_user": user}],
            "user_namespaces": Vec::from_iter(users), "own_namespaces": [], "host_groups": [],
            "superblocks": superblocks, "mounts": extras, "sources": {}, "files": files,
        });
        (self.edit)(&mut manifest);
        seal(manifest);
    }

    fn write_inventory(&self) {
        let ids = |mounts, user| [number(9, mounts), number(10, user)].concat();
        put("inventory.img", &framed(0x5831_3116, [[number(1, 2), bytes(3, &ids(1, 2))].concat()]));
        put("pstree.img", &framed(0x5027_3030, [[number(1, 1), number(2, 0)].concat()]));
        put("ids-1.img", &framed(0x5443_2030, [ids(5, if self.map.is_empty() { 2 } else { 6 })]));
        let range = |range: &[u32; 3]| [1, 2, 3].map(|tag| number(tag, range[tag as usize - 1])).concat();
        let both = self.map.iter().flat_map(|each| [1, 2].map(|tag| bytes(tag, &range(each))).concat());
        put("userns-6.img", &framed(0x5547_4906, [both.collect()]));
    }
}

/// Writes `image/mountsnap.json` with a checksum that is right.
pub fn seal(mut manifest: Value) {
    let with = |checksum: &str, rest: &str| format!("{{\"checksum\":\"{checksum}\",{}", &rest[1..]);
    manifest.as_object_mut().unwrap().remove("checksum");
    let rest = manifest.to_string();
    let checksum = format!("{:08x}", crc32fast::hash(with("00000000", &rest).as_bytes()));
    put("mountsnap.json", with(&checksum, &rest).as_bytes());
}

fn put(name: &str, content: &[u8]) -> Value {
    std::fs::write(format!("image/{name}"), content).unwrap();
    json!({"name": name, "size": content.len(), "crc32": crc32fast::hash(content)})
}

fn framed(magic: u32, records: impl IntoIterator<Item = Vec<u8>>) -> Vec<u8> {
    let records = records.into_iter().map(|record| [&(record.len() as u32).to_le_bytes()[..], &record].concat());
    [0x5456_4319, magic].map(|word| word.to_le_bytes().to_vec()).into_iter().chain(records).collect::<Vec<_>>().concat()
}

fn varint(value: u32) -> Vec<u8> {
    if value < 128 { vec![value as u8] } else { [vec![value as u8 | 128], varint(value >> 7)].concat() }
}

fn number(tag: u32, value: u32) -> Vec<u8> {
    [varint(tag << 3), varint(value)].concat()
}

fn bytes(tag: u32, value: &[u8]) -> Vec<u8> {
    [&varint(tag << 3 | 2)[..], &varint(value.len() as u32), value].concat()
}

fn record(mount: &Mount) -> Vec<u8> {
    const NAMED_TYPE: u32 = 16;
    const RELATIME: u32 = 1 << 21;
    let Mount { id, device, parent, flags, shared, master, .. } = *mount;
    let numbers = [
        (1, NAMED_TYPE),
        (2, id),
        (3, device),
        (4, parent),
        (5, flags | RELATIME),
        (10, shared),
        (11, master),
        (17, 0),
    ];
    let options = mount.options.join(",");
    let texts = [(6, &mount.root), (7, &mount.at), (8, &mount.source), (9, &options), (14, &mount.fstype)];
    let texts = texts.into_iter().chain(mount.key.iter().map(|key| (18, key)));
    let numbers = numbers.into_iter().map(|(tag, value)| number(tag, value));
    numbers.chain(texts.map(|(tag, text)| bytes(tag, text.as_bytes()))).collect::<Vec<_>>().concat()
}
