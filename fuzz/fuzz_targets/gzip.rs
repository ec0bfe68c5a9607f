//! Our framing, decoder and encoders, against zlib-rs and zstd. The first byte chooses what the rest is.
#![no_main]

// The deflate code is private to its crate, and needs only these two modules.
#[allow(unused)]
#[path = "../../crates/archive/src/buffer.rs"]
mod buffer;
#[allow(unused)]
#[path = "../../crates/archive/src/deflate/mod.rs"]
mod deflate;
mod support;
mod sys {
    pub fn with_bit_instructions<T>(work: impl FnOnce() -> T) -> T {
        work()
    }
}

use std::io::Read;

use buffer::Buffer;
use mountsnap_archive::{Input, Limits, Reader};
use support::{BLOCK, in_memory, seal};

const MOST_CONTENT: usize = 8 << 20;
/// Within a member, libdeflate and zstd's one-shot call accept a little more than their streaming peers.
const TOLERATED: [&str; 3] = ["corrupt deflate stream", "too much memory", "corruption detected"];

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((choice, rest)) = input.split_first() else { return };
    match choice % 8 {
        0 => read_members(rest, Format::Gzip),
        1 => read_members(rest, Format::Zstd),
        2 => round_trip(rest),
        3 => round_trip(&expand(rest)),
        _ => decode_damaged_lanes(rest),
    }
});

#[derive(Clone, Copy)]
enum Format {
    Gzip,
    Zstd,
}

impl Format {
    fn member(self, content: &[u8]) -> Vec<u8> {
        match self {
            Self::Gzip => {
                let mut body = Buffer::default();
                deflate::store(content, &mut body);
                gzip_member(&body, &[], content)
            }
            Self::Zstd => zstd_member(&zstd::bulk::compress(content, 1).unwrap(), content),
        }
    }

    /// What another program makes of an archive, and its complaint.
    fn decompress(self, archive: &[u8]) -> (Vec<u8>, Option<String>) {
        match self {
            Self::Gzip => drain(flate2::bufread::MultiGzDecoder::new(archive)),
            Self::Zstd => drain(zstd::Decoder::with_buffer(archive).unwrap()),
        }
    }
}

fn drain(decoder: impl Read) -> (Vec<u8>, Option<String>) {
    let mut content = Vec::new();
    let complaint = decoder.take(1 << 24).read_to_end(&mut content).err();
    (content, complaint.map(|error| error.to_string()))
}

fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn gzip_member(body: &[u8], lanes: &[u32], content: &[u8]) -> Vec<u8> {
    let field = 4 + 4 * lanes.len() as u8;
    let header = [0x1f, 0x8b, 8, 4, 0, 0, 0, 0, 0, 3, field + 4, 0, b'M', b'S', field, 0];
    let size = (header.len() + usize::from(field) + body.len() + 8) as u32;
    let trailer = words(&[crc32fast::hash(content), content.len() as u32]);
    [&header[..], &words(&[size]), &words(lanes), body, &trailer].concat()
}

fn zstd_member(body: &[u8], content: &[u8]) -> Vec<u8> {
    let sizes = words(&[24 + body.len() as u32, crc32fast::hash(content), content.len() as u32]);
    [b"\x5d\x2a\x4d\x18\x10\0\0\0MSNP", &sizes[..], body].concat()
}

/// Each part of `input` is a kind, a length of two bytes and a body. Most kinds get the right sizes and checksums.
fn members(mut input: &[u8]) -> Vec<u8> {
    let mut archive = Vec::new();
    while let Some(([kind, len @ ..], rest)) = input.split_first_chunk::<3>() {
        let body;
        (body, input) = rest.split_at(rest.len().min(u16::from_le_bytes(*len).into()));
        archive.extend(match kind % 4 {
            0 => body.to_vec(),
            1 => gzip_member(body, &[], &drain(flate2::bufread::DeflateDecoder::new(body)).0),
            2 => zstd_member(body, &Format::Zstd.decompress(body).0),
            _ => {
                let mut block = Buffer::default();
                let lanes = deflate::encode_lanes(body, &mut block);
                gzip_member(&block, &lanes, body)
            }
        });
    }
    archive
}

/// After the header of a file that never ends, the reader hands out whatever the members hold.
fn read_members(input: &[u8], format: Format) {
    let mut header = [0; BLOCK];
    header[0] = b'f';
    header[124..135].fill(b'7');
    seal(&mut header);
    // These show that every member was accepted. They depend on the input, so that it cannot hold them.
    let last_words = format!("the end of {:08x}", crc32fast::hash(input)).into_bytes();
    let archive = [format.member(&header), members(input), format.member(&last_words)].concat();
    let file = in_memory(&archive);
    let mut reader = Reader::new(Input::file(&file).unwrap(), &Limits::default());
    reader.next_entry().unwrap().unwrap();
    let mut content = header.to_vec();
    while let Ok(Some((_, data))) = reader.next_data() {
        content.extend_from_slice(data);
        if content.len() > MOST_CONTENT {
            return;
        }
    }
    if content.ends_with(&last_words) {
        match format.decompress(&archive) {
            (expected, None) => assert!(content == expected, "the content differs"),
            (_, Some(complaint)) => assert!(TOLERATED.iter().any(|known| complaint.contains(known)), "{complaint}"),
        }
    }
}

/// The content of `stream`, if it is all one deflate stream.
fn inflate(stream: &[u8], limit: usize) -> Option<Vec<u8>> {
    let (mut inflater, mut content) = (flate2::Decompress::new(false), Vec::with_capacity(limit + 1));
    let status = inflater.decompress_vec(stream, &mut content, flate2::FlushDecompress::Finish).ok()?;
    (status == flate2::Status::StreamEnd && inflater.total_in() == stream.len() as u64).then_some(content)
}

fn round_trip(content: &[u8]) {
    if content.is_empty() {
        return;
    }
    deflate::choose_method(content);
    let mut streams: [Buffer; 4] = Default::default();
    let lanes = deflate::encode_lanes(content, &mut streams[0]);
    deflate::store(content, &mut streams[1]);
    // A worker uses one matcher for many chunks.
    let mut matcher = deflate::Matcher::default();
    matcher.compress(content, true, &mut streams[2]);
    matcher.compress(content, false, &mut streams[3]);
    for (index, stream) in streams.iter().enumerate() {
        assert!(inflate(stream, content.len()).as_deref() == Some(content), "stream {index} differs");
    }
    let mut decoded = vec![0; content.len()];
    assert!(deflate::decode_lanes(&streams[0], lanes, &mut decoded).is_some() && decoded == content);
}

/// Long content from a short input: every four bytes ask for a run of noise, of skewed bytes or of a repeat.
fn expand(input: &[u8]) -> Vec<u8> {
    let mut content = vec![0];
    for &[kind, len, low, high] in input.as_chunks().0.iter().take(8) {
        let mut state = u64::from(u16::from_le_bytes([low, high]));
        let distance = (state as usize + 1).min(content.len());
        for _ in 0..usize::from(len) << (kind / 4 % 8) {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            content.push(match kind % 4 {
                0 => (state >> 56) as u8,
                1 => state.leading_zeros() as u8,
                _ => content[content.len() - distance],
            });
        }
    }
    content
}

/// Chance never finds a complete Huffman code, so the input is some changes and the content whose block they are made to.
fn decode_damaged_lanes(input: &[u8]) {
    let Some((count, rest)) = input.split_first() else { return };
    let Some((changes, content)) = rest.split_at_checked(4 * usize::from(count % 8)) else { return };
    let mut block = Buffer::default();
    let mut lanes = deflate::encode_lanes(content, &mut block);
    let (mut block, mut len) = (block.to_vec(), content.len());
    for &[kind, value, low, high] in changes.as_chunks().0 {
        let (place, step) = (usize::from(u16::from_le_bytes([low, high])), value as i8);
        let (at, other) = (place % block.len(), usize::from(value) % block.len());
        match kind % 7 {
            0 => block[at] ^= value,
            1 => block.swap(at, other),
            2 => block.truncate(at + 1),
            3 => block.insert(at + 1, value),
            4 => lanes[place % 3] = lanes[place % 3].wrapping_add_signed(step.into()),
            5 => lanes[usize::from(value) % 3] = (place as u32).rotate_right(value.into()),
            _ => len = len.saturating_add_signed(step.into()),
        }
    }
    let mut decoded = vec![0; len];
    if deflate::decode_lanes(&block, lanes, &mut decoded).is_some() {
        assert_eq!(inflate(&block, len), Some(decoded));
    }
}
