//! Atomics and locks. The loom models put their own in the place of this module.

#[cfg(not(target_os = "none"))]
mod locks;

pub(crate) use core::sync::atomic::AtomicU64;
#[cfg(not(target_os = "none"))]
pub(crate) use core::sync::atomic::fence;
#[cfg(not(target_os = "none"))]
pub(crate) use locks::*;
