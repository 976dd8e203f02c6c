//! Loom models of the shipped source.
//!
//! This crate compiles the library's own files, unchanged, over a `sync` module that holds loom's
//! atomics and locks. The fields keep their real widths: where a model needs one to wrap, its clock
//! jumps that far.

#![allow(dead_code, unused_imports, reason = "the models use only a part of the library")]

#[cfg(feature = "keyed")]
#[path = "../src/account/mod.rs"]
mod account;
#[path = "../src/arithmetic/mod.rs"]
mod arithmetic;
#[path = "../src/atomic/mod.rs"]
mod atomic;
#[path = "../src/bucket/mod.rs"]
mod bucket;
#[path = "../src/clock/mod.rs"]
mod clock;
#[path = "../src/demand/mod.rs"]
mod demand;
#[path = "../src/error/mod.rs"]
mod error;
#[cfg(feature = "keyed")]
#[path = "../src/keyed/mod.rs"]
mod keyed;
#[path = "../src/limiter/mod.rs"]
mod limiter;
#[path = "../src/plan/mod.rs"]
mod plan;
#[path = "../src/queue/mod.rs"]
mod queue;
#[path = "../src/quota/mod.rs"]
mod quota;
mod sync;
#[path = "../src/units/mod.rs"]
mod units;

#[path = "../tests/model/exact.rs"]
mod exact;
mod loom_clock;
mod race;
mod sequential;
#[cfg(feature = "async")]
mod task;

mod bare_races;
mod blocking_races;
#[cfg(feature = "async")]
mod claim_races;
mod exact_races;
#[cfg(feature = "keyed")]
mod flood_races;
#[cfg(all(feature = "async", feature = "keyed"))]
mod key_queue_races;
#[cfg(feature = "keyed")]
mod keyed_races;
mod pause_races;
#[cfg(feature = "async")]
mod queue_races;
mod slack_races;
