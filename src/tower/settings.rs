//! A layer's settings, and what they make of a request and its response.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use http::request::Parts;
use http::{Request, Response, response};
use tower_service::Service;

use super::FunctionOf;
use super::admission::admit;
use super::any_limiter::{AnyLimiter, Bill, Ruling};
use super::decision::Decision;
use super::headers::{LimitHeaders, WriteHeaders};
use super::policy::HeaderPolicies;
use super::verdict::Payment;
use crate::error::Denied;

type Observer = dyn Fn(&Decision<'_>) + Send + Sync;

#[derive(Clone)]
pub(super) struct LayerSettings {
    limiter: Arc<dyn AnyLimiter<Parts>>,
    pub(super) policies: Arc<HeaderPolicies>,
    pub(super) cost: Option<Arc<FunctionOf<Parts, u64>>>,
    pub(super) is_exempt: Option<Arc<FunctionOf<Parts, bool>>>,
    pub(super) is_refunded: Option<Arc<FunctionOf<response::Parts, bool>>>,
    pub(super) observer: Option<Arc<Observer>>,
    /// `None` sends the standard headers.
    write_headers: Option<Arc<WriteHeaders>>,
    /// Whether anything has read a decision's quotas or balances, and so is likely to again.
    is_report_read: Arc<AtomicBool>,
    /// `None` leaves it to the kind of layer.
    pub(super) max_wait: Option<Duration>,
    pub(super) is_dry_run: bool,
}

/// Whether a request passes.
type Outcome = Result<(), Denied>;
/// A request that was granted, and may yet be refunded.
type PaidBill = (Box<dyn Bill>, Payment);

impl LayerSettings {
    pub(super) fn new(limiter: Arc<dyn AnyLimiter<Parts>>) -> Self {
        Self {
            limiter,
            policies: Arc::default(),
            cost: None,
            is_exempt: None,
            is_refunded: None,
            observer: None,
            write_headers: None,
            is_report_read: Arc::new(true.into()),
            max_wait: None,
            is_dry_run: false,
        }
    }

    pub(super) fn write_headers_by(&mut self, write: Arc<WriteHeaders>) {
        (self.write_headers, self.is_report_read) = (Some(write), Arc::default());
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
            let Self { limiter, policies, is_report_read, .. } = self;
            limiter.check(request, permits, policies, is_report_read, &mut |ruling| {
                outcome = Some(self.conclude(request, permits, ruling, Some(headers)));
            });
        }
        outcome
    }

    /// Decides, with `inner` ready before and after. An outgoing layer, which has no `headers` to
    /// fill in, waits for any time by default.
    pub(super) async fn decide<S: Service<Request<In>> + Clone, In>(
        &self,
        request: &Parts,
        permits: u64,
        headers: Option<&mut LimitHeaders>,
        inner: &mut S,
    ) -> Result<(Outcome, Option<PaidBill>), S::Error> {
        let mut bill = Arc::clone(&self.limiter).bill(request, permits);
        let default_max_wait = if headers.is_some() { Duration::ZERO } else { Duration::MAX };
        let max_wait = self.max_wait.unwrap_or(default_max_wait);
        let verdict = match self.is_dry_run {
            true => bill.rehearse(max_wait).await,
            false => admit(&mut *bill, inner, max_wait).await?,
        };
        let (answer, payment) = (verdict.answer, verdict.payment);
        let report = &&bill.report(verdict, &self.policies);
        let ruling = Ruling { key: bill.key(), answer, is_fallback: payment.is_fallback, report };
        let outcome = self.conclude(request, permits, ruling, headers);
        Ok((outcome, answer.is_ok().then_some((bill, payment))))
    }

    /// Gives a paid bill's permits back if the response earns that, and brings the standard headers up
    /// to date.
    pub(super) fn refund_for<B>(
        &self,
        response: Response<B>,
        paid: Option<PaidBill>,
        headers: &mut LimitHeaders,
    ) -> Response<B> {
        let (Some(is_refunded), Some(paid)) = (&self.is_refunded, paid) else { return response };
        let (response, body) = response.into_parts();
        if is_refunded(&response)
            && let Some(bill) = refund_without_waiting(paid)
            && !self.is_dry_run
            && self.write_headers.is_none()
            && let Some(verdict) = bill.look()
        {
            headers.set_standard(&bill.report(verdict, &self.policies));
        }
        Response::from_parts(response, body)
    }

    #[inline]
    fn conclude(
        &self,
        request: &Parts,
        permits: u64,
        ruling: Ruling<'_>,
        headers: Option<&mut LimitHeaders>,
    ) -> Outcome {
        let (policy, is_dry_run) = (&*self.policies.name, self.is_dry_run);
        let decision = Decision { request, permits, policy, ruling, is_dry_run };
        // A dry run sends no headers, or clients would slow down and spoil what it is there to show.
        match (headers.filter(|_| !is_dry_run), &self.write_headers) {
            (Some(headers), Some(write)) => headers.set_own(&**write, &decision),
            (Some(headers), None) => headers.set_standard(decision.ruling.report),
            (None, _) => {}
        }
        if let Some(observer) = &self.observer {
            observer(&decision);
        }
        if is_dry_run { Ok(()) } else { decision.ruling.answer.map(drop) }
    }
}

/// Returns the bill if its refund is done. A round trip to Redis is left to a task, since a response
/// need not be `Send`, and should not wait for it.
fn refund_without_waiting((bill, payment): PaidBill) -> Option<Box<dyn Bill>> {
    let mut refund = Box::pin(async move {
        bill.give_back(payment).await;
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
