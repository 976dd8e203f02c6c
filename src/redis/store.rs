//! What both limiters are made of: the server, the settings, and what this instance remembers.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
// Relaxed throughout: failures are only counted, serials need only differ, and the server checks a guess of its time.
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use percent_encoding::{AsciiSet, CONTROLS, percent_encode, utf8_percent_encode};

use super::fallback::StandIn;
use super::link::Link;
use super::memory::Memories;
use crate::clock::{Clock, TokioClock};
use crate::plan::Plan;
use crate::units::Timestamp;

const MAX_KEY_BYTES: usize = 1024;
/// Braces would choose a cluster's slot, and the percent sign must not be mistaken for an escape.
const ESCAPED_IN_KEY: &AsciiSet = &CONTROLS.add(b'{').add(b'}').add(b'%');
/// The first colon after the name must be the one that ends the name.
const ESCAPED_IN_NAME: &AsciiSet = &ESCAPED_IN_KEY.add(b':');

/// A limiter's settings. A call that is still under way when they change keeps its own.
#[derive(Clone)]
pub(super) struct Store {
    pub(super) instance: Arc<Instance>,
    /// At most a century.
    pub(super) deadline: Duration,
    pub(super) batch_permits: u64,
    pub(super) batch_life: Duration,
    pub(super) stand_in: Arc<StandIn>,
}

pub(super) struct Instance {
    pub(super) link: Link,
    /// What every key's name on the server starts with.
    prefix: String,
    /// Names this instance in a mark. It is never zero.
    pub(super) number: u32,
    last_serial: AtomicU32,
    pub(super) clock: TokioClock,
    /// How far the server's time was ahead of `clock` at the last reply.
    server_lead_nanos: AtomicU64,
    pub(super) memories: Mutex<Memories>,
    pub(super) failures: AtomicU64,
    pub(super) last_failure: Mutex<Option<String>>,
}

/// A key and the caller's plan. It has the verbs.
#[derive(Clone)]
pub(crate) struct Key {
    pub(super) store: Arc<Store>,
    /// Its name on the server, or nothing if the key is too long.
    pub(super) name: String,
    pub(super) plan: Plan,
}

impl Store {
    pub(super) fn new(link: Link, name: &str) -> Arc<Self> {
        let random = RandomState::new().hash_one(name);
        let unix_time = Timestamp::from(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        let instance = Arc::new(Instance {
            link,
            prefix: format!("tickbucket:{}:", utf8_percent_encode(name, ESCAPED_IN_NAME)),
            number: (random >> 32) as u32 | 1,
            last_serial: AtomicU32::new(random as u32),
            clock: TokioClock::new(),
            server_lead_nanos: AtomicU64::new(unix_time.as_nanos()),
            memories: Mutex::default(),
            failures: AtomicU64::new(0),
            last_failure: Mutex::default(),
        });
        let (deadline, batch_life) = (Duration::from_millis(500), Duration::ZERO);
        Arc::new(Self {
            instance,
            deadline,
            batch_permits: 0,
            batch_life,
            stand_in: Arc::default(),
        })
    }

    pub(super) fn key(self: &Arc<Self>, key: &[u8], plan: &Plan) -> Key {
        let mut name = String::new();
        if key.len() <= MAX_KEY_BYTES {
            name.reserve(self.instance.prefix.len() + key.len());
            name.push_str(&self.instance.prefix);
            name.extend(percent_encode(key, ESCAPED_IN_KEY));
        }
        Key { store: Arc::clone(self), name, plan: plan.clone() }
    }

    /// Adds the fields that both limiters show in `Debug`. The URL is left out, since it may hold a password.
    pub(super) fn describe(&self, form: &mut fmt::DebugStruct<'_, '_>) -> fmt::Result {
        form.field("prefix", &self.instance.prefix).field("deadline", &self.deadline);
        form.field("failures", &self.instance.failures).finish_non_exhaustive()
    }
}

impl Instance {
    /// The odd step goes through every number before it repeats one.
    pub(super) fn new_serial(&self) -> u32 {
        self.last_serial.fetch_add(0x9e37_79b9, Relaxed).max(1)
    }

    /// A guess, which is this machine's wall time until the server has replied.
    pub(super) fn server_time(&self) -> Timestamp {
        let lead_nanos = self.server_lead_nanos.load(Relaxed);
        Timestamp::from_nanos(self.clock.now().as_nanos().wrapping_add(lead_nanos))
    }

    pub(super) fn set_server_time(&self, time: Timestamp) {
        let lead_nanos = time.as_nanos().wrapping_sub(self.clock.now().as_nanos());
        self.server_lead_nanos.store(lead_nanos, Relaxed);
    }
}
