//! Getting a request both its permits and a ready inner service.
//!
//! A bill is borrowed mutably here, though nothing changes it. A shared borrow across an `await` would
//! require the bill's key to be `Sync`.

use std::future::poll_fn;
use std::mem;
use std::task::Poll;
use std::time::Duration;

use tower_service::Service;

use super::any_limiter::Bill;
use super::verdict::Verdict;

/// Takes the inner service that `poll_ready` was called on, and leaves a clone. Only the original is
/// known to be ready.
pub(super) fn take_ready<S: Clone>(inner: &mut S) -> S {
    let clone = inner.clone();
    mem::replace(inner, clone)
}

/// Waits up to `max_wait` for the bill's permits. `inner` is ready at the start, and is ready again
/// after a grant.
///
/// A service's readiness may be a place under a concurrency limit, which other keys need. So a request
/// drops the ready service while it waits for permits.
///
/// If `inner` is busy when the permits are granted, the request gives the permits back, waits for
/// `inner`, and starts over. Otherwise a stall of 5 s under `10/s` would end with 50 requests at once.
/// A request starts over only once, or two requests could hand one permit to and fro for ever.
pub(super) async fn admit<S: Service<Request> + Clone, Request>(
    bill: &mut dyn Bill,
    inner: &mut S,
    max_wait: Duration,
) -> Result<Verdict, S::Error> {
    if max_wait.is_zero() {
        return Ok(match bill.check() {
            Some(verdict) => verdict,
            None => bill.acquire(max_wait).await,
        });
    }
    let (mut waited, mut may_start_over) = (Duration::ZERO, true);
    loop {
        let mut verdict = bill.acquire(Duration::ZERO).await;
        let must_wait = verdict.needs_wait();
        if must_wait {
            drop(take_ready(inner));
            verdict = bill.acquire(max_wait.saturating_sub(waited)).await;
        }
        let Ok(wait) = verdict.answer else { return Ok(verdict) };
        waited = waited.saturating_add(wait);
        verdict.answer = Ok(waited);
        if !must_wait || poll_fn(|context| Poll::Ready(inner.poll_ready(context))).await?.is_ready()
        {
            return Ok(verdict);
        }
        let starts_over = mem::take(&mut may_start_over);
        if starts_over {
            bill.give_back(verdict.payment).await;
        }
        poll_fn(|context| inner.poll_ready(context)).await?;
        if !starts_over {
            return Ok(verdict);
        }
    }
}
