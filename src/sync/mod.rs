//! Atomics and locks. The loom models put their own in the place of this module.

#[cfg(not(target_os = "none"))]
mod locks;

#[cfg(target_has_atomic = "64")]
pub(crate) use core::sync::atomic::{AtomicU64, fence};
#[cfg(not(target_os = "none"))]
pub(crate) use locks::*;
