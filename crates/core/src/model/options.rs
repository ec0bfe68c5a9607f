//! The options of a superblock.

use super::{IdMap, IdMaps, SuperFlags};
use crate::text::{Text, number, split_once, unescape_octal};

/// Splits the last column of mountinfo into flags and options.
pub fn parse(text: &[u8]) -> (SuperFlags, Vec<Text>) {
    let (mut flags, mut options) = (SuperFlags::default(), Vec::new());
    for option in split(text) {
        match SuperFlags::named(option) {
            Some(flag) => flags = flags | flag,
            None if matches!(option, b"rw" | b"") => {}
            None => options.push(unescape_octal(option, |_| true)),
        }
    }
    (flags, options)
}

/// Commas separate options, except within SELinux's quotes and within the node list of `mpol=`.
fn split(text: &[u8]) -> Vec<&[u8]> {
    let (mut options, mut start, mut quoted) = (Vec::new(), 0, false);
    for (at, &byte) in text.iter().enumerate() {
        let option = &text[start..at];
        quoted ^= byte == b'"' && is_context(name(&option[..option.len().min("rootcontext=".len())]));
        let in_node_list = option.starts_with(b"mpol=") && text.get(at + 1).is_some_and(u8::is_ascii_digit);
        if byte == b',' && !quoted && !in_node_list {
            options.push(option);
            start = at + 1;
        }
    }
    options.push(&text[start..]);
    options
}

pub fn is_context(name: &[u8]) -> bool {
    matches!(name, b"context" | b"fscontext" | b"defcontext" | b"rootcontext")
}

pub fn name(option: &[u8]) -> &[u8] {
    split_once(option, b'=').map_or(option, |(name, _)| name)
}

pub fn value(option: &[u8]) -> Option<&[u8]> {
    split_once(option, b'=').map(|(_, value)| value)
}

/// As `mount(2)` takes them.
pub fn join(options: &[Text]) -> Text {
    options.join(&b',').into()
}

/// Translates `uid=` and `gid=` from inside `maps` to outside, or returns the option that has no translation.
pub fn map_ids(options: &[Text], maps: &IdMaps) -> Result<Vec<Text>, Text> {
    let translate = |option: &Text, kind: &str, map: &IdMap| {
        let id = value(option).and_then(number).and_then(|id| map.outside(id));
        id.map(|id| format!("{kind}={id}").into()).ok_or_else(|| option.clone())
    };
    let each = |option: &Text| match name(option) {
        b"uid" => translate(option, "uid", &maps.uids),
        b"gid" => translate(option, "gid", &maps.gids),
        _ => Ok(option.clone()),
    };
    options.iter().map(each).collect()
}

/// Replaces the value of `context=`, quoted because a category list holds commas.
pub fn replace_context(options: &mut [Text], context: &[u8]) {
    for option in options.iter_mut().filter(|option| name(option) == b"context") {
        *option = [b"context=\"", unquote(context), b"\""].concat().into();
    }
}

pub fn unquote(value: &[u8]) -> &[u8] {
    value.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\"")).unwrap_or(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commas_within_a_value_do_not_split_it() {
        let (flags, mut options) = parse(br#"ro,sync,context="u:r:t:s0:c1,c2",mpol=bind:0,2,x=a\054b"c,size=4k"#);
        assert_eq!(flags, SuperFlags::READ_ONLY | SuperFlags::SYNC);
        assert_eq!(options, [r#"context="u:r:t:s0:c1,c2""#, "mpol=bind:0,2", "x=a,b\"c", "size=4k"].map(Text::from));
        replace_context(&mut options, b"u:r:t:s0:c3,c4");
        assert_eq!(options[0], Text::from(r#"context="u:r:t:s0:c3,c4""#));
    }

    #[test]
    fn an_unmapped_id_is_named() {
        let map = IdMap::parse(b"0 1000 10").unwrap();
        let maps = IdMaps { uids: map.clone(), gids: map };
        assert_eq!(map_ids(&["uid=3".into(), "mode=5".into()], &maps), Ok(vec!["uid=1003".into(), "mode=5".into()]));
        assert_eq!(map_ids(&["gid=10".into()], &maps), Err("gid=10".into()));
    }
}
