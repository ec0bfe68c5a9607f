//! Where the layers of an overlay are, by its options.

use crate::model::{Mount, Tree, options, path};
use crate::text::Text;

/// A directory that an overlay is made of.
#[derive(Debug)]
pub struct Layer<'a> {
    /// As the options name it.
    pub path: Text,
    /// The mount that it lies on.
    pub holder: &'a Mount,
    pub role: Role,
}

/// In the order in which they hide each other's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Upper,
    Lower,
    /// It holds data for the files of other layers, and shows no names.
    Data,
    Work,
}

/// Finds the layers of `overlay` in its namespace, or returns the name of one that cannot be found by its path.
pub fn layers<'a>(tree: &Tree<'a>, overlay: &'a Mount) -> Result<Vec<Layer<'a>>, Text> {
    let root = std::iter::successors(Some(overlay), |mount| tree.parent(mount)).last().unwrap_or(overlay);
    let mut layers = Vec::new();
    for option in &tree.superblock(overlay).options {
        let value = options::value(option).unwrap_or_default();
        let (names, mut role) = match options::name(option) {
            b"lowerdir" => (split_layers(value, Some(b':')), Role::Lower),
            b"lowerdir+" => (vec![value.to_vec()], Role::Lower),
            b"datadir+" => (vec![value.to_vec()], Role::Data),
            b"upperdir" => (split_layers(value, None), Role::Upper),
            b"workdir" => (split_layers(value, None), Role::Work),
            _ => continue,
        };
        for name in names {
            // Data layers follow a double colon.
            if name.is_empty() {
                role = Role::Data;
                continue;
            }
            let path = path::normalize(&name).ok_or_else(|| Text::from(name))?;
            let holder = tree.resolve_among(root, &path, |mount| mount.device != overlay.device);
            if holder.device == overlay.device {
                return Err(path);
            }
            layers.push(Layer { path, holder, role });
        }
    }
    Ok(layers)
}

/// Splits at `separator`, and removes overlay's own backslash escapes.
fn split_layers(value: &[u8], separator: Option<u8>) -> Vec<Vec<u8>> {
    let (mut names, mut name, mut bytes) = (Vec::new(), Vec::new(), value.iter().copied());
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => name.extend(bytes.next()),
            _ if Some(byte) == separator => names.push(std::mem::take(&mut name)),
            _ => name.push(byte),
        }
    }
    names.push(name);
    names
}

/// Whether a mount of the same superblock as `overlay` lies over `layer`.
pub fn is_covered_by(tree: &Tree, overlay: &Mount, layer: &[u8]) -> bool {
    let same = |mount: &&Mount| mount.device == overlay.device && mount.namespace == overlay.namespace;
    tree.snapshot.mounts.iter().filter(same).any(|mount| path::below(layer, &mount.mountpoint).is_some())
}
