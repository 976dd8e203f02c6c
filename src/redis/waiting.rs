//! A waiter. It stands in the key's queue until the copy has its permits, and then makes an ordinary try.
//!
//! It leaves the line for that trip, so that the next waiter need not wait for the reply. If the server refuses,
//! it comes back to its place. The server holds nothing for it, except perhaps a mark. Each of its calls is a
//! task, so that the call ends even if the waiter is dropped or is not polled.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::task::coop::consume_budget;
use tokio::time::sleep;

use super::memory::KeyMemory;
use super::script::{Call, MICROSECOND, Verb};
use super::store::Key;
use crate::error::{Denied, Reason};
use crate::plan::Receipt;
use crate::queue::{Place, TaskWaiter, WaitOptions};
use crate::sync::lock;
use crate::units::Timestamp;

/// How long a grant whose waiter has gone is offered to the next.
const ORPHAN_LIFE: Duration = Duration::from_millis(20);

/// A trip's receipt on its way to the waiter. If the waiter has gone, a grant goes to another or is cancelled.
/// Cancelling at once would cost this instance its turn, and when callers give up, it is mostly the first that does.
struct Delivery {
    receipt: Option<Receipt>,
    until: Timestamp,
    key: Key,
    memory: Arc<KeyMemory>,
    runtime: Handle,
}

impl Key {
    /// Waits for `cost`, and says how long it was until the last trip. Fails if that trip does.
    pub(super) async fn wait(
        &self,
        cost: u64,
        options: WaitOptions,
    ) -> (Result<Receipt, Denied>, Duration) {
        let memory = self.memory_or_new(true).expect("a needed memory is made");
        let place = Place::new(Arc::clone(&memory.queue), Arc::clone(&memory), cost);
        let (mut waiter, arrival) = (TaskWaiter::new(vec![place], options), memory.now());
        let mut has_waited = false;
        loop {
            let turn = poll_fn(|context| {
                let turn = waiter.poll_turn(context);
                has_waited |= turn.is_pending();
                turn
            });
            let attempt = match turn.await {
                Ok(attempt) => attempt,
                Err(denied) => {
                    let waited = waiter.waiter.leave(false);
                    consume_budget().await;
                    return (Ok(memory.refuse_waiter(cost, denied)), waited);
                }
            };
            let waited = if has_waited { arrival.until(memory.now()) } else { Duration::ZERO };
            if let Some(receipt) = attempt.and_then(|_| memory.adopt_orphan(cost)) {
                waiter.waiter.leave(true);
                return (Ok(receipt), waited);
            }
            let Some((plan, call)) = memory.start_call(cost, attempt, arrival) else { continue };
            let key = Self { plan, ..self.clone() };
            if call.verb == Verb::Look {
                tokio::spawn(async move { _ = key.call(call, None).await });
                continue;
            }

            // A trip with no reply to go by is only a guess, and does not use up its tenant's turn.
            let is_guess = !call.claims;
            waiter.waiter.leave(!is_guess);
            let receipt = key.trip(call, Arc::clone(&memory)).await;
            let Ok(Receipt { result: Err(denied), .. }) = receipt else { return (receipt, waited) };
            let wait = denied.retry_after().unwrap_or_default();
            if arrival.until(memory.now()) >= options.max_wait() {
                return (receipt, waited);
            } else if is_guess
                && wait <= options.max_wait()
                && let Err(denied) = memory.note_first_refusal(cost, wait)
            {
                return (Ok(memory.refuse_waiter(cost, denied)), waited);
            } else if wait == MICROSECOND {
                // The copy counts nanoseconds, and may have the permits a moment before the server does.
                sleep(wait).await;
            }
            has_waited = true;
        }
    }

    async fn trip(self, call: Call, memory: Arc<KeyMemory>) -> Result<Receipt, Denied> {
        let trip = tokio::spawn(async move {
            let reply = self.call(call, None).await?;
            let receipt = Some(reply.receipt(&self.plan, call.cost, self.store.instance.number));
            let until = memory.now().after(ORPHAN_LIFE);
            Ok(Delivery { receipt, until, key: self, memory, runtime: Handle::current() })
        });
        let shut_down = Denied::from(Reason::CannotWait);
        trip.await.unwrap_or(Err(shut_down))?.receipt.take().ok_or(shut_down)
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        let Some(grant) = self.receipt.take().filter(|receipt| receipt.result.is_ok()) else {
            return;
        };
        let (key, memory) = (self.key.clone(), Arc::clone(&self.memory));
        let until = if memory.queue.waiters() > 0 { self.until } else { memory.now() };
        lock(&memory.orphans).push((until, grant));
        memory.queue.wake_first(1);
        self.runtime.spawn(async move {
            if memory.now() < until {
                sleep(memory.now().until(until)).await;
            }
            let lapsed = Vec::from_iter(lock(&memory.orphans).extract_if(.., |it| it.0 <= until));
            for (_, grant) in lapsed {
                _ = Key { plan: memory.plan(), ..key.clone() }.settle(grant, 0, 1).await;
            }
        });
    }
}
