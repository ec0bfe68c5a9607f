//! The crate's one error type.

use std::fmt::{self, Display, Write};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A system call failed.
    Io,
    /// The archive is cut short, fails a checksum or is malformed.
    Damaged,
    /// A member's path or link leads out of the destination, or through a symlink or a mountpoint.
    Unsafe,
    /// The archive goes past one of the [`Limits`](crate::Limits).
    Limit,
    /// An owner, ACL entry or capability has an id that the maps lack.
    UnmappedId,
    /// A device node needs [`allow_devices`](crate::ExtractOptions::allow_devices).
    Device,
    /// A member's name is taken, by an earlier member or by what the destination held.
    Exists,
    /// The archive lacks the path given as [`only`](crate::ExtractOptions::only).
    NotFound,
    /// An option has a value that cannot be used.
    InvalidOption,
}

/// Why an archive could not be written, read or extracted. It displays the member and the cause, safe for a terminal.
#[derive(Debug)]
pub struct Error(Box<Details>);

#[derive(Debug)]
struct Details {
    kind: ErrorKind,
    path: Option<PathBuf>,
    message: String,
    cause: Option<io::Error>,
}

impl Error {
    /// The class of the error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The member that the error is about, if it is about one.
    pub fn path(&self) -> Option<&Path> {
        self.0.path.as_deref()
    }

    /// The `errno` of the system call that failed, if one did.
    pub fn raw_os_error(&self) -> Option<i32> {
        self.0.cause.as_ref()?.raw_os_error()
    }

    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details { kind, path: None, message: message.into(), cause: None }))
    }

    #[cold]
    pub(crate) fn io(action: impl Display, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        let kind = if cause.kind() == io::ErrorKind::AlreadyExists { ErrorKind::Exists } else { ErrorKind::Io };
        let mut error = Self::new(kind, format!("cannot {action}: {cause}"));
        error.0.cause = Some(cause);
        error
    }

    pub(crate) fn damaged(what: impl Display) -> Self {
        Self::new(ErrorKind::Damaged, format!("the archive is damaged: {what}"))
    }

    pub(crate) fn cut_short() -> Self {
        Self::damaged("it is cut short")
    }

    pub(crate) fn limit(name: &str, value: impl Display) -> Self {
        Self::new(ErrorKind::Limit, format!("the archive goes past the limit {name} = {value}"))
    }

    /// Names the member, unless one is named already.
    pub(crate) fn at(mut self, path: &Path) -> Self {
        self.0.path.get_or_insert_with(|| path.to_owned());
        self
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(path) = self.path() {
            write!(f, "./{}: ", Escaped(path.as_os_str().as_bytes()))?;
        }
        f.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {}

/// Says what a failed system call was for.
pub(crate) trait During<T> {
    fn during(self, action: &str) -> Result<T>;
}

impl<T, E: Into<io::Error>> During<T> for std::result::Result<T, E> {
    fn during(self, action: &str) -> Result<T> {
        self.map_err(|cause| Error::io(action, cause))
    }
}

/// Shows untrusted bytes: control characters and invalid UTF-8 as `\xNN`, and only the ends of a huge text.
pub(crate) struct Escaped<'a>(pub &'a [u8]);

impl Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const END: usize = 512;
        if self.0.len() > 2 * END {
            return write!(f, "{}[...]{}", Escaped(&self.0[..END]), Escaped(&self.0[self.0.len() - END..]));
        }
        let hex = |f: &mut fmt::Formatter<'_>, bytes: &[u8]| bytes.iter().try_for_each(|b| write!(f, "\\x{b:02x}"));
        for chunk in self.0.utf8_chunks() {
            for character in chunk.valid().chars() {
                if character.is_control() {
                    hex(f, character.encode_utf8(&mut [0; 4]).as_bytes())?;
                } else {
                    f.write_char(character)?;
                }
            }
            hex(f, chunk.invalid())?;
        }
        Ok(())
    }
}
