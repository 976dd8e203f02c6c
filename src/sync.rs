//! The primitives that the concurrent code is built on. The loom models put loom's in their place.

pub(crate) use std::sync::Mutex;
pub(crate) use std::sync::atomic::{AtomicU64, fence};
