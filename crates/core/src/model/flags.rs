//! The flags of a mount and of a superblock, with the values that `mount(2)` gives them.

use std::fmt;
use std::ops::{BitAnd, BitOr, Sub};

use serde::{Deserialize, Serialize};

macro_rules! flag_set {
    ($(#[$doc:meta])* $set:ident { $($flag:ident = $bit:expr, $word:literal;)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(from = "u32")]
        pub struct $set(u32);

        impl $set {
            $(pub const $flag: Self = Self($bit);)*
            const WORDS: &[(Self, &str)] = &[$((Self::$flag, $word)),*];

            /// The flag that mountinfo calls `word`.
            pub fn named(word: &[u8]) -> Option<Self> {
                Self::WORDS.iter().find(|(_, known)| known.as_bytes() == word).map(|(flag, _)| *flag)
            }

            pub fn words(self) -> impl Iterator<Item = &'static str> {
                Self::WORDS.iter().filter(move |(flag, _)| self.contains(*flag)).map(|(_, word)| *word)
            }

            pub fn bits(self) -> u32 {
                self.0
            }

            pub fn contains(self, other: Self) -> bool {
                self.0 & other.0 == other.0
            }
        }

        /// Bits that are not of this set are dropped.
        impl From<u32> for $set {
            fn from(bits: u32) -> Self {
                Self(bits & (0 $(| $bit)*))
            }
        }

        impl BitOr for $set {
            type Output = Self;
            fn bitor(self, other: Self) -> Self {
                Self(self.0 | other.0)
            }
        }

        impl BitAnd for $set {
            type Output = Self;
            fn bitand(self, other: Self) -> Self {
                Self(self.0 & other.0)
            }
        }

        impl Sub for $set {
            type Output = Self;
            fn sub(self, other: Self) -> Self {
                Self(self.0 & !other.0)
            }
        }

        /// As mountinfo shows them.
        impl fmt::Display for $set {
            fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
                out.write_str(if self.contains(Self::READ_ONLY) { "ro" } else { "rw" })?;
                (*self - Self::READ_ONLY).words().try_for_each(|word| write!(out, ",{word}"))
            }
        }
    };
}

flag_set! {
    /// With neither `NOATIME` nor `RELATIME`, the mode is strictatime.
    MountFlags {
        READ_ONLY = 0x1, "ro";
        NOSUID = 0x2, "nosuid";
        NODEV = 0x4, "nodev";
        NOEXEC = 0x8, "noexec";
        NOATIME = 0x400, "noatime";
        NODIRATIME = 0x800, "nodiratime";
        RELATIME = 0x20_0000, "relatime";
        NOSYMFOLLOW = 0x100, "nosymfollow";
    }
}

flag_set! {
    SuperFlags {
        READ_ONLY = 0x1, "ro";
        SYNC = 0x10, "sync";
        DIRSYNC = 0x80, "dirsync";
        MAND = 0x40, "mand";
        LAZYTIME = 0x200_0000, "lazytime";
    }
}

impl MountFlags {
    /// The flags that the kernel locks one by one.
    pub const RESTRICTIONS: Self = Self(Self::READ_ONLY.0 | Self::NOSUID.0 | Self::NODEV.0 | Self::NOEXEC.0);
    /// The flags that it locks together.
    pub const ATIME: Self = Self(Self::NOATIME.0 | Self::NODIRATIME.0 | Self::RELATIME.0);
    const STRICTATIME: u32 = 0x100_0000;

    /// The bits for `mount(2)`, which needs to be told of strictatime.
    pub fn with_strictatime(self) -> u32 {
        let strict = self.0 & (Self::NOATIME.0 | Self::RELATIME.0) == 0;
        self.0 | if strict { Self::STRICTATIME } else { 0 }
    }
}
