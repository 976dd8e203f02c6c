//! Keeps a loop of calls that never wait from starving the executor's other tasks.

use std::cell::Cell;
use std::future::poll_fn;
use std::task::Poll;

use crate::clock::runtime;

/// tokio has a task yield after 128 units, which would cost as much as the grants in between.
const CALLS_PER_TOKIO_UNIT: u16 = 4;
/// The same pace, for executors that keep no budget.
const CALLS_PER_YIELD: u16 = 512;

/// Whether a task may return from a call without yielding.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Budget {
    Left,
    #[cfg(feature = "tokio")]
    SpentInTokio,
    Spent,
}

impl Budget {
    /// Counts one call.
    #[inline]
    pub(crate) fn spend() -> Self {
        thread_local!(static CALLS: Cell<u16> = const { Cell::new(0) });
        let calls = CALLS.get().wrapping_add(1);
        CALLS.set(calls);
        if calls.is_multiple_of(CALLS_PER_TOKIO_UNIT) {
            Self::spend_unit(calls)
        } else {
            Self::Left
        }
    }

    #[inline(never)]
    fn spend_unit(calls: u16) -> Self {
        let is_time_to_yield = calls.is_multiple_of(CALLS_PER_YIELD);
        #[cfg(feature = "tokio")]
        {
            use std::task::{Context, Waker};
            use tokio::task::coop;
            if !coop::has_budget_remaining() {
                return Self::SpentInTokio;
            }
            // With budget left, this is ready at once and has no use for a waker.
            let _ready = std::pin::pin!(coop::consume_budget())
                .poll(&mut Context::from_waker(Waker::noop()));
            if is_time_to_yield && tokio::runtime::Handle::try_current().is_ok() {
                return Self::Left;
            }
        }
        if is_time_to_yield { Self::Spent } else { Self::Left }
    }

    /// Yields, if the budget is spent.
    pub(crate) async fn give_way(self) {
        match self {
            Self::Left => {}
            #[cfg(feature = "tokio")]
            Self::SpentInTokio => tokio::task::coop::consume_budget().await,
            Self::Spent => {
                // A waker with no data, such as that of `now_or_never`, has no executor behind it.
                if poll_fn(|context| Poll::Ready(!context.waker().data().is_null())).await {
                    runtime::yield_now().await;
                }
            }
        }
    }
}
