//! A broken promise, and how a check reports one.

use std::panic::{AssertUnwindSafe, catch_unwind};

#[derive(Debug)]
pub struct Fault {
    pub promise: &'static str,
    pub detail: String,
}

/// Ends the script with a [`Fault`] unless the condition holds. Unlike `assert!` it prints
/// nothing, since a script fails hundreds of times while it is shrunk.
macro_rules! ensure {
    ($condition:expr, $promise:literal, $($detail:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            let fault = $crate::fault::Fault { promise: $promise, detail: format!($($detail)+) };
            std::panic::resume_unwind(Box::new(fault));
        }
    };
}
pub(crate) use ensure;

pub fn catch<T>(run: impl FnOnce() -> T) -> Result<T, Fault> {
    catch_unwind(AssertUnwindSafe(run)).map_err(|payload| match payload.downcast() {
        Ok(fault) => *fault,
        Err(_) => Fault { promise: "no panic", detail: "its message is above".into() },
    })
}
