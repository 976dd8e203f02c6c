//! The oracle on the limiters that need no server, with the fuzzer's bytes making the script.

#![no_main]

#[path = "../../tests/oracle/books.rs"]
mod books;
#[cfg(feature = "calendar")]
#[path = "../../tests/oracle/calendar.rs"]
mod calendar;
#[path = "../../tests/oracle/check.rs"]
mod check;
#[path = "../../tests/oracle/fault.rs"]
mod fault;
#[path = "../../tests/oracle/fronts.rs"]
mod fronts;
#[path = "../../tests/oracle/judge.rs"]
mod judge;
#[path = "../../tests/oracle/limit.rs"]
mod limit;
#[path = "../../tests/oracle/line.rs"]
mod line;
#[path = "../../tests/oracle/local.rs"]
mod local;
#[path = "../../tests/oracle/quotas.rs"]
mod quotas;
#[path = "../../tests/oracle/replay.rs"]
mod replay;
#[path = "../../tests/oracle/run.rs"]
mod run;
#[path = "../../tests/oracle/script.rs"]
#[allow(dead_code, reason = "nothing here is on Redis")]
mod script;
#[path = "../../tests/oracle/subject.rs"]
mod subject;

use libfuzzer_sys::arbitrary::Unstructured;
use libfuzzer_sys::fuzz_target;
use script::{Choices, Front, Kind, Script};

impl Choices for Unstructured<'_> {
    fn below(&mut self, end: u64) -> u64 {
        self.int_in_range(0..=end - 1).expect("gives the least value once the bytes run out")
    }
}

fuzz_target!(|bytes: &[u8]| {
    let choices = &mut Unstructured::new(bytes);
    let kind = choices.pick(&[Kind::Single, Kind::Keyed, Kind::Plans]);
    let front =
        choices.pick(&[Front::Direct, Front::Trait, Front::RateLimitLayer, Front::WaitLayer]);
    let script = Script::choose(choices, kind, front, (bytes.len() / 10).min(80));
    if let Err(failure) = check::check(&script, &local::subject) {
        panic!("{}", check::report(script, failure, &local::subject));
    }
});
