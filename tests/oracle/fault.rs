//! How a check reports a broken promise, and how often each check has run.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

#[derive(Debug)]
pub struct Fault {
    pub promise: &'static str,
    pub detail: String,
}

/// Ends the script with a [`Fault`] unless the condition holds. Unlike `assert!` it prints
/// nothing, since a script fails hundreds of times while it is shrunk.
///
/// With `unless`, the check is left out where that excuse holds.
macro_rules! ensure {
    (unless $excuse:expr, $condition:expr, $promise:literal, $($detail:tt)+) => {
        if $excuse {
            $crate::fault::excuse($promise);
        } else {
            ensure!($condition, $promise, $($detail)+);
        }
    };
    ($condition:expr, $promise:literal, $($detail:tt)+) => {
        let holds: bool = $condition;
        $crate::fault::count($promise);
        if !holds && $crate::fault::ONLY_PROMISE.get().is_none_or(|only| only == $promise) {
            let fault = $crate::fault::Fault { promise: $promise, detail: format!($($detail)+) };
            std::panic::resume_unwind(Box::new(fault));
        }
    };
}
pub(crate) use ensure;

/// How often a promise was checked, and how often its check was left out.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub ran: u64,
    pub excused: u64,
}

thread_local! {
    pub static TALLIES: RefCell<BTreeMap<&'static str, Tally>> = RefCell::default();
    /// If this is set, no other promise ends a script. So one check can be tested alone.
    pub static ONLY_PROMISE: Cell<Option<&'static str>> = const { Cell::new(None) };
}

pub fn count(promise: &'static str) {
    TALLIES.with_borrow_mut(|tallies| tallies.entry(promise).or_default().ran += 1);
}

pub fn excuse(promise: &'static str) {
    TALLIES.with_borrow_mut(|tallies| tallies.entry(promise).or_default().excused += 1);
}

pub fn catch<T>(run: impl FnOnce() -> T) -> Result<T, Fault> {
    catch_unwind(AssertUnwindSafe(run)).map_err(|payload| match payload.downcast() {
        Ok(fault) => *fault,
        Err(_) => Fault { promise: "no panic", detail: "its message is above".into() },
    })
}
