//! A layer's settings, and what they make of a request and its response.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use http::request::Parts;
use http::{Request, Response, response};
use tower_service::Service;

use super::admission::admit;
use super::aliases::FunctionOf;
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
    /// Whether a decision's quotas or balances have ever been read. If so, they are likely to be read for
    /// every request. The standard headers always read them.
    is_report_read: Arc<AtomicBool>,
    /// `None` means no wait for a server's layer, and any wait for an outgoing layer.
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

    /// Decides the common case with no future: a limiter in this process, no wait and no refund. In any
    /// other case it gives `None`, and [`Self::decide`] must be called. Both functions fill in `headers`,
    /// which are too large to return cheaply.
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

    /// Decides any request, and waits if that is allowed. `inner` is ready at the start, and is ready
    /// again if the request passes. `headers` is `None` for an outgoing layer.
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
        let ruling =
            Ruling { key: bill.key(), answer: &answer, is_fallback: payment.is_fallback, report };
        let outcome = self.conclude(request, permits, ruling, headers);
        Ok((outcome, answer.is_ok().then_some((bill, payment))))
    }

    /// Gives a request's permits back if `is_refunded` holds for its response. The standard headers
    /// are then written again, so that they show the refund.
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

    /// Writes the headers, calls the observer, and says whether the request passes.
    #[inline(always)]
    fn conclude(
        &self,
        request: &Parts,
        permits: u64,
        ruling: Ruling<'_>,
        headers: Option<&mut LimitHeaders>,
    ) -> Outcome {
        let (policy, is_dry_run) = (&*self.policies.name, self.is_dry_run);
        let decision = Decision { request, permits, policy, ruling, is_dry_run };
        // A dry run sends no headers. Clients would slow down to obey them, and the run would then not
        // show what the limit does to the real traffic.
        match (headers.filter(|_| !is_dry_run), &self.write_headers) {
            (Some(headers), Some(write)) => headers.set_own(&**write, &decision),
            (Some(headers), None) => headers.set_standard(decision.ruling.report),
            (None, _) => {}
        }
        if let Some(observer) = &self.observer {
            observer(&decision);
        }
        match decision.ruling.answer {
            Err(denied) if !is_dry_run => Err(*denied),
            _ => Ok(()),
        }
    }
}

/// Starts the refund, and returns the bill if the refund is done at once. A trip to Redis is left to a
/// task. The response should not wait for that trip, and could not: a response need not be `Send`.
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
