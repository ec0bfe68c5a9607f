//! Extracting an archive.
//!
//! Each worker decodes a chunk, waits for its turn to parse it, and then creates and fills that chunk's files while the
//! next worker parses. Directories, links and special files are made during the turn, so their order is the archive's.
//!
//! Nothing is ever removed or opened for writing unless it was just created, and every name is looked up alone, in a
//! directory descriptor, without following symlinks. That is what keeps an archive inside its destination.

mod files;
mod metadata;
mod select;
mod special;
mod tree;
mod unpack;

use crate::codec::{Decoder, Splitter};
use crate::crew::{Crew, lock};
use crate::error::{Error, Result};
use crate::summary::Notes;
use crate::tar::Parser;
use crate::{ExtractOptions, Input, Summary};
use files::Batch;
use std::os::fd::BorrowedFd;
use std::sync::Mutex;
use unpack::Unpacker;

/// What all workers share.
struct Context<'a> {
    options: &'a ExtractOptions,
    notes: Notes,
}

#[derive(Default)]
struct Turns {
    /// The chunk to parse next.
    next: u64,
    /// How many parsed chunks still have files to write.
    writing: usize,
    checksum: crc32fast::Hasher,
}

#[derive(Default)]
struct Worker {
    decoder: Decoder,
    batch: Batch,
}

/// Extracts an archive into the directory `into`, which may be `O_PATH`.
///
/// Directories that are already there are entered; any other name that is taken is an error. The member `./` sets the
/// metadata of `into`. What was extracted before an error stays, and must not be trusted.
pub fn extract(input: Input, into: BorrowedFd, options: &ExtractOptions) -> std::result::Result<Summary, Error> {
    let context = Context { options, notes: Notes::default() };
    let mut unpacker = Unpacker::new(into, &context)?;
    let checksum = unpack_all(input, &mut unpacker, &context, options.progress.as_ref())?;
    if unpacker.needs_second_pass() {
        unpack_all(input, &mut unpacker, &context, None)?;
    }
    let (entries, bytes) = unpacker.finish()?;
    let notes = context.notes.to_vec();
    Ok(Summary { entries, bytes, archive_bytes: input.len(), checksum, notes, ..Summary::default() })
}

/// Reads the whole archive, and returns its checksum.
fn unpack_all(
    input: Input,
    unpacker: &mut Unpacker,
    context: &Context,
    progress: Option<&crate::Progress>,
) -> Result<u32> {
    let splitter = Mutex::new(Splitter::new(input));
    let serial = Mutex::new((Parser::new(&context.options.limits), unpacker));
    let crew = Crew::<Turns>::default();
    crew.run(context.options.jobs, |Worker { decoder, batch }| {
        let Some(piece) = lock(&splitter).next(decoder)? else { return Ok(false) };
        let checksum = decoder.decode(&piece)?;
        let chunk = decoder.chunk();

        crew.wait_until(|turns| turns.next == piece.index)?.checksum.combine(&checksum);
        {
            let (parser, unpacker) = &mut *lock(&serial);
            let earlier_files_exist = || crew.wait_until(|turns| turns.writing == 0).map(drop);
            let mut at = 0;
            while let Some(event) = parser.next(chunk, &mut at)? {
                unpacker.handle(event, parser.has_data(), batch, chunk, earlier_files_exist)?;
                if batch.open_files() >= crew.files_per_chunk() && unpacker.is_between_files() {
                    batch.run(chunk, context)?;
                }
            }
            unpacker.end_chunk(batch)?;
        }
        crew.update(|turns| (turns.next, turns.writing) = (turns.next + 1, turns.writing + 1));

        batch.run(chunk, context)?;
        crew.update(|turns| turns.writing -= 1);
        if let Some(progress) = progress {
            progress.advance(piece.archive_bytes);
        }
        Ok(true)
    })?;
    lock(&serial).0.finish()?;
    Ok(crew.update(|turns| turns.checksum.clone().finalize()))
}
