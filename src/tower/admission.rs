//! Getting a request both its permits and a ready inner service.
//!
//! A bill is borrowed mutably here only because its key need not be `Sync`.

use std::future::poll_fn;
use std::mem;
use std::task::Poll;
use std::time::Duration;

use tower_service::Service;

use super::any_limiter::Bill;
use super::verdict::Verdict;

/// The inner service that was polled. A clone of it need not be ready.
pub(super) fn take_ready<S: Clone>(inner: &mut S) -> S {
    let clone = inner.clone();
    mem::replace(inner, clone)
}

/// Waits up to `max_wait` for the bill's permits. `inner` is ready now, and is so again on a grant.
///
/// Readiness may be a place under a concurrency limit, which other keys need, so it is given up for
/// the wait. If it is not to be had again at the grant, the permits go back and the request starts
/// over: permits that were held through a stall would all be used at once at its end. That is done
/// only once, or two requests could hand one permit to and fro for ever.
pub(super) async fn admit<S: Service<Request> + Clone, Request>(
    bill: &mut dyn Bill,
    inner: &mut S,
    max_wait: Duration,
) -> Result<Verdict, S::Error> {
    if max_wait.is_zero() {
        return Ok(try_once(bill).await);
    }
    let (mut waited, mut may_start_over) = (Duration::ZERO, true);
    loop {
        let mut verdict = bill.acquire(Duration::ZERO).await;
        let must_wait = verdict.wait_needed().is_some();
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
            bill.refund().await;
        }
        poll_fn(|context| inner.poll_ready(context)).await?;
        if !starts_over {
            return Ok(verdict);
        }
    }
}

/// What [`admit`] would say, without the wait. A request that would have waited goes into debt
/// instead, so that those after it meet the queue that there would have been.
pub(super) async fn rehearse(bill: &mut dyn Bill, max_wait: Duration) -> Verdict {
    let mut verdict = try_once(bill).await;
    if let Some(wait) = verdict.wait_within(max_wait) {
        verdict.answer = bill.charge().await.map(|()| wait);
    }
    verdict
}

async fn try_once(bill: &mut dyn Bill) -> Verdict {
    match bill.check() {
        Some(verdict) => verdict,
        None => bill.acquire(Duration::ZERO).await,
    }
}
