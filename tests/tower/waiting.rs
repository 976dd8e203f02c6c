//! The promises of waiting, for a layer on a quota and on a plan. Time is paused.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;

use futures_util::future::{join, join_all};
use futures_util::{FutureExt, StreamExt, stream};
use tickbucket::{TokioClock, WaitOptions};
use tokio::time::{Instant, sleep, timeout};
use tower::limit::ConcurrencyLimit;

use super::*;

const HOUR: Duration = Duration::from_secs(3600);

type Timed = BoxCloneService<Request<()>, Response<u128>, Infallible>;

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Keyed by path, with the cost in the query. The second has a plan in which only `text` binds.
fn layer_on(is_plan: bool, text: &str) -> RateLimitLayer {
    let layer = if is_plan {
        let plan = plan(&format!("1M/day; {text}"));
        RateLimitLayer::keyed(PlanLimiter::with_clock(TokioClock::new()), move |request| {
            (request.uri.path().to_owned(), plan.clone())
        })
    } else {
        let limiter = KeyedLimiter::with_clock(quota(text), TokioClock::new()).unwrap();
        RateLimitLayer::keyed(limiter, |request| request.uri.path().to_owned())
    };
    layer
        .with_cost(|request| request.uri.query().map_or(1, |cost| cost.parse().unwrap()))
        .with_max_wait(HOUR)
}

/// Answers with the milliseconds at which it was called. `/slow` then takes five seconds.
fn stopwatch() -> Timed {
    let start = Instant::now();
    BoxCloneService::new(service_fn(move |request: Request<()>| async move {
        let called_ms = start.elapsed().as_millis();
        if request.uri().path() == "/slow" {
            sleep(ms(5000)).await;
        }
        Ok(Response::new(called_ms))
    }))
}

fn timed(layer: RateLimitLayer) -> Timed {
    BoxCloneService::new(layer.layer(stopwatch()))
}

async fn served_at(service: &Timed, uri: &str) -> u128 {
    let response = timeout(HOUR, send(service, to(uri))).await.expect("it hangs");
    assert_eq!(response.status(), 200);
    response.into_body()
}

#[tokio::test(start_paused = true)]
async fn cheap_requests_do_not_pass_a_costly_one() {
    for is_plan in [false, true] {
        let service = timed(layer_on(is_plan, "10/s"));
        let sent =
            ["/a?10", "/a?10", "/a", "/a?2", "/b", "/a?0"].map(|uri| served_at(&service, uri));
        assert_eq!(join_all(sent).await, [0, 1000, 1100, 1300, 0, 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_whose_wait_would_be_too_long_is_refused_at_once() {
    for is_plan in [false, true] {
        let service = timed(layer_on(is_plan, "1/s").with_max_wait(ms(2000)));
        let (service, start) = (&service, Instant::now());
        let sent = ["/", "/", "/", "/", "/?2"].map(|uri| async move {
            let response = send(service, to(uri)).await;
            format!("{} at {}", &summary(&response)[..7].trim(), start.elapsed().as_secs())
        });
        assert_eq!(
            join_all(sent).await,
            ["200 | at 0", "200 | at 1", "200 | at 2", "429 | 3 at 0", "429 | at 0"]
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_is_no_longer_polled_holds_nobody_up() {
    for is_plan in [false, true] {
        let service = timed(layer_on(is_plan, "10/s burst 1"));
        served_at(&service, "/").await;
        let mut neglected = pin!(send(&service, to("/")));
        assert!((&mut neglected).now_or_never().is_none());
        assert_eq!(served_at(&service, "/").await, 102);
        assert!((200..=202).contains(&neglected.await.into_body()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_buffered_stream_whose_consumer_also_waits_ends() {
    for is_plan in [false, true] {
        let service = timed(layer_on(is_plan, "10/s burst 1"));
        let mut responses = stream::iter(0..10).map(|_| served_at(&service, "/")).buffered(4);
        let mut last_ms = 0;
        while responses.next().await.is_some() {
            last_ms = served_at(&service, "/").await;
        }
        assert!((1900..3000).contains(&last_ms), "{last_ms}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_dropped_waiter_costs_nobody_anything() {
    for is_plan in [false, true] {
        let service = timed(layer_on(is_plan, "10/s"));
        served_at(&service, "/?10").await;
        let impatient = timeout(ms(300), send(&service, to("/?10")));
        let (dropped, next_ms) = join(impatient, served_at(&service, "/?5")).await;
        assert_eq!((dropped.is_err(), next_ms), (true, 500));
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_is_taken_for_a_request_that_is_not_polled() {
    let service = timed(layer_on(true, "2/s"));
    served_at(&service, "/?2").await;
    let mut neglected = Box::pin(send(&service, to("/")));
    assert!((&mut neglected).now_or_never().is_none());
    assert_eq!(served_at(&service, "/").await, 502);
    drop(neglected);
    assert_eq!(served_at(&service, "/").await, 1000);
}

#[tokio::test(start_paused = true)]
async fn a_waiter_follows_a_refund() {
    for is_plan in [false, true] {
        let service = timed(layer_on(is_plan, "1/min").with_refund(|_| true));
        assert_eq!(
            join_all([(); 3].map(|()| served_at(&service, "/slow"))).await,
            [0, 5000, 10_000]
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_follows_a_change_of_quota_and_a_pause() {
    let limiter = Arc::new(RateLimiter::with_clock(quota("1/min"), TokioClock::new()));
    let service = timed(RateLimitLayer::global(Arc::clone(&limiter)).with_max_wait(HOUR));
    let change = async {
        sleep(ms(1000)).await;
        limiter.pause_for(ms(4000)).unwrap();
        limiter.set_quota(quota("unlimited")).unwrap();
    };
    let sent = join_all([(); 3].map(|()| served_at(&service, "/")));
    assert_eq!(join(sent, change).await.0, [0, 5000, 5000]);
}

#[tokio::test(start_paused = true)]
async fn waiters_on_a_plan_keep_to_all_of_its_quotas() {
    let service = timed(layer_on(true, "10/s burst 1; 3/min fixed"));
    let served_ms = join_all([(); 7].map(|()| served_at(&service, "/"))).await;
    assert_eq!(served_ms, [0, 100, 200, 60_000, 60_100, 60_200, 120_000]);
}

#[tokio::test(start_paused = true)]
async fn a_keys_waiters_follow_the_plan_of_its_latest_request() {
    let (free, paid) = (plan("1/min"), plan("9/min"));
    let layer = RateLimitLayer::keyed(PlanLimiter::with_clock(TokioClock::new()), move |request| {
        ((), if request.uri == "/paid" { paid.clone() } else { free.clone() })
    });
    let service = timed(layer.with_max_wait(HOUR));
    let served_ms = join_all(["/", "/", "/paid"].map(|uri| served_at(&service, uri))).await;
    assert_eq!(served_ms, [0, 0, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_long_queue_takes_a_few_polls_a_grant() {
    for is_plan in [false, true] {
        let service = timed(layer_on(is_plan, "10/s burst 1"));
        let tasks = (0..1000).map(|_| {
            let (mut response, mut polls) = (Box::pin(service.clone().oneshot(to("/"))), 0);
            tokio::spawn(poll_fn(move |context| {
                polls += 1;
                response.poll_unpin(context).map(|response| (response.unwrap().into_body(), polls))
            }))
        });
        for (index, outcome) in (0..).zip(join_all(tasks).await) {
            let (served_ms, polls) = outcome.unwrap();
            assert!(
                served_ms == index * 100 && polls <= 4,
                "{index}: {served_ms} ms, {polls} polls"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn waiters_get_the_full_rate_though_timers_count_in_milliseconds() {
    for (is_plan, text) in [(false, "20000/s burst 1"), (true, "20000/s burst 40")] {
        let service = timed(layer_on(is_plan, text));
        let served_ms = join_all((0..2000).map(|_| served_at(&service, "/"))).await;
        assert!((98..=105).contains(&served_ms[1999]), "{text}: {}", served_ms[1999]);
    }
}

#[tokio::test]
async fn on_the_manual_clock_waiters_move_the_time_no_further_than_they_need() {
    for (layer, clock) in [global("10/s burst 1"), planned("10/s burst 1; 9/h")] {
        let service = timed(layer.with_max_wait(HOUR));
        join_all([(); 5].map(|()| served_at(&service, "/"))).await;
        assert_eq!(clock.elapsed(), ms(400));
    }
}

#[tokio::test(start_paused = true)]
async fn one_keys_waiters_do_not_hold_the_inner_service_from_another() {
    for is_plan in [false, true] {
        let layer = layer_on(is_plan, "1/s").with_max_wait(ms(10_000));
        let service = BoxCloneService::new(layer.layer(ConcurrencyLimit::new(stopwatch(), 2)));
        let sent = ["/a"; 8].into_iter().chain(["/b"]).map(|uri| served_at(&service, uri));
        assert_eq!(join_all(sent).await, [0, 1000, 2000, 3000, 4000, 5000, 6000, 7000, 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_stall_of_the_inner_service_does_not_end_in_a_burst() {
    for is_plan in [false, true] {
        let layer = layer_on(is_plan, "1/s");
        let service = BoxCloneService::new(layer.layer(ConcurrencyLimit::new(stopwatch(), 1)));
        let sent = ["/a", "/a", "/a", "/a", "/slow"].map(|uri| served_at(&service, uri));
        assert_eq!(join_all(sent).await, [0, 5000, 6000, 7000, 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_of_a_higher_priority_goes_first() {
    for is_plan in [false, true] {
        let service = timed(layer_on(is_plan, "1/s").with_wait_options(|request| {
            WaitOptions::new().with_priority(request.uri.query().is_some().into())
        }));
        let sent = ["/a", "/a", "/a", "/a?1"].map(|uri| served_at(&service, uri));
        assert_eq!(join_all(sent).await, [0, 2000, 3000, 1000]);
    }
}

#[tokio::test(start_paused = true)]
async fn tenants_take_turns() {
    for is_plan in [false, true] {
        let service = timed(layer_on(is_plan, "1/s").with_wait_options(|request| {
            WaitOptions::new().with_tenant(request.uri.query().is_some().into())
        }));
        let sent = ["/a", "/a", "/a", "/a", "/a?1", "/a?1"].map(|uri| served_at(&service, uri));
        assert_eq!(join_all(sent).await, [0, 1000, 3000, 5000, 2000, 4000]);
    }
}
