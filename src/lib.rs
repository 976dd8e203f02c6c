//! A lock-free rate limiter for hot paths: token bucket, pay-later, warm-up and leaky bucket, each
//! in one atomic word, with no timer thread.
//!
//! ```
//! use tickbucket::{Quota, RateLimiter};
//!
//! let limiter = RateLimiter::new(Quota::per_second(100).with_burst(20));
//! match limiter.try_acquire() {
//!     Ok(()) => println!("go"),
//!     Err(denied) => println!("retry after {:?}", denied.retry_after()),
//! }
//! ```
//!
//! A [`Quota`] says what is allowed, a [`RateLimiter`] enforces it, and a [`Denied`] says why not.
//! In any stretch of time `t`, under any interleaving, a token bucket releases at most
//! `burst + rate * t` permits. To let most grants skip the clock, it may be up to 100 µs late;
//! [`Quota::with_slack`] changes that.
//!
//! **[The manual](manual)** has a page for each job. Start with [quotas](manual::quotas), the
//! [recipes](manual::recipes), or [the move from Guava or governor](manual::migrating).
//!
//! # Which type
//!
//! | For | Use |
//! |---|---|
//! | one limit, with waiting and live changes | [`RateLimiter`] |
//! | a limit in each connection or flow, in 8 bytes, on your own time | [`Bucket`] or [`AtomicBucket`] |
//! | a limit for each user or address | [`KeyedLimiter`](manual::keyed) |
//! | several limits for each, such as 10 a second and 1,000 a day | [`PlanLimiter`](manual::plans), with a [`Plan`] |
//! | either of those, across machines | [`RedisLimiter` or `RedisPlanLimiter`](manual::redis) |
//! | code that runs on any of the five limiters, or on your own | the trait `Limiter` |
//! | a limit in front of axum or tonic | [`RateLimitLayer`](manual::http) |
//!
//! A check on a `RateLimiter` or an `AtomicBucket` is lock-free. The keyed limiters
//! [lock one shard of their keys](manual::keyed#what-is-locked).
//!
//! # Verbs
//!
//! | Verb | Waits | Takes |
//! |---|---|---|
//! | `try_acquire`, `try_acquire_n` | never | all or none |
//! | `acquire`, `acquire_n` | blocks the thread | all, when they are due |
//! | `acquire_async` | suspends the task | all, when they are due |
//! | `reserve` | leaves that to the caller | all, now |
//! | `…_within` | no longer than it is told | as above, or none |
//! | `charge` | never | all, into debt if need be |
//!
//! [Not every limiter has every verb](manual::quotas#which-limiter-has-which-verb). A verb means the
//! same on each limiter that has it, with these exceptions:
//!
//! - When a Redis server does not answer, a fallback does, and a call that fails may still have been charged.
//! - What a key keeps when its quota changes
//!   [differs by limiter](manual::plans#other-ways-to-change-a-quota).
//!
//! A quota that [counts calls](manual::billing#calls-beside-cost) is charged 1 for a request of any
//! cost, and `charge` and `refund` leave it alone.
//!
//! # Features
//!
//! None is on by default. On a target with no operating system the crate is `no_std`, and has the
//! quotas and the bare buckets. A target with no 64-bit atomics has [`Bucket`], but no limiters.
//!
//! | Feature | Adds |
//! |---|---|
//! | `serde` | `Serialize` and `Deserialize` for [`Quota`] and [`Plan`], as their text, and for `Usage` |
//! | `async` | `acquire_async`, `acquire_all_async`, `ThrottledStream` and the trait `Limiter`, on any executor |
//! | `tokio` | `TokioClock`, which sleeps on tokio's timer, and async I/O for [`Throttled`]. Turns on `async`. |
//! | `keyed` | `KeyedLimiter` and `PlanLimiter` |
//! | `calendar` | fixed windows of a month or a year, from a date and in a time zone |
//! | `tower` | the `tower` module: middleware for axum and others. Turns on `keyed` and `tokio`. |
//! | `tonic` | `tower`, with tonic's peer addresses |
//! | `redis` | the `redis` module: quotas and plans across machines. Turns on `keyed` and `tokio`. |

#![cfg_attr(docsrs, feature(doc_cfg))]
#![cfg_attr(target_os = "none", no_std)]
#![forbid(unsafe_code)]
#![warn(missing_docs, missing_debug_implementations)]

// A target that has only the bare buckets leaves the limiters' share of these modules unused.
#[cfg_attr(any(target_os = "none", not(target_has_atomic = "64")), expect(unused))]
mod arithmetic;
mod bucket;
#[cfg_attr(any(target_os = "none", not(target_has_atomic = "64")), expect(unused))]
mod error;
#[cfg_attr(any(target_os = "none", not(target_has_atomic = "64")), expect(unused))]
mod quota;
#[cfg(target_has_atomic = "64")]
mod sync;
#[cfg_attr(any(target_os = "none", not(target_has_atomic = "64")), expect(unused))]
mod units;

#[cfg(target_has_atomic = "64")]
pub use bucket::AtomicBucket;
pub use bucket::{Bucket, PreparedQuota};
pub use error::{Denied, Reason};
pub use quota::{Quota, QuotaError};
pub use units::Timestamp;

// These need the standard library.
#[cfg(not(target_os = "none"))]
mod plan;
#[cfg(feature = "serde")]
mod serde;

#[cfg(not(target_os = "none"))]
pub use plan::Plan;

#[cfg(all(not(target_has_atomic = "64"), any(feature = "async", feature = "keyed")))]
compile_error!(
    "this target has no 64-bit atomics, and so no limiters: of tickbucket's features, only `serde` and `calendar` work here"
);

// The rest needs 64-bit atomics too.
#[cfg(feature = "keyed")]
mod account;
#[cfg(feature = "async")]
mod any_limiter;
#[cfg(all(not(target_os = "none"), target_has_atomic = "64"))]
mod atomic;
#[cfg(all(not(target_os = "none"), target_has_atomic = "64"))]
mod clock;
#[cfg(all(not(target_os = "none"), target_has_atomic = "64"))]
mod demand;
#[cfg(feature = "keyed")]
mod keyed;
#[cfg(all(not(target_os = "none"), target_has_atomic = "64"))]
mod limiter;
#[cfg(all(not(target_os = "none"), target_has_atomic = "64"))]
mod queue;
// Declared here, since the loom models compile `queue` with locks that work only inside a model.
#[cfg(all(test, feature = "async"))]
#[path = "queue/tests.rs"]
mod queue_tests;
#[cfg(feature = "redis")]
pub mod redis;
#[cfg(all(not(target_os = "none"), target_has_atomic = "64"))]
mod throttle;
#[cfg(feature = "tower")]
pub mod tower;

#[cfg(feature = "async")]
pub use any_limiter::{Global, Limiter};
#[cfg(feature = "tokio")]
pub use clock::TokioClock;
#[cfg(all(not(target_os = "none"), target_has_atomic = "64"))]
pub use clock::{Clock, DefaultClock, ManualClock, SystemClock};
#[cfg(any(feature = "redis", feature = "tower"))]
pub use error::SetupError;
#[cfg(all(not(target_os = "none"), target_has_atomic = "64"))]
pub use limiter::Reservation;
#[cfg(all(not(target_os = "none"), target_has_atomic = "64"))]
pub use limiter::{LocalLimiter, RateLimiter, try_acquire_all};
#[cfg(feature = "async")]
pub use limiter::{acquire_all_async, acquire_all_async_with};
#[cfg(any(feature = "async", feature = "keyed"))]
pub use plan::{Balance, Receipt};
#[cfg(feature = "async")]
pub use queue::WaitOptions;
#[cfg(all(not(target_os = "none"), target_has_atomic = "64"))]
pub use throttle::Throttled;
#[cfg(feature = "async")]
pub use throttle::ThrottledStream;
#[cfg(feature = "keyed")]
pub use {
    account::Usage,
    keyed::{KeyedLimiter, PlanLimiter},
};

// Its code needs crates that only the `tests` member has, so it is tested there.
#[cfg(all(doc, not(doctest)))]
pub mod manual;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
mod readme {}
