//! Names as Linux has them: bytes, which are usually but not always UTF-8.

use std::borrow::Borrow;
use std::ffi::{OsStr, OsString};
use std::fmt::{self, Write};
use std::ops::Deref;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize, Serializer};

/// A path, key or option.
///
/// It displays safely on a terminal: control characters, backslashes and bytes that are not UTF-8 become `\xNN`.
/// In JSON it is a string if it is UTF-8, and otherwise `{"bytes": [..]}`.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(from = "JsonText")]
pub struct Text(Vec<u8>);

impl Text {
    /// The same bytes as a path.
    pub fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.0))
    }
}

impl Deref for Text {
    type Target = [u8];
    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl Borrow<[u8]> for Text {
    fn borrow(&self) -> &[u8] {
        &self.0
    }
}

macro_rules! text_from {
    ($($source:ty => $bytes:expr),* $(,)?) => {$(
        impl From<$source> for Text {
            fn from(source: $source) -> Self {
                Self($bytes(source))
            }
        }
    )*};
}

text_from! {
    Vec<u8> => std::convert::identity,
    &[u8] => <[u8]>::to_vec,
    &str => Vec::from,
    String => String::into_bytes,
    OsString => OsString::into_vec,
    &OsStr => |name: &OsStr| name.as_bytes().to_vec(),
    PathBuf => |path: PathBuf| path.into_os_string().into_vec(),
    &Path => |path: &Path| path.as_os_str().as_bytes().to_vec(),
}

impl fmt::Display for Text {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let escape = |out: &mut fmt::Formatter, bytes: &[u8]| bytes.iter().try_for_each(|b| write!(out, "\\x{b:02x}"));
        for chunk in self.0.utf8_chunks() {
            for c in chunk.valid().chars() {
                let reorders_text = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
                if c.is_control() || c == '\\' || reorders_text {
                    escape(out, c.encode_utf8(&mut [0; 4]).as_bytes())?;
                } else {
                    out.write_char(c)?;
                }
            }
            escape(out, chunk.invalid())?;
        }
        Ok(())
    }
}

impl fmt::Debug for Text {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "\"{self}\"")
    }
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum JsonText {
    Utf8(String),
    Other { bytes: Vec<u8> },
}

impl From<JsonText> for Text {
    fn from(json: JsonText) -> Self {
        match json {
            JsonText::Utf8(text) => text.into(),
            JsonText::Other { bytes } => bytes.into(),
        }
    }
}

impl Serialize for Text {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match str::from_utf8(&self.0) {
            Ok(text) => serializer.serialize_str(text),
            Err(_) => JsonText::Other { bytes: self.0.clone() }.serialize(serializer),
        }
    }
}

/// A number in decimal.
pub(crate) fn number<T: std::str::FromStr>(digits: &[u8]) -> Option<T> {
    str::from_utf8(digits).ok()?.parse().ok()
}

/// The bytes before and after the first `separator`.
pub(crate) fn split_once(bytes: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let at = bytes.iter().position(|&byte| byte == separator)?;
    Some((&bytes[..at], &bytes[at + 1..]))
}

/// Decodes the kernel's `\ooo` escapes, for the bytes that `escaped` accepts.
pub(crate) fn unescape_octal(mut rest: &[u8], escaped: impl Fn(u8) -> bool) -> Text {
    let mut plain = Vec::with_capacity(rest.len());
    while let [first, tail @ ..] = rest {
        let decoded = match rest {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', ..] => Some((a & 7) << 6 | (b & 7) << 3 | c & 7),
            _ => None,
        };
        let decoded = decoded.filter(|&byte| escaped(byte));
        plain.push(decoded.unwrap_or(*first));
        rest = if decoded.is_some() { &rest[4..] } else { tail };
    }
    Text(plain)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_text_and_the_rest_is_escaped() {
        let name = Text::from(&b"caf\xc3\xa9 \x1b[2J\\\xff\xc2\x9b"[..]);
        assert_eq!(name.to_string(), r"café \x1b[2J\x5c\xff\xc2\x9b");
    }

    #[test]
    fn json_is_lossless() {
        for (bytes, json) in [("é\n".as_bytes(), r#""é\n""#), (b"a\xff", r#"{"bytes":[97,255]}"#)] {
            assert_eq!(serde_json::to_string(&Text::from(bytes)).unwrap(), json);
            assert_eq!(&*serde_json::from_str::<Text>(json).unwrap(), bytes);
        }
    }

    #[test]
    fn an_escaped_backslash_is_decoded_once() {
        assert_eq!(&*unescape_octal(br"a\040b\134040\9", |_| true), br"a b\040\9");
    }
}
