//! The `Limiter` trait and the two layers as subjects. A verb that one lacks goes to its limiter.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::rc::Rc;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::request::Parts;
use http::{Request, Response, StatusCode};
use tickbucket::tower::{RateLimitLayer, WaitLayer};
use tickbucket::{Denied, Limiter, WaitOptions};
use tokio::sync::Notify;
use tower::{Layer, ServiceExt, service_fn};

use super::script::Front;
use super::subject::{Answer, Call, Receipts, Reply, Subject, Verb};

/// `direct` and `limiter` are one limiter, as a subject and through the trait.
pub fn wrap<K: Send + Sync + 'static>(
    front: Front,
    direct: impl Subject + 'static,
    limiter: impl Limiter<K>,
    key: fn(&Call) -> K,
) -> Rc<dyn Subject> {
    let direct = Rc::new(direct);
    match front {
        Front::Direct => direct,
        Front::Trait => Rc::new(ByTrait { direct, limiter, key, receipts: Receipts::default() }),
        Front::WaitLayer => Rc::new(ByWaitLayer { direct, layer: WaitLayer::keyed(limiter, key) }),
        Front::RateLimitLayer => {
            let layer = RateLimitLayer::keyed(limiter, move |request| key(call_in(request)));
            Rc::new(ByRateLimitLayer { direct, layer, in_service: RefCell::default() })
        }
    }
}

struct ByTrait<L, K> {
    direct: Rc<dyn Subject>,
    limiter: L,
    key: fn(&Call) -> K,
    receipts: Receipts,
}

impl<L: Limiter<K>, K: 'static> Subject for ByTrait<L, K> {
    fn call(self: Rc<Self>, call: Call) -> Reply {
        Box::pin(async move {
            let (Self { limiter, receipts, .. }, key) = (&*self, &(self.key)(&call));
            match call.verb {
                Verb::Try(permits, _) => match limiter.check_now(key, permits) {
                    Some(answer) => answer?,
                    None => return Rc::clone(&self.direct).call(call).await,
                },
                Verb::Spend(permits) => {
                    let at_once = WaitOptions::new().with_max_wait(Duration::ZERO);
                    let receipt = match limiter.spend_now(key, permits, Duration::ZERO) {
                        Some(receipt) => receipt,
                        None => limiter.spend_async(key, permits, at_once).await,
                    };
                    return receipts.keep(&call, receipt);
                }
                Verb::Wait(wait) => {
                    let receipt = limiter.spend_async(key, wait.permits, wait.options()).await;
                    return receipts.keep(&call, receipt);
                }
                Verb::Settle(number, true_cost) => match (receipts.take(number), true_cost) {
                    (Some(receipt), Some(cost)) => limiter.settle_async(key, receipt, cost).await?,
                    (Some(receipt), None) => limiter.cancel_async(key, receipt).await?,
                    (None, _) => return Ok(Answer::NoSuchVerb),
                },
                Verb::Pause(pause) => limiter.pause_for_async(key, pause).await?,
                Verb::Resume => limiter.resume_async(key).await?,
                _ => return Rc::clone(&self.direct).call(call).await,
            }
            Ok(Answer::Done)
        })
    }
}

struct ByWaitLayer {
    direct: Rc<dyn Subject>,
    layer: WaitLayer<Call>,
}

impl Subject for ByWaitLayer {
    fn call(self: Rc<Self>, call: Call) -> Reply {
        let Verb::Wait(wait) = call.verb else { return Rc::clone(&self.direct).call(call) };
        let layer = self.layer.clone().with_cost(move |_| wait.permits);
        let layer = layer.with_max_wait(wait.max_wait()).with_wait_options(move |_| wait.options());
        let service = layer.layer(service_fn(|_| async { Ok::<_, Infallible>(()) }));
        Box::pin(async move {
            let answer = service.oneshot(call).await;
            answer.map(|()| Answer::Done).map_err(|error| *error.downcast().unwrap())
        })
    }
}

struct ByRateLimitLayer {
    direct: Rc<dyn Subject>,
    layer: RateLimitLayer,
    /// A spend stays in the service until it is cancelled. It then fails, and the layer refunds it.
    in_service: RefCell<BTreeMap<usize, InService>>,
}

/// A request's key, the signal for it to fail, and its response.
type InService = (u8, Arc<Notify>, Reply);

impl Subject for ByRateLimitLayer {
    fn call(self: Rc<Self>, call: Call) -> Reply {
        let layer = self.layer.clone();
        match call.verb {
            Verb::Try(permits, _) => send(layer, call, permits, || async {}),
            Verb::Wait(wait) => {
                let layer = layer.with_max_wait(wait.max_wait());
                send(
                    layer.with_wait_options(move |_| wait.options()),
                    call,
                    wait.permits,
                    || async {},
                )
            }
            Verb::Spend(permits) => Box::pin(self.spend(call, permits)),
            Verb::Settle(number, true_cost) => match self.in_service.borrow_mut().remove(&number) {
                Some((key, may_fail, reply)) if key == call.key && true_cost.is_none() => {
                    may_fail.notify_one();
                    Box::pin(async {
                        let answer = reply.await;
                        // The layer does not wait for a refund on Redis.
                        tokio::task::yield_now().await;
                        answer
                    })
                }
                _ => Box::pin(async { Ok(Answer::NoSuchVerb) }),
            },
            _ => Rc::clone(&self.direct).call(call),
        }
    }
}

impl ByRateLimitLayer {
    async fn spend(self: Rc<Self>, call: Call, permits: u64) -> Result<Answer, Denied> {
        let [has_arrived, may_fail] = [(); 2].map(|()| Arc::new(Notify::new()));
        let (spent, number, key) = (Arc::new(OnceLock::new()), call.number, call.key);
        let (observed, signals) = (Arc::clone(&spent), [&has_arrived, &may_fail].map(Arc::clone));
        let layer = self.layer.clone().with_refund(|response| response.status.is_server_error());
        let layer = layer.with_observer(move |decision| {
            let (quotas, balances) = (decision.quotas().to_vec(), decision.balances().to_vec());
            _ = observed.set(Answer::Spent { quotas, balances, waited: decision.waited() });
        });
        let mut reply = send(layer, call, permits, move || {
            let [has_arrived, may_fail] = signals.clone();
            async move {
                has_arrived.notify_one();
                may_fail.notified().await;
            }
        });
        tokio::select! {
            biased;
            refusal = &mut reply => return refusal,
            () = has_arrived.notified() => {}
        }
        self.in_service.borrow_mut().insert(number, (key, may_fail, reply));
        Ok(spent.get().unwrap().clone())
    }
}

fn call_in(request: &Parts) -> &Call {
    request.extensions.get().unwrap()
}

/// Sends `call` through the layer, to a service that does `work` and then reports a failure.
fn send<F: Future<Output = ()> + Send + 'static>(
    layer: RateLimitLayer,
    call: Call,
    permits: u64,
    work: impl Fn() -> F + Clone + Send + 'static,
) -> Reply {
    let inner = service_fn(move |_| {
        let work = work();
        async {
            work.await;
            Response::builder().status(StatusCode::BAD_GATEWAY).body(None)
        }
    });
    let layer = layer.with_cost(move |_| permits);
    let layer = layer.with_refusal(|_: &Parts, denied: &Denied| Response::new(Some(*denied)));
    let request = Request::builder().extension(call).body(()).unwrap();
    Box::pin(async move {
        let response = layer.layer(inner).oneshot(request).await.unwrap();
        response.into_body().map_or(Ok(Answer::Done), Err)
    })
}
