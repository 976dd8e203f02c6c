#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]
#![warn(missing_docs, missing_debug_implementations)]

mod arithmetic;
mod clock;
#[cfg(feature = "keyed")]
mod keyed;
mod limiter;
mod quota;
#[cfg(feature = "redis")]
pub mod redis;
#[cfg(any(feature = "redis", feature = "tower"))]
mod setup;
mod shell;
mod sync;
mod throttle;
#[cfg(feature = "tower")]
pub mod tower;

pub use arithmetic::{Denied, Reason};
#[cfg(feature = "tokio")]
pub use clock::TokioClock;
pub use clock::{Clock, DefaultClock, ManualClock, SystemClock};
#[cfg(feature = "keyed")]
pub use keyed::KeyedLimiter;
pub use limiter::{LocalLimiter, RateLimiter, Reservation, try_acquire_all};
pub use quota::{Quota, QuotaError};
#[cfg(any(feature = "redis", feature = "tower"))]
pub use setup::SetupError;
pub use throttle::Throttled;
#[cfg(feature = "tokio")]
pub use throttle::ThrottledStream;
