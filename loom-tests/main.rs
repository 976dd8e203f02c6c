//! Loom models of the shipped source.
//!
//! This crate compiles the library's own files, unchanged, over a `sync` module that holds loom's
//! atomics. The fields keep their real widths: where a model needs a wrap, its clock jumps a turn.

#![allow(dead_code, unused_imports, reason = "the models use only a part of the library")]

#[path = "../src/arithmetic/mod.rs"]
mod arithmetic;
#[path = "../src/clock/mod.rs"]
mod clock;
#[path = "../src/limiter/mod.rs"]
mod limiter;
#[path = "../src/lock.rs"]
mod lock;
#[path = "../src/quota/mod.rs"]
mod quota;
#[path = "../src/shell/mod.rs"]
mod shell;
mod sync;

#[path = "../tests/model/exact.rs"]
mod exact;
mod race;
mod sequential;

mod exact_races;
mod slack_races;
