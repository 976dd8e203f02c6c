//! What both layers ask of a limiter, with the types of the limiter and its key hidden.

use std::any::Any;
use std::cell::LazyCell;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::address::needing_peer;
use super::aliases::FunctionOf;
use super::bill::Bill;
use crate::{Denied, Limiter, Receipt, WaitOptions};

/// A limiter, and the functions that say what a request asks of it.
pub(super) struct Gate<Request> {
    limiter: Arc<dyn AnyLimiter<Request>>,
    pub(super) cost: Option<Arc<FunctionOf<Request, u64>>>,
    pub(super) options: Option<Arc<FunctionOf<Request, WaitOptions>>>,
    pub(super) max_wait: Option<Duration>,
}

/// What the layer will do with the limiter's answer.
#[derive(Clone, Copy)]
pub(super) struct Needs<'a> {
    /// How long a request may wait if neither the layer nor the request's options say.
    pub(super) default_max_wait: Duration,
    pub(super) may_refund: bool,
    /// Whether the layer has ever read a receipt. Reading the balances costs more than the try, and a
    /// user's function for headers may never ask for them. So a try gets a receipt only once this is set.
    /// Until then, code that asks for the receipt causes a second look at the key, which sets the flag.
    pub(super) reads_receipts: &'a AtomicBool,
}

/// The answer to one request, as it is lent to the code that writes the headers and calls the observer.
pub(super) struct Ruling<'a> {
    pub(super) key: &'a dyn Any,
    pub(super) cost: u64,
    pub(super) result: &'a Result<(), Denied>,
    pub(super) waited: Duration,
    pub(super) receipt: &'a dyn Deref<Target = Receipt>,
}

/// What became of a request before any future was made.
pub(super) enum Start {
    /// It is granted, or refused and on a dry run. It has a bill if it may be refunded.
    Passed(Option<Box<Bill>>),
    Refused(Denied),
    /// It needs a wait or a trip, and has taken nothing yet.
    Pending(Box<Bill>),
}

/// Is shown a ruling, and says whether the request passes.
type Conclude<'a> = dyn FnMut(Ruling<'_>) -> bool + 'a;

trait AnyLimiter<Request>: Send + Sync {
    fn start(
        &self,
        request: &Request,
        cost: u64,
        options: WaitOptions,
        needs: &Needs<'_>,
        conclude: &mut Conclude<'_>,
    ) -> Start;
}

impl<Request> Gate<Request> {
    pub(super) fn new<K: Send + Sync + 'static>(
        limiter: impl Limiter<K>,
        key: impl Fn(&Request) -> K + Send + Sync + 'static,
    ) -> Self {
        let limiter = Arc::new((Arc::new(limiter), key));
        Self { limiter, cost: None, options: None, max_wait: None }
    }

    /// Asks the limiter for an answer that needs no future. If there is one, `conclude` is shown it.
    #[inline]
    pub(super) fn start(
        &self,
        request: &Request,
        needs: &Needs<'_>,
        conclude: &mut Conclude<'_>,
    ) -> Start {
        let cost = self.cost.as_ref().map_or(1, |cost| cost(request));
        let options = self.options.as_ref().map_or(WaitOptions::new(), |options| options(request));
        let max_wait = match (self.max_wait, options.max_wait()) {
            (None, Duration::MAX) => needs.default_max_wait,
            (of_layer, of_request) => of_request.min(of_layer.unwrap_or(Duration::MAX)),
        };
        self.limiter.start(request, cost, options.with_max_wait(max_wait), needs, conclude)
    }
}

impl<Request, K, L, F> AnyLimiter<Request> for (Arc<L>, F)
where
    K: Send + Sync + 'static,
    L: Limiter<K>,
    F: Fn(&Request) -> K + Send + Sync,
{
    fn start(
        &self,
        request: &Request,
        cost: u64,
        options: WaitOptions,
        needs: &Needs<'_>,
        conclude: &mut Conclude<'_>,
    ) -> Start {
        let (limiter, pick_key) = self;
        let (key, found) = needing_peer(|| pick_key(request));
        let mut rule = |result: &Result<(), Denied>, receipt: &dyn Deref<Target = Receipt>| {
            let (key, waited) = (L::shown_key(&key), Duration::ZERO);
            match (conclude(Ruling { key, cost, result, waited, receipt }), result) {
                (false, Err(denied)) => Start::Refused(*denied),
                _ => Start::Passed(None),
            }
        };
        if let Err(reason) = found {
            let result = Err(reason.into());
            return rule(&result, &&Receipt::from(result));
        }
        let max_wait = options.max_wait();
        // Relaxed, here and below: the flag only picks the cheaper of two ways to the same answer.
        let needs_receipt = needs.reads_receipts.load(Relaxed) || needs.may_refund;
        if !needs_receipt
            && max_wait.is_zero()
            && let Some(result) = &limiter.check_now(&key, cost)
        {
            let look = LazyCell::new(|| {
                needs.reads_receipts.store(true, Relaxed);
                limiter.spend_now(&key, 0, max_wait).unwrap_or_else(|| (*result).into())
            });
            return rule(result, &look);
        }
        let spent = limiter.spend_now(&key, cost, max_wait);
        let Some(receipt) = &spent else {
            return Start::Pending(Bill::new(Arc::clone(limiter), key, cost, options, None));
        };
        match rule(&receipt.result(), &receipt) {
            Start::Passed(_) if needs.may_refund => {
                Start::Passed(Some(Bill::new(Arc::clone(limiter), key, cost, options, spent)))
            }
            start => start,
        }
    }
}

impl<Request> Clone for Gate<Request> {
    fn clone(&self) -> Self {
        Self {
            limiter: Arc::clone(&self.limiter),
            cost: self.cost.clone(),
            options: self.options.clone(),
            max_wait: self.max_wait,
        }
    }
}
