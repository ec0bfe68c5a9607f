//! A directory to and from a compressed tar stream, in parallel.
//!
//! [`create`] writes pax tar in independent gzip members, which GNU tar extracts. [`extract`] and [`Reader`] read that,
//! and what GNU tar writes: plain, gzip or zstd. An archive may come from anyone: extraction follows no symlink,
//! replaces nothing and stays below the directory that it is given.
//!
//! ```
//! use mountsnap_archive::{CreateOptions, ExtractOptions, Input, Root, create, extract};
//! use std::{fs, fs::File, os::fd::AsFd, path::Path};
//!
//! let (source, copy, archive) = (tempfile::tempdir()?, tempfile::tempdir()?, tempfile::tempfile()?);
//! fs::write(source.path().join("greeting"), "hello")?;
//!
//! let top = File::open(&source)?;
//! let written = create(&[Root::new(top.as_fd(), Path::new(""))], &archive, &CreateOptions::default())?;
//! let read = extract(Input::file(&archive)?, File::open(&copy)?.as_fd(), &ExtractOptions::default())?;
//!
//! assert_eq!(read.checksum, written.checksum);
//! assert_eq!(fs::read_to_string(copy.path().join("greeting"))?, "hello");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Both calls may be made in the forked child of a threaded program. They take no process-wide lock but the
//! allocator's, and join every thread that they start. A small tree starts none.

mod acl;
mod buffer;
mod codec;
mod create;
mod crew;
mod deflate;
mod entry;
mod error;
mod extract;
mod ids;
mod input;
mod options;
mod reader;
mod stat;
mod summary;
mod sys;
mod tar;
mod xattr;

pub use create::{Root, create};
pub use entry::{Entry, EntryKind};
pub use error::{Error, ErrorKind};
pub use extract::extract;
pub use ids::IdMap;
pub use input::Input;
pub use options::{Compression, CreateOptions, ExtractOptions, Limits, Progress};
pub use reader::Reader;
pub use summary::{Note, NoteKind, Summary};
