//! Loom models of the shipped source.
//!
//! This crate compiles the library's own files, unchanged, over a `sync` module that holds loom's
//! atomics. The fields keep their real widths: where a model needs a wrap, its clock jumps a turn.

#![allow(dead_code, unused_imports, reason = "the models use only a part of the library")]

#[path = "../src/arithmetic/mod.rs"]
mod arithmetic;
#[path = "../src/atomic/mod.rs"]
mod atomic;
#[path = "../src/clock/mod.rs"]
mod clock;
#[path = "../src/error/mod.rs"]
mod error;
#[path = "../src/limiter/mod.rs"]
mod limiter;
#[path = "../src/quota/mod.rs"]
mod quota;
mod sync;
#[path = "../src/waiting/mod.rs"]
mod waiting;

#[path = "../tests/model/exact.rs"]
mod exact;
mod race;
mod sequential;

mod exact_races;
mod slack_races;
