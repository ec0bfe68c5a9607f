//! The columns of `show`. Every format is fed from this table.

use mountsnap_core::Text;
use mountsnap_core::examine::MountInfo;
use serde::Serialize;

#[derive(Serialize)]
#[serde(untagged)]
pub enum Value {
    Text(Option<Text>),
    Number(u32),
    Flag(bool),
}

pub struct Column {
    pub name: &'static str,
    help: &'static str,
    pub value: fn(&MountInfo) -> Value,
}

const fn column(name: &'static str, help: &'static str, value: fn(&MountInfo) -> Value) -> Column {
    Column { name, help, value }
}

static COLUMNS: &[Column] = &[
    column("TARGET", "the mountpoint", |mount| text(&*mount.target)),
    column("SOURCE", "the source, with the [directory] that a bind shows", source),
    column("FSTYPE", "the type of the file system", |mount| text(&*mount.fstype)),
    column("OPTIONS", "all options", options),
    column("VFS-OPTIONS", "the options of the mount", |mount| text(&*mount.mount_options)),
    column("FS-OPTIONS", "the options of the file system", |mount| text(&*mount.fs_options)),
    column("FSROOT", "the directory of the file system that it shows", |mount| text(&*mount.root)),
    column("ID", "the id of the mount", |mount| Value::Number(mount.id)),
    column("PARENT", "the id of its parent", |mount| Value::Number(mount.parent)),
    column("MAJ:MIN", "the device number", |mount| text(format!("{}:{}", mount.device.0, mount.device.1))),
    column("PROPAGATION", "shared or private, slave, unbindable", propagation),
    column("OPT-FIELDS", "its peer group and its master", groups),
    column("FATE", "root, external, volume, device, plugin, fresh, content or blocked", |mount| {
        text(mount.fate.to_string())
    }),
    column("KEY", "the key that restore needs a source for", |mount| Value::Text(mount.key.clone())),
    column("HOST-PATH", "where an external was on the host", |mount| Value::Text(mount.host_path.clone())),
    column("COVERED", "whether other mounts hide it", |mount| Value::Flag(mount.is_covered)),
    column("LOCKS", "what its user namespace cannot change", |mount| text(mount.locks.join(","))),
    column("NAMESPACE", "the id of its mount namespace", |mount| Value::Number(mount.namespace)),
];

fn text(text: impl Into<Text>) -> Value {
    Value::Text(Some(text.into()).filter(|text| !text.is_empty()))
}

fn source(mount: &MountInfo) -> Value {
    if &*mount.root == b"/" { text(&*mount.source) } else { text([&*mount.source, b"[", &mount.root, b"]"].concat()) }
}

/// Both lists, read-only if either is.
fn options(mount: &MountInfo) -> Value {
    let [(first, of_mount), (second, of_fs)] =
        [&mount.mount_options, &mount.fs_options].map(|list| list.split_at_checked(2).unwrap_or_default());
    text([if first == b"ro" { first } else { second }, of_mount, of_fs].concat())
}

fn propagation(mount: &MountInfo) -> Value {
    let shared = if mount.shared.is_some() { "shared" } else { "private" };
    let (slave, unbindable) =
        (mount.master.map_or("", |_| ",slave"), if mount.unbindable { ",unbindable" } else { "" });
    text([shared, slave, unbindable].concat())
}

fn groups(mount: &MountInfo) -> Value {
    let shared = mount.shared.map(|group| format!("shared:{group}"));
    let master = mount.master.map(|group| format!("master:{group}"));
    let fields = [shared, master, mount.unbindable.then(|| "unbindable".into())];
    text(fields.into_iter().flatten().collect::<Vec<_>>().join(" "))
}

impl Column {
    /// The value in words that are safe on a terminal.
    pub fn cell(&self, mount: &MountInfo) -> String {
        match (self.value)(mount) {
            Value::Text(text) => text.unwrap_or_default().to_string(),
            Value::Number(number) => number.to_string(),
            Value::Flag(true) => self.name.to_lowercase(),
            Value::Flag(false) => String::new(),
        }
    }
}

pub fn named(name: &str) -> Option<&'static Column> {
    COLUMNS.iter().find(|column| column.name.eq_ignore_ascii_case(name))
}

/// A value of `--output`.
#[derive(Clone)]
pub struct Choice {
    pub adds_to_default: bool,
    pub columns: Vec<&'static Column>,
}

pub fn parse(list: &str) -> Result<Choice, String> {
    let unknown =
        || format!("the columns are {}", COLUMNS.iter().map(|column| column.name).collect::<Vec<_>>().join(", "));
    let names = list.strip_prefix('+').unwrap_or(list).split(',');
    let columns = names.map(|name| named(name).ok_or_else(unknown)).collect::<Result<_, _>>()?;
    Ok(Choice { adds_to_default: list.starts_with('+'), columns })
}

pub fn help() -> String {
    COLUMNS.iter().fold("Columns:\n".into(), |all, column| format!("{all}  {:<12} {}\n", column.name, column.help))
}
