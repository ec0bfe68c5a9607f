//! Our encoders and decoder against an independent inflater.

use super::*;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// The content of `stream`, if it is all one valid deflate stream of at most `limit` bytes.
fn inflate(stream: &[u8], limit: usize) -> Option<Vec<u8>> {
    let (mut inflater, mut out) = (flate2::Decompress::new(false), Vec::with_capacity(limit + 1));
    let status = inflater.decompress_vec(stream, &mut out, flate2::FlushDecompress::Finish).ok()?;
    (status == flate2::Status::StreamEnd && inflater.total_in() == stream.len() as u64).then_some(out)
}

/// Runs of noise, of skewed bytes, of one byte and of repeats from near and far.
fn data(longest_run: usize) -> impl Strategy<Value = Vec<u8>> {
    let run = (0..5, prop_oneof![1..20usize, 250..270usize, 1..longest_run], any::<u64>());
    vec(run, 1..12).prop_map(|runs| {
        let mut data = vec![0];
        for (kind, len, mut state) in runs {
            let distance = [1 + state as usize % 40_000, 32_768, 32_769, 7][(state >> 62) as usize].min(data.len());
            for _ in 0..len {
                state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                data.push(match kind {
                    0 => (state >> 56) as u8,
                    1 => state.leading_zeros() as u8,
                    2 => b'a' + (state >> 61) as u8,
                    3 => distance as u8,
                    _ => data[data.len() - distance],
                });
            }
        }
        data
    })
}

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn every_encoder_writes_deflate(data in prop_oneof![data(30), data(140_000)], is_text: bool) {
        let mut streams: [Buffer; 3] = Default::default();
        store(&data, &mut streams[0]);
        Matcher::default().compress(&data, is_text, &mut streams[1]);
        let lanes = encode_lanes(&data, &mut streams[2]);
        for stream in &streams {
            prop_assert!(inflate(stream, data.len()).as_ref() == Some(&data));
        }
        let mut decoded = vec![0; data.len()];
        prop_assert!(decode_lanes(&streams[2], lanes, &mut decoded).is_some() && decoded == data);
    }
}

proptest! {
    #![proptest_config(seeded(10_000))]

    #[test]
    fn corrupt_lanes_are_refused_or_decode_as_any_inflater_would(data in data(300), how in 0..5, place: u32) {
        let mut stream = Buffer::default();
        let mut lanes = encode_lanes(&data, &mut stream);
        let (mut stream, mut decoded, at) = (stream.to_vec(), vec![0; data.len()], place as usize);
        let len = stream.len();
        match how {
            0 => stream[at / 8 % len] ^= 1 << (at % 8),
            1 => stream.truncate(at % len),
            2 => lanes[at % 3] = lanes[at % 3] + place % 32 - 16,
            3 => lanes[at % 3] = place,
            _ => decoded.resize(at % (2 * data.len()), 0),
        }
        if decode_lanes(&stream, lanes, &mut decoded).is_some() {
            prop_assert_eq!(inflate(&stream, decoded.len()), Some(decoded));
        }
    }
}
