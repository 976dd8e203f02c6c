//! A layer's settings, and what they make of a request and its response.

use std::any::Any;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use http::request::Parts;
use http::{Request, Response, response};
use tower_service::Service;

use super::FunctionOf;
use super::admission::{admit, rehearse};
use super::any_limiter::{AnyLimiter, Bill};
use super::decision::Decision;
use super::headers::LimitHeaders;
use super::policy::{Policies, Policy};
use super::verdict::Verdict;
use crate::error::Denied;

type Observer = dyn Fn(&Decision<'_>) + Send + Sync;

#[derive(Clone)]
pub(super) struct Settings {
    limiter: Arc<dyn AnyLimiter<Parts>>,
    pub(super) policies: Arc<Policies>,
    pub(super) cost: Option<Arc<FunctionOf<Parts, u64>>>,
    pub(super) is_exempt: Option<Arc<FunctionOf<Parts, bool>>>,
    pub(super) is_refunded: Option<Arc<FunctionOf<response::Parts, bool>>>,
    pub(super) observer: Option<Arc<Observer>>,
    /// `None` leaves it to the kind of layer.
    pub(super) max_wait: Option<Duration>,
    pub(super) is_dry_run: bool,
}

/// Whether a request passes.
type Outcome = Result<(), Denied>;

impl Settings {
    pub(super) fn new(limiter: Arc<dyn AnyLimiter<Parts>>) -> Self {
        Self {
            limiter,
            policies: Arc::default(),
            cost: None,
            is_exempt: None,
            is_refunded: None,
            observer: None,
            max_wait: None,
            is_dry_run: false,
        }
    }

    /// `None` if the request is exempt.
    #[inline]
    pub(super) fn permits_for(&self, request: &Parts) -> Option<u64> {
        let is_exempt = self.is_exempt.as_ref().is_some_and(|is_exempt| is_exempt(request));
        (!is_exempt).then(|| self.cost.as_ref().map_or(1, |cost| cost(request)))
    }

    /// The common case of a server's layer. `None` leaves the request to [`Self::decide`]. Both fill
    /// in `headers`, which are too large to return cheaply.
    #[inline]
    pub(super) fn decide_at_once(
        &self,
        request: &Parts,
        permits: u64,
        headers: &mut LimitHeaders,
    ) -> Option<Outcome> {
        let mut outcome = None;
        if self.is_refunded.is_none() && self.max_wait.is_none_or(|wait| wait.is_zero()) {
            self.limiter.check(request, permits, &self.policies, &mut |key, policy, verdict| {
                outcome = Some(self.conclude(request, key, permits, &policy, verdict, headers));
            });
        }
        outcome
    }

    /// Decides, with `inner` ready before and after. It also returns the bill if that was paid.
    pub(super) async fn decide<S: Service<Request<In>> + Clone, In>(
        &self,
        request: &Parts,
        permits: u64,
        headers: &mut LimitHeaders,
        inner: &mut S,
        default_max_wait: Duration,
    ) -> Result<(Outcome, Option<Box<dyn Bill>>), S::Error> {
        let mut bill = Arc::clone(&self.limiter).bill(request, permits);
        let max_wait = self.max_wait.unwrap_or(default_max_wait);
        let verdict = match self.is_dry_run {
            true => rehearse(&mut *bill, max_wait).await,
            false => admit(&mut *bill, inner, max_wait).await?,
        };
        let policy = bill.policy(&verdict, &self.policies);
        let outcome = self.conclude(request, bill.key(), permits, &policy, &verdict, headers);
        Ok((outcome, verdict.answer.is_ok().then_some(bill)))
    }

    /// Gives a paid bill's permits back if the response earns that, and brings `headers` up to date.
    pub(super) fn refund_for<B>(
        &self,
        response: Response<B>,
        paid: Option<Box<dyn Bill>>,
        headers: &mut LimitHeaders,
    ) -> Response<B> {
        let (Some(is_refunded), Some(bill)) = (&self.is_refunded, paid) else { return response };
        let (response, body) = response.into_parts();
        if is_refunded(&response)
            && let Some(bill) = refund_without_waiting(bill)
            && let Some(verdict) = bill.look()
        {
            self.describe(&bill.policy(&verdict, &self.policies), &verdict, headers);
        }
        Response::from_parts(response, body)
    }

    #[inline]
    fn conclude(
        &self,
        request: &Parts,
        key: &dyn Any,
        permits: u64,
        policy: &Policy,
        verdict: &Verdict,
        headers: &mut LimitHeaders,
    ) -> Outcome {
        self.describe(policy, verdict, headers);
        let is_dry_run = self.is_dry_run;
        if let Some(observer) = &self.observer {
            let (policy, quotas) = (&*self.policies.name, &*policy.quotas);
            observer(&Decision { request, key, permits, policy, quotas, verdict, is_dry_run });
        }
        if is_dry_run { Ok(()) } else { verdict.answer.map(drop) }
    }

    /// A dry run sends none, or clients would slow down and spoil what it is there to show.
    #[inline]
    fn describe(&self, policy: &Policy, verdict: &Verdict, headers: &mut LimitHeaders) {
        if !self.is_dry_run {
            headers.set(policy, verdict);
        }
    }
}

/// Returns the bill if its refund is done. A round trip to Redis is left to a task, since a response
/// need not be `Send`, and should not wait for it.
fn refund_without_waiting(bill: Box<dyn Bill>) -> Option<Box<dyn Bill>> {
    let mut refund = Box::pin(async move {
        bill.refund().await;
        bill
    });
    match refund.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(bill) => Some(bill),
        Poll::Pending => {
            tokio::spawn(refund);
            None
        }
    }
}
