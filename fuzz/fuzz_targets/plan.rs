#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    mountsnap_core::fuzzing::plan(input);
});
