//! The names of an image's files.

use mountsnap_archive::Compression;

use crate::model::{Device, MountId, NamespaceId, UserId};
use crate::text::Text;

pub const MANIFEST: &str = "mountsnap.json";
pub const UNFINISHED_MANIFEST: &str = "mountsnap-unfinished.json";
pub const INVENTORY: &str = "inventory.img";

pub fn mountpoints(namespace: NamespaceId) -> Text {
    format!("mountpoints-{namespace}.img").into()
}

pub fn user_namespace(user: UserId) -> Text {
    format!("userns-{user}.img").into()
}

fn extension(compression: Compression) -> &'static str {
    match compression {
        Compression::Gzip => "tar.gz",
        Compression::Zstd => "tar.zst",
        _ => "tar",
    }
}

/// A format that CRIU cannot read gets a name that CRIU does not look for.
pub fn content(device: Device, compression: Compression) -> Text {
    match compression {
        Compression::Gzip => format!("tmpfs-dev-{device}.tar.gz.img").into(),
        _ => format!("mountsnap-tmpfs-{device}.{}", extension(compression)).into(),
    }
}

pub fn legacy_content(mount: MountId) -> Text {
    format!("tmpfs-{mount}.tar.gz.img").into()
}

pub fn ghosts(device: Device, compression: Compression) -> Text {
    format!("mountsnap-deleted-{device}.{}", extension(compression)).into()
}

pub fn volume(mount: MountId, compression: Compression) -> Text {
    format!("mountsnap-volume-{mount}.{}", extension(compression)).into()
}

/// Whether a dump could have written a file of this name.
pub fn is_ours(name: &[u8]) -> bool {
    let numbered = |prefix: &str, suffixes: &[&str]| {
        let Some(rest) = name.strip_prefix(prefix.as_bytes()) else { return false };
        let digits = rest.iter().take_while(|byte| byte.is_ascii_digit()).count();
        digits > 0 && suffixes.iter().any(|suffix| &rest[digits..] == suffix.as_bytes())
    };
    [MANIFEST, UNFINISHED_MANIFEST].iter().any(|known| name == known.as_bytes())
        || ["mountpoints-", "userns-"].iter().any(|prefix| numbered(prefix, &[".img"]))
        || numbered("tmpfs-dev-", &[".tar.gz.img"])
        || ["mountsnap-tmpfs-", "mountsnap-deleted-", "mountsnap-volume-"]
            .iter()
            .any(|prefix| numbered(prefix, &[".tar", ".tar.gz", ".tar.zst"]))
}
