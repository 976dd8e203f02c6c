//! The text of `RateLimit-Policy`, which is written once for each plan and then read with no lock.
//!
//! A *header policy* is a plan, or a limiter's one quota, as the headers describe it. For a layer named
//! `api`, the plan `10/s; 1000/day` has the field `"api-1";q=10;w=1, "api-2";q=1000;w=86400`.

use std::iter;
use std::ops::Deref;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arc_swap::{ArcSwap, Guard};
use http::HeaderValue;

use super::structured::{self, whole_seconds};
use crate::arithmetic::Version;
use crate::error::SetupError;
use crate::quota::Quota;

const MAX_NAME_BYTES: usize = 64;
/// If more plans than this are in use at once, their fields are written again and again. That costs time,
/// and changes no answer.
const MAX_KEPT_POLICIES: usize = 32;
/// How many fields a process keeps for good, however often its quotas change. See [`made_static`].
const MAX_STATIC_FIELDS: usize = 256;

/// One layer's name, and the header policies of its most recent plans.
#[derive(Debug)]
pub struct HeaderPolicies {
    pub(super) name: Box<str>,
    /// The newest first.
    kept: ArcSwap<Vec<Arc<HeaderPolicy>>>,
}

#[derive(Debug)]
pub struct HeaderPolicy {
    version: Option<Version>,
    pub(super) quotas: Box<[Quota]>,
    /// Each quota's name, in quotes. An unlimited quota is left out of the headers, and has no name.
    pub(super) item_names: Box<[Option<String>]>,
    /// The value of `RateLimit-Policy`. `None` if every quota is unlimited.
    pub(super) field: Option<HeaderValue>,
}

/// A borrowed [`HeaderPolicy`]. Drop it before any `await`, since a thread has few cheap `ArcSwap` guards.
#[derive(Debug)]
pub struct HeaderPolicyRef {
    kept: Guard<Arc<Vec<Arc<HeaderPolicy>>>>,
    index: usize,
}

impl HeaderPolicies {
    pub(super) fn named(name: &str) -> Result<Self, SetupError> {
        let name = name.trim();
        if !(1..=MAX_NAME_BYTES).contains(&name.len())
            || !name.bytes().all(|byte| matches!(byte, b' '..=b'~'))
        {
            return Err(SetupError::new(format!(
                "a policy's name must be 1 to {MAX_NAME_BYTES} printable ASCII characters"
            )));
        }
        Ok(Self { name: name.into(), ..Self::default() })
    }

    /// The policy of a limiter whose quota is at `version`. `quota` is called only for a new version.
    /// If the quota changes just then, the old version is described by the new quota. That is harmless,
    /// since later requests come with the new version.
    #[inline]
    pub(super) fn of_version(
        &self,
        version: Version,
        quota: impl FnOnce() -> Quota,
    ) -> HeaderPolicyRef {
        self.find(|policy| policy.version == Some(version))
            .unwrap_or_else(|| self.keep(Some(version), &[quota()]))
    }

    #[inline]
    pub(super) fn of_quotas(&self, quotas: &[Quota]) -> HeaderPolicyRef {
        self.find(|policy| *policy.quotas == *quotas).unwrap_or_else(|| self.keep(None, quotas))
    }

    #[inline]
    fn find(&self, is_wanted: impl Fn(&HeaderPolicy) -> bool) -> Option<HeaderPolicyRef> {
        let kept = self.kept.load();
        let index = kept.iter().position(|policy| is_wanted(policy))?;
        Some(HeaderPolicyRef { kept, index })
    }

    /// Adds a policy. If two threads add at once, one policy may be lost, and is then made again when needed.
    #[cold]
    fn keep(&self, version: Option<Version>, quotas: &[Quota]) -> HeaderPolicyRef {
        let (new, older) =
            (Arc::new(HeaderPolicy::new(&self.name, version, quotas)), self.kept.load());
        let kept: Arc<Vec<_>> = Arc::new(
            iter::once(new).chain(older.iter().cloned()).take(MAX_KEPT_POLICIES).collect(),
        );
        self.kept.store(Arc::clone(&kept));
        HeaderPolicyRef { kept: Guard::from_inner(kept), index: 0 }
    }
}

impl Default for HeaderPolicies {
    fn default() -> Self {
        Self { name: "default".into(), kept: ArcSwap::default() }
    }
}

impl Deref for HeaderPolicyRef {
    type Target = HeaderPolicy;

    #[inline]
    fn deref(&self) -> &HeaderPolicy {
        &self.kept[self.index]
    }
}

impl HeaderPolicy {
    fn new(name: &str, version: Option<Version>, quotas: &[Quota]) -> Self {
        let item_name = |(number, quota): (usize, &Quota)| match quotas.len() {
            _ if quota.is_unlimited() => None,
            1 => Some(structured::quoted(name)),
            _ => Some(structured::quoted(&format!("{name}-{number}"))),
        };
        let item_names: Box<[_]> = (1..).zip(quotas).map(item_name).collect();
        let mut list = structured::List::default();
        for (name, quota) in item_names.iter().zip(quotas) {
            let Some(name) = name else { continue };
            let (permits, window_seconds) = whole_rate(quota);
            list.item(name).parameter(b'q', permits.into());
            // Calendar months and years have no one length.
            if quota.period().is_some() {
                list.parameter(b'w', window_seconds.into());
            }
        }
        Self { version, quotas: quotas.into(), item_names, field: list.finish().map(made_static) }
    }
}

/// Moves the field's text into static memory, if there is room. Every response gets a clone of the field,
/// and a static value has no count of references for threads to contend over.
fn made_static(field: HeaderValue) -> HeaderValue {
    static FIELDS: [OnceLock<Box<str>>; MAX_STATIC_FIELDS] =
        [const { OnceLock::new() }; MAX_STATIC_FIELDS];
    let Ok(text) = field.to_str() else { return field };
    let mut kept = FIELDS.iter().map(|field| &**field.get_or_init(|| text.into()));
    kept.find(|kept| *kept == text).map_or(field, HeaderValue::from_static)
}

/// The rate as whole permits in whole seconds, rounded down so that a client which keeps to it is not
/// refused. `40/min` is 40 in 60 s, `2.5/s` is 2 in 1 s, and `0.1/s` is 1 in 10 s.
fn whole_rate(quota: &Quota) -> (u64, u64) {
    let (permits, period): (f64, Duration) = match quota.as_at_most() {
        Some((permits, period)) => (permits as f64, period),
        None => (quota.permits.0, quota.period),
    };
    let interval_seconds = if quota.is_closed() { 0.0 } else { period.as_secs_f64() / permits };
    let window_seconds = whole_seconds(period).max(interval_seconds.ceil() as u64);
    // Keeps a whole number from rounding down through float error.
    let permits = (permits * (window_seconds as f64 / period.as_secs_f64())).next_up().next_up();
    (permits as u64, window_seconds)
}
