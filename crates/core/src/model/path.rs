//! Paths as mountinfo gives them: absolute, with single slashes and no dots.

use crate::text::Text;

/// The names along `path`.
pub fn components(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !name.is_empty())
}

/// Whether `path` is absolute and names each directory plainly.
pub fn is_normal(path: &[u8]) -> bool {
    let plain = |name: &[u8]| !matches!(name, b"" | b"." | b"..") && !name.contains(&0);
    path == b"/" || path.strip_prefix(b"/").is_some_and(|rest| rest.split(|&byte| byte == b'/').all(plain))
}

/// An absolute `path` without doubled slashes and single dots; `None` if it is relative or climbs.
pub fn normalize(path: &[u8]) -> Option<Text> {
    let names: Vec<_> = components(path).filter(|name| *name != b".").collect();
    let normal = join(b"/", &names.join(&b'/'));
    (path.starts_with(b"/") && is_normal(&normal)).then_some(normal)
}

/// The relative path from `ancestor` down to `path`, which is empty if they are the same.
pub fn below<'a>(path: &'a [u8], ancestor: &[u8]) -> Option<&'a [u8]> {
    match path.strip_prefix(ancestor)? {
        rest if rest.is_empty() || ancestor == b"/" => Some(rest),
        rest => rest.strip_prefix(b"/"),
    }
}

pub fn join(base: &[u8], relative: &[u8]) -> Text {
    let slash: &[u8] = if relative.is_empty() || base.is_empty() || base.ends_with(b"/") { b"" } else { b"/" };
    [base, slash, relative].concat().into()
}

/// `path`, its parent, and so on up to `/`.
pub fn ancestors(path: &[u8]) -> impl Iterator<Item = &[u8]> + Clone {
    std::iter::successors(Some(path), |path| {
        let slash = path.iter().rposition(|&byte| byte == b'/')?;
        (path.len() > 1).then(|| &path[..slash.max(1)])
    })
}

/// The directory part and the last name of a relative path.
pub fn split_last(path: &[u8]) -> (&[u8], &[u8]) {
    match path.iter().rposition(|&byte| byte == b'/') {
        Some(slash) => (&path[..slash], &path[slash + 1..]),
        None => (b"", path),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn below_goes_by_whole_names() {
        assert_eq!(below(b"/a/b/c", b"/a"), Some(&b"b/c"[..]));
        assert_eq!(below(b"/a", b"/"), Some(&b"a"[..]));
        assert_eq!(below(b"/a", b"/a"), Some(&b""[..]));
        assert_eq!(below(b"/ab", b"/a"), None);
    }

    #[test]
    fn only_plain_absolute_paths_are_normal() {
        assert!(["/", "/a", "/a/...", "/a b/\n"].iter().all(|path| is_normal(path.as_bytes())));
        assert!(!["", "a", "/a/", "//", "/a/../b", "/.", "/a\0"].iter().any(|path| is_normal(path.as_bytes())));
        assert_eq!(normalize(b"//a/./b/"), Some("/a/b".into()));
    }

    #[test]
    fn ancestors_end_at_the_root() {
        assert_eq!(ancestors(b"/a/b").collect::<Vec<_>>(), [&b"/a/b"[..], b"/a", b"/"]);
    }
}
