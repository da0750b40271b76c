//! Runs `fabricci::fuzzing::greeting` under libFuzzer.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| fabricci::fuzzing::greeting(input));
