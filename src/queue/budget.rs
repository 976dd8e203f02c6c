//! Keeps a loop of calls that never wait from starving the executor's other tasks.

use std::future::poll_fn;
use std::task::Poll;

use crate::clock::runtime;
use crate::sync::{async_calls, set_async_calls};

/// tokio has a task yield after 128 units, which would cost as much as the grants in between.
const CALLS_PER_TOKIO_UNIT: u16 = 4;
/// The same pace, for executors that keep no budget.
const CALLS_PER_YIELD: u16 = 512;

/// Counts one call, and says whether it should [`give_way`] before it takes anything. A call that must is
/// counted only after its yield. So the calls that its task makes meanwhile yield too, and do not pass it.
#[inline]
pub(crate) fn must_yield() -> bool {
    let calls = async_calls().wrapping_add(1);
    let must_yield = calls.is_multiple_of(CALLS_PER_TOKIO_UNIT)
        && (!runtime::spend_tokio_budget() || calls.is_multiple_of(CALLS_PER_YIELD));
    if !must_yield {
        set_async_calls(calls);
    }
    must_yield
}

/// Yields to the executor. A waker with no data, such as `now_or_never` uses, has no executor behind
/// it. Such a call goes on without yielding, unless it runs in a tokio task whose budget is spent.
pub(crate) async fn give_way() {
    let has_executor = poll_fn(|context| Poll::Ready(!context.waker().data().is_null())).await;
    if has_executor || !runtime::spend_tokio_budget() {
        runtime::yield_now().await;
    }
    set_async_calls(async_calls().wrapping_add(1));
}
