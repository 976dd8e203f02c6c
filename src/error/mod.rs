//! What a call returns when it fails. A quota's own error stands beside `Quota`.

mod denied;
#[cfg(any(feature = "redis", feature = "tower"))]
mod setup;

pub use denied::{Denied, Reason};
#[cfg(any(feature = "redis", feature = "tower"))]
pub use setup::SetupError;
