//! What both layers ask of a limiter, with the types of the limiter and its key hidden.

use std::any::Any;
use std::cell::LazyCell;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::address::needing_peer;
use super::bill::Bill;
use crate::{Denied, Limiter, Reason, Receipt, WaitOptions};

pub(super) type FunctionOf<In, Out> = Arc<dyn Fn(&In) -> Out + Send + Sync>;
/// Is shown a ruling, and says whether the request passes.
type Conclude<'a> = &'a mut dyn FnMut(&Ruling<'_>) -> bool;
type Ask<Request> = dyn Fn(&Gate<Request>, &Request, Conclude<'_>) -> Start + Send + Sync;

/// A limiter, and the functions that say what a request asks of it.
pub(super) struct Gate<Request> {
    ask: Arc<Ask<Request>>,
    pub(super) cost: Option<FunctionOf<Request, u64>>,
    pub(super) options: Option<FunctionOf<Request, WaitOptions>>,
    pub(super) max_wait: Option<Duration>,
    /// Whether it paces a client, whose requests wait for any time unless they are given a limit.
    pub(super) is_outgoing: bool,
    pub(super) may_refund: bool,
}

/// The answer to one request, as it is lent to the code that writes the headers and calls the observer.
pub(super) struct Ruling<'a> {
    pub(super) key: &'a dyn Any,
    pub(super) cost: u64,
    pub(super) denied: Option<&'a Denied>,
    pub(super) waited: Duration,
    pub(super) receipt: &'a dyn Deref<Target = Receipt>,
}

/// What became of a request before any future was made.
pub(super) enum Start {
    /// It is granted, or on a dry run. It has a bill if it may be refunded.
    Passed(Option<Box<Bill>>),
    Refused(Denied),
    /// It needs a wait or a trip, and has taken nothing yet.
    Pending(Box<Bill>),
}

impl<Request> Gate<Request> {
    pub(super) fn new<K: Send + Sync + 'static, L: Limiter<K>>(
        limiter: L,
        pick_key: impl Fn(&Request) -> K + Send + Sync + 'static,
        is_outgoing: bool,
    ) -> Self {
        // Reading the balances costs more than the try, and a user's functions may never ask for them. So
        // a try gets a receipt only once one has been read. The first to be read is a second look at the key.
        // Relaxed: the flag only picks the cheaper of two ways to the same answer.
        let (limiter, was_receipt_read) = (Arc::new(limiter), AtomicBool::new(false));
        let ask = Arc::new(move |gate: &Self, request: &Request, conclude: Conclude<'_>| {
            let cost = gate.cost.as_ref().map_or(1, |cost| cost(request));
            let options = gate.options_for(request);
            let (key, is_peer_missed) = needing_peer(|| pick_key(request));
            let mut rule = |result: &Result<(), Denied>, receipt: &dyn Deref<Target = Receipt>| {
                let (key, denied) = (L::shown_key(&key), result.as_ref().err());
                let ruling = Ruling { key, cost, denied, waited: Duration::ZERO, receipt };
                match (conclude(&ruling), denied) {
                    (false, Some(denied)) => Start::Refused(*denied),
                    _ => Start::Passed(None),
                }
            };
            if is_peer_missed {
                let result = Err(Reason::NoPeerAddress.into());
                let look = limiter.spend_now(&key, 0, Duration::ZERO);
                return rule(&result, &&look.unwrap_or(result.into()));
            }
            if !(gate.may_refund || was_receipt_read.load(Relaxed))
                && options.max_wait().is_zero()
                && let Some(result) = &limiter.check_now(&key, cost)
            {
                let look = LazyCell::new(|| {
                    was_receipt_read.store(true, Relaxed);
                    limiter.spend_now(&key, 0, Duration::ZERO).unwrap_or_else(|| (*result).into())
                });
                return rule(result, &look);
            }
            // The receipt is large, so it is moved only into a bill.
            let spent = limiter.spend_now(&key, cost, options.max_wait());
            let start = spent.as_ref().map(|receipt| rule(&receipt.result(), &receipt));
            let bill = |receipt| -> Box<Bill> {
                let payer = (Arc::clone(&limiter), key);
                Box::new(Bill { cost, options, receipt, waited: Duration::ZERO, payer })
            };
            match start {
                None => Start::Pending(bill(Ok(()).into())),
                Some(Start::Passed(_)) if gate.may_refund => Start::Passed(spent.map(bill)),
                Some(start) => start,
            }
        });
        Self { ask, cost: None, options: None, max_wait: None, is_outgoing, may_refund: false }
    }

    /// Asks the limiter for an answer that needs no future. If there is one, `conclude` is shown it.
    #[inline]
    pub(super) fn start(&self, request: &Request, conclude: Conclude<'_>) -> Start {
        (self.ask)(self, request, conclude)
    }

    #[inline]
    fn options_for(&self, request: &Request) -> WaitOptions {
        let options = self.options.as_ref().map_or(WaitOptions::new(), |options| options(request));
        match self.max_wait {
            Some(max_wait) => options.with_max_wait(max_wait.min(options.max_wait())),
            None if self.is_outgoing || options.max_wait() < Duration::MAX => options,
            None => options.with_max_wait(Duration::ZERO),
        }
    }
}

impl<Request> Clone for Gate<Request> {
    fn clone(&self) -> Self {
        Self {
            ask: self.ask.clone(),
            cost: self.cost.clone(),
            options: self.options.clone(),
            ..*self
        }
    }
}
