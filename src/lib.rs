#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]
#![warn(missing_docs, missing_debug_implementations)]

mod arithmetic;
mod clock;
mod limiter;
mod quota;
mod shell;
mod sync;
mod throttle;

pub use arithmetic::{Denied, Reason};
#[cfg(feature = "tokio")]
pub use clock::TokioClock;
pub use clock::{Clock, DefaultClock, ManualClock, SystemClock};
pub use limiter::{LocalLimiter, RateLimiter, Reservation, try_acquire_all};
pub use quota::{Quota, QuotaError};
pub use throttle::Throttled;
#[cfg(feature = "tokio")]
pub use throttle::ThrottledStream;
