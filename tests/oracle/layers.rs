//! The two layers as subjects. Any verb that a layer lacks goes straight to its limiter.

use std::convert::Infallible;
use std::rc::Rc;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::request::Parts;
use http::{Request, Response, StatusCode};
use tickbucket::Denied;
use tickbucket::tower::{Backend, Global, RateLimitLayer, WaitLayer};
use tokio::sync::Notify;
use tower::{Layer, ServiceExt, service_fn};

use super::script::Front;
use super::subject::{Answer, Call, Reply, Subject, Verb};

pub fn wrap<K: Send + 'static>(
    front: Front,
    limiter: Rc<dyn Subject>,
    backend: impl Backend<K>,
    key: fn(&Call) -> K,
) -> Rc<dyn Subject> {
    match front {
        Front::Direct => limiter,
        Front::WaitLayer => Rc::new((WaitLayer::keyed(backend, key), limiter)),
        Front::RateLimitLayer => {
            Rc::new((RateLimitLayer::keyed(backend, move |request| key(call_in(request))), limiter))
        }
    }
}

pub fn wrap_global(
    front: Front,
    limiter: Rc<dyn Subject>,
    backend: impl Backend<Global>,
) -> Rc<dyn Subject> {
    match front {
        Front::Direct => limiter,
        Front::WaitLayer => Rc::new((WaitLayer::<Call>::global(backend), limiter)),
        Front::RateLimitLayer => Rc::new((RateLimitLayer::global(backend), limiter)),
    }
}

fn call_in(request: &Parts) -> &Call {
    request.extensions.get().unwrap()
}

fn cost(call: &Call) -> u64 {
    match call.verb {
        Verb::Try(permits, _) | Verb::Spend(permits) => permits,
        Verb::Wait(wait) => wait.permits,
        verb => unreachable!("{verb:?} is not a request"),
    }
}

impl Subject for (WaitLayer<Call>, Rc<dyn Subject>) {
    fn call(self: Rc<Self>, call: Call) -> Reply {
        let (layer, limiter) = &*self;
        let Verb::Wait(wait) = call.verb else { return Rc::clone(limiter).call(call) };
        let inner = service_fn(|_| async { Ok::<_, Infallible>(()) });
        let service = layer.clone().with_cost(cost).with_max_wait(wait.max_wait()).layer(inner);
        Box::pin(async move {
            let answer = service.oneshot(call).await;
            answer.map(|()| Answer::Done).map_err(|error| *error.downcast().unwrap())
        })
    }
}

impl Subject for (RateLimitLayer, Rc<dyn Subject>) {
    fn call(self: Rc<Self>, call: Call) -> Reply {
        let (layer, limiter) = &*self;
        match call.verb {
            Verb::Try(..) => send(layer.clone(), call, || async {}),
            Verb::Wait(wait) => {
                send(layer.clone().with_max_wait(wait.max_wait()), call, || async {})
            }
            Verb::Spend(_) => Box::pin(spend(layer.clone(), call)),
            _ => Rc::clone(limiter).call(call),
        }
    }
}

/// Sends `call` through the layer, to a service that does `work` and then reports a failure.
fn send<F: Future<Output = ()> + Send + 'static>(
    layer: RateLimitLayer,
    call: Call,
    work: impl Fn() -> F + Clone + Send + 'static,
) -> Reply {
    let inner = service_fn(move |_| {
        let work = work();
        async {
            work.await;
            Response::builder().status(StatusCode::BAD_GATEWAY).body(None)
        }
    });
    let layer = layer.with_cost(|request| cost(call_in(request)));
    let layer = layer.with_refusal(|_: &Parts, denied: &Denied| Response::new(Some(*denied)));
    let request = Request::builder().extension(call).body(()).unwrap();
    Box::pin(async move {
        let response = layer.layer(inner).oneshot(request).await.unwrap();
        response.into_body().map_or(Ok(Answer::Done), Err)
    })
}

/// A request that stays in the service until its receipt is cancelled, and is then refunded.
async fn spend(layer: RateLimitLayer, call: Call) -> Result<Answer, Denied> {
    let signals = Arc::new([Notify::new(), Notify::new()]);
    let for_service = Arc::clone(&signals);
    let layer = layer.with_refund(|response| response.status.is_server_error());
    let balances = Arc::new(OnceLock::new());
    let observed = Arc::clone(&balances);
    let layer = layer.with_observer(move |decision| _ = observed.set(decision.balances().to_vec()));
    let mut reply = send(layer.with_max_wait(Duration::ZERO), call, move || {
        let signals = Arc::clone(&for_service);
        async move {
            let [has_arrived, may_fail] = &*signals;
            has_arrived.notify_one();
            may_fail.notified().await;
        }
    });
    tokio::select! {
        biased;
        refusal = &mut reply => return refusal,
        () = signals[0].notified() => {}
    }
    Ok(Answer::Spent(
        Box::new(move |_| {
            signals[1].notify_one();
            reply
        }),
        balances.get().unwrap().clone(),
    ))
}
