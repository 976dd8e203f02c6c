//! The trials against the exact model, with the fuzzer's bytes making the choices.

#![no_main]

#[path = "../../tests/model/bare.rs"]
mod bare;
#[path = "../../tests/model/exact.rs"]
mod exact;
#[path = "../../tests/model/settings.rs"]
mod settings;
#[path = "../../tests/model/trial.rs"]
mod trial;

use libfuzzer_sys::arbitrary::Unstructured;
use libfuzzer_sys::fuzz_target;

impl settings::Choices for Unstructured<'_> {
    fn below(&mut self, end: u64) -> u64 {
        self.int_in_range(0..=end - 1).expect("gives the least value once the bytes run out")
    }
}

fuzz_target!(|bytes: &[u8]| {
    let mut choices = Unstructured::new(bytes);
    let calls = (bytes.len() / 5).min(60);
    match settings::Choices::below(&mut choices, 5) {
        0 | 1 => _ = bare::run(&mut choices, calls),
        kind => _ = trial::run(&mut choices, kind == 4, calls),
    }
});
