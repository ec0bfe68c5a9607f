//! The values of flags. Each parser takes bytes, and says what form it expected.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::builder::{OsStringValueParser, TypedValueParser};
use mountsnap_core::{IdRange, Limits, NamespaceKind, NamespaceRef, Text};

type Parsed<T> = Result<T, String>;

/// Lets clap use a parser of bytes.
pub fn bytes<T: Clone + Send + Sync + 'static>(parse: fn(&[u8]) -> Parsed<T>) -> impl TypedValueParser<Value = T> {
    OsStringValueParser::new().try_map(move |value: OsString| parse(value.as_encoded_bytes()))
}

pub fn text(value: &[u8]) -> Parsed<Text> {
    Ok(value.into())
}

fn split<'a>(value: &'a [u8], separator: &str) -> Option<(&'a [u8], &'a [u8])> {
    let at = value.windows(separator.len()).position(|window| window == separator.as_bytes())?;
    Some((&value[..at], &value[at + separator.len()..]))
}

fn number<T: std::str::FromStr>(digits: &[u8]) -> Option<T> {
    str::from_utf8(digits).ok()?.parse().ok()
}

/// A value of `--external`. The two parts are a path and a key on dump, and a key and a path on restore.
#[derive(Clone)]
pub enum External {
    Mount(Text, Text),
    Device(Text, Text),
    /// `mnt[]`. mountsnap keeps every external's ties, so CRIU's letters after it change nothing.
    Found,
}

pub fn external(value: &[u8]) -> Parsed<External> {
    let pair = |prefix: &[u8]| {
        split(value.strip_prefix(prefix)?, "]:").filter(|(name, to)| !name.is_empty() && !to.is_empty())
    };
    let letters = value.strip_prefix(b"mnt[]").map(|rest| rest.strip_prefix(b":").unwrap_or(rest));
    match (pair(b"mnt["), pair(b"dev[")) {
        _ if letters.is_some_and(|letters| letters.iter().all(|letter| b"ms".contains(letter))) => Ok(External::Found),
        (Some((name, to)), _) => Ok(External::Mount(name.into(), to.into())),
        (_, Some((name, to))) => Ok(External::Device(name.into(), to.into())),
        _ => Err("expected mnt[NAME]:VALUE, mnt[] or dev[NAME]:VALUE".into()),
    }
}

pub fn dump_external(value: &[u8]) -> Parsed<External> {
    match external(value)? {
        External::Device(name, _) if device_number(&name).is_none() => Err("expected dev[MAJOR/MINOR]:KEY".into()),
        external => Ok(external),
    }
}

pub fn volume_source(value: &[u8]) -> Parsed<(Text, PathBuf)> {
    match external(value) {
        Ok(External::Mount(key, source)) => Ok((key, source.as_path().into())),
        _ => Err("expected mnt[KEY]:SOURCE".into()),
    }
}

pub fn device_number(name: &[u8]) -> Option<(u32, u32)> {
    let (major, minor) = split(name, "/")?;
    Some((number(major).filter(|major| *major < 1 << 12)?, number(minor).filter(|minor| *minor < 1 << 20)?))
}

pub fn ext_mount_map(value: &[u8]) -> Parsed<External> {
    match split(value, ":").filter(|(name, to)| !name.is_empty() && !to.is_empty()) {
        Some((name, to)) => Ok(External::Mount(name.into(), to.into())),
        None if value == b"auto" => Ok(External::Found),
        None => Err("expected NAME:VALUE or auto".into()),
    }
}

pub fn namespace(value: &[u8]) -> Parsed<NamespaceRef> {
    if value.is_empty() {
        return Err("expected a process id or a namespace file".into());
    }
    Ok(number(value).map_or_else(|| NamespaceRef::File(PathBuf::from(Text::from(value).as_path())), NamespaceRef::Pid))
}

pub fn join(value: &[u8]) -> Parsed<(NamespaceKind, NamespaceRef)> {
    let (kind, target) = split(value, ":").unwrap_or_default();
    let kind = match kind {
        b"user" => NamespaceKind::User,
        b"pid" => NamespaceKind::Pid,
        b"ipc" => NamespaceKind::Ipc,
        b"net" => NamespaceKind::Net,
        b"cgroup" => NamespaceKind::Cgroup,
        b"mnt" => return Err("to restore inside a mount namespace, use --into".into()),
        _ => return Err("expected TYPE:PID or TYPE:FILE, where TYPE is user, pid, ipc, net or cgroup".into()),
    };
    Ok((kind, namespace(target)?))
}

pub fn id_range(value: &str) -> Parsed<IdRange> {
    match value.split(':').map(str::parse).collect::<Result<Vec<u32>, _>>().as_deref() {
        Ok(&[inside, outside, count]) if count > 0 && inside.max(outside).checked_add(count).is_some() => {
            Ok(IdRange::new(inside, outside, count))
        }
        _ => Err("expected INNER:OUTER:COUNT, such as 0:100000:65536".into()),
    }
}

type LimitField = fn(&mut Limits) -> &mut u64;

const LIMITS: [(&str, LimitField); 7] = [
    ("mounts", |limits| &mut limits.mounts),
    ("namespaces", |limits| &mut limits.namespaces),
    ("depth", |limits| &mut limits.depth),
    ("record-bytes", |limits| &mut limits.record_bytes),
    ("metadata-bytes", |limits| &mut limits.metadata_bytes),
    ("files", |limits| &mut limits.files),
    ("unpacked-bytes", |limits| &mut limits.unpacked_bytes),
];

#[derive(clap::Args)]
pub struct LimitArgs {
    /// Change a bound on the image: mounts, namespaces, depth, record-bytes, metadata-bytes, files or unpacked-bytes.
    /// N may end in K, M, G or T
    #[arg(long = "limit", value_name = "NAME=N", value_parser = limit)]
    changes: Vec<(LimitField, u64)>,
}

impl LimitArgs {
    pub fn limits(&self) -> Limits {
        let mut limits = Limits::default();
        self.changes.iter().for_each(|(field, value)| *field(&mut limits) = *value);
        limits
    }
}

fn limit(value: &str) -> Parsed<(LimitField, u64)> {
    let (name, amount) = value.split_once('=').ok_or("expected NAME=N")?;
    let field = LIMITS
        .iter()
        .find(|(known, _)| *known == name)
        .ok_or_else(|| format!("the limits are {}", LIMITS.map(|(name, _)| name).join(", ")))?;
    let scaled = ['K', 'M', 'G', 'T']
        .into_iter()
        .zip(1..)
        .find_map(|(unit, power)| Some((amount.strip_suffix(unit)?, 1u64 << (10 * power))));
    let (digits, scale) = scaled.unwrap_or((amount, 1));
    Ok((field.1, digits.parse::<u64>().map_err(|error| error.to_string())?.saturating_mul(scale)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn externals_are_read_as_criu_spells_them() {
        assert!(
            matches!(external(b"mnt[/a b\xff]:k:1"), Ok(External::Mount(path, key)) if &*path == b"/a b\xff" && &*key == b"k:1")
        );
        assert!(
            ["mnt[]", "mnt[]:ms", "mnt[]:s"]
                .iter()
                .all(|value| matches!(external(value.as_bytes()), Ok(External::Found)))
        );
        assert!(
            ["mnt[/a]", "mnt[/a]:", "mnt[]:x", "tty[1:2]", ""].iter().all(|value| external(value.as_bytes()).is_err())
        );
        assert!(dump_external(b"dev[8/1]:disk").is_ok() && dump_external(b"dev[sda]:disk").is_err());
    }

    #[test]
    fn a_limit_takes_a_unit() {
        let changes = vec![limit("unpacked-bytes=3G").unwrap(), limit("mounts=7").unwrap()];
        let limits = LimitArgs { changes }.limits();
        assert_eq!((limits.unpacked_bytes, limits.mounts), (3 << 30, 7));
    }
}
