//! A layer's settings, and what they make of a request and its response.

use std::mem;
use std::sync::Arc;

use http::request::Parts;
use http::{Response, response};

use super::bill::Bill;
use super::decision::Decision;
use super::gate::{FunctionOf, Gate, Ruling, Start};
use super::grpc;
use super::headers::LimitHeaders;
use super::policy::headers_for;
use crate::Denied;

type OfDecision<Out> = Arc<dyn Fn(&Decision<'_>) -> Out + Send + Sync>;

#[derive(Clone)]
pub(super) struct LayerSettings {
    pub(super) gate: Gate<Parts>,
    pub(super) name: Arc<str>,
    pub(super) is_exempt: Option<FunctionOf<Parts, bool>>,
    pub(super) is_refunded: Option<FunctionOf<response::Parts, bool>>,
    pub(super) observer: Option<OfDecision<()>>,
    /// `None` sends the standard headers.
    pub(super) write_headers: Option<OfDecision<Option<LimitHeaders>>>,
    pub(super) is_dry_run: bool,
}

/// What is left to do once the inner service has responded.
pub(super) struct Epilogue {
    pub(super) headers: Option<LimitHeaders>,
    pub(super) refund: Option<(Arc<LayerSettings>, Box<Bill>)>,
}

impl LayerSettings {
    /// Decides a request if that needs no future. `headers` are filled in and not returned, since they
    /// are too large to return cheaply.
    #[inline]
    pub(super) fn start(&self, request: &Parts, headers: &mut Option<LimitHeaders>) -> Start {
        if self.is_exempt.as_ref().is_some_and(|is_exempt| is_exempt(request)) {
            return Start::Passed(None);
        }
        self.gate.start(request, &mut |ruling| self.conclude(request, ruling, headers))
    }

    /// [`Self::conclude`] for a request whose answer came later.
    pub(super) fn conclude_bill(
        &self,
        request: &Parts,
        bill: &Bill,
        headers: &mut Option<LimitHeaders>,
    ) -> Result<(), Denied> {
        let (key, result, receipt) = (bill.payer.key(), bill.receipt.result(), &&bill.receipt);
        let (cost, waited, denied) = (bill.cost, bill.waited, result.as_ref().err());
        let ruling = Ruling { key, cost, denied, waited, receipt };
        if self.conclude(request, &ruling, headers) { Ok(()) } else { result }
    }

    /// Writes the headers, calls the observer, and says whether the request passes.
    #[inline(always)]
    fn conclude(
        &self,
        request: &Parts,
        ruling: &Ruling,
        headers: &mut Option<LimitHeaders>,
    ) -> bool {
        let decision =
            Decision { request, policy: &self.name, ruling, is_dry_run: self.is_dry_run };
        match &self.write_headers {
            // Clients would slow down to obey a dry run's headers, and the run would then not show what the
            // limit does to the real traffic.
            _ if self.is_dry_run || self.gate.is_outgoing => {}
            Some(write) => *headers = write(&decision),
            None => *headers = headers_for(&self.name, ruling.denied, ruling.receipt),
        }
        if let Some(observer) = &self.observer {
            observer(&decision);
        }
        ruling.denied.is_none() || self.is_dry_run
    }

    /// Whether `response` earns a refund. A gRPC call is judged by the HTTP status that stands for its own.
    fn is_refunded<B>(&self, response: &mut Response<B>) -> bool {
        let (mut shown, ()) = Response::new(()).into_parts();
        shown.status = grpc::http_status(response.headers()).unwrap_or(response.status());
        shown.version = response.version();
        shown.headers = mem::take(response.headers_mut());
        shown.extensions = mem::take(response.extensions_mut());
        let is_refunded = self.is_refunded.as_ref().is_some_and(|is_refunded| is_refunded(&shown));
        (*response.headers_mut(), *response.extensions_mut()) = (shown.headers, shown.extensions);
        is_refunded
    }
}

impl Epilogue {
    /// Makes any refund, and adds the headers. The standard headers show a refund that needed no trip.
    pub(super) fn finish<B>(mut self, response: &mut Response<B>) {
        if let Some((settings, bill)) = self.refund
            && bill.receipt.result().is_ok()
            && settings.is_refunded(response)
            && let Some(receipt) = bill.refund()
            && !settings.is_dry_run
            && settings.write_headers.is_none()
        {
            self.headers = headers_for(&settings.name, None, &receipt);
        }
        if let Some(headers) = self.headers {
            headers.add_to(response);
        }
    }
}
