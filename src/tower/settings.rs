//! A layer's settings, and what they make of a request and its response.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use http::request::Parts;
use http::{Request, Response, response};
use tower_service::Service;

use super::aliases::FunctionOf;
use super::bill::Bill;
use super::decision::Decision;
use super::gate::{Gate, Needs, Ruling, Start};
use super::grpc;
use super::headers::{LimitHeaders, WriteHeaders};
use crate::Denied;

type Observer = dyn Fn(&Decision<'_>) + Send + Sync;

/// In each method, `headers` is `None` for an outgoing layer, which reads no response. Headers are filled
/// in and not returned, since they are too large to return cheaply.
#[derive(Clone)]
pub(super) struct LayerSettings {
    pub(super) gate: Gate<Parts>,
    pub(super) name: Arc<str>,
    pub(super) is_exempt: Option<Arc<FunctionOf<Parts, bool>>>,
    pub(super) is_refunded: Option<Arc<FunctionOf<response::Parts, bool>>>,
    pub(super) observer: Option<Arc<Observer>>,
    /// `None` sends the standard headers.
    write_headers: Option<Arc<WriteHeaders>>,
    /// See [`Needs::reads_receipts`]. The standard headers always read them.
    reads_receipts: Arc<AtomicBool>,
    pub(super) is_dry_run: bool,
}

impl LayerSettings {
    pub(super) fn new(gate: Gate<Parts>) -> Self {
        Self {
            gate,
            name: "default".into(),
            is_exempt: None,
            is_refunded: None,
            observer: None,
            write_headers: None,
            reads_receipts: Arc::new(true.into()),
            is_dry_run: false,
        }
    }

    pub(super) fn write_headers_by(&mut self, write: Arc<WriteHeaders>) {
        (self.write_headers, self.reads_receipts) = (Some(write), Arc::default());
    }

    /// Decides a request if that needs no future. Otherwise [`Self::decide`] must follow.
    #[inline]
    pub(super) fn start(&self, request: &Parts, mut headers: Option<&mut LimitHeaders>) -> Start {
        if self.is_exempt.as_ref().is_some_and(|is_exempt| is_exempt(request)) {
            return Start::Passed(None);
        }
        let needs = Needs {
            default_max_wait: if headers.is_some() { Duration::ZERO } else { Duration::MAX },
            may_refund: headers.is_some() && self.is_refunded.is_some(),
            reads_receipts: &self.reads_receipts,
        };
        let conclude =
            &mut |ruling: Ruling<'_>| self.conclude(request, ruling, headers.as_deref_mut());
        self.gate.start(request, &needs, conclude)
    }

    /// Decides a request that needs a wait or a trip. `inner` is ready at the start, and is ready again
    /// if the request passes.
    pub(super) async fn decide<S: Service<Request<In>> + Clone, In>(
        &self,
        request: &Parts,
        bill: &mut Bill,
        headers: Option<&mut LimitHeaders>,
        inner: &mut S,
    ) -> Result<Result<(), Denied>, S::Error> {
        match self.is_dry_run {
            true => bill.rehearse().await,
            false => bill.admit(inner).await?,
        }
        let (key, result, receipt) = (bill.payer.key(), &bill.receipt.result(), &&bill.receipt);
        let ruling = Ruling { key, cost: bill.cost, result, waited: bill.waited, receipt };
        Ok(if self.conclude(request, ruling, headers) { Ok(()) } else { *result })
    }

    /// Gives a request's permits back if `is_refunded` holds for its response. The standard headers
    /// are then written again, so that they show the refund.
    pub(super) fn refund_for<B>(
        &self,
        response: Response<B>,
        bill: Box<Bill>,
        headers: &mut LimitHeaders,
    ) -> Response<B> {
        let Some(is_refunded) = &self.is_refunded else { return response };
        let (mut response, body) = response.into_parts();
        let sent_status = response.status;
        response.status = grpc::http_status(&response.headers).unwrap_or(sent_status);
        if bill.receipt.result().is_ok()
            && is_refunded(&response)
            && let Some(bill) = bill.refund()
            && !self.is_dry_run
            && self.write_headers.is_none()
            && let Some(receipt) = bill.payer.look()
        {
            headers.set_standard(&self.name, None, &receipt);
        }
        response.status = sent_status;
        Response::from_parts(response, body)
    }

    /// Writes the headers, calls the observer, and says whether the request passes.
    #[inline(always)]
    fn conclude(
        &self,
        request: &Parts,
        ruling: Ruling<'_>,
        headers: Option<&mut LimitHeaders>,
    ) -> bool {
        let (denied, is_dry_run) = (ruling.result.as_ref().err(), self.is_dry_run);
        let decision = Decision { request, policy: &self.name, ruling, is_dry_run };
        // A dry run sends no headers. Clients would slow down to obey them, and the run would then not
        // show what the limit does to the real traffic.
        match (headers.filter(|_| !is_dry_run), &self.write_headers) {
            (Some(headers), Some(write)) => headers.set_own(&**write, &decision),
            (Some(headers), None) => {
                headers.set_standard(&self.name, denied, decision.ruling.receipt)
            }
            (None, _) => {}
        }
        if let Some(observer) = &self.observer {
            observer(&decision);
        }
        denied.is_none() || is_dry_run
    }
}
