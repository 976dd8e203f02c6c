//! Two instances call one server through a proxy, while a seeded schedule of faults runs.
//!
//! After each fault, the test checks that:
//!
//! - tries and waits are served again within [`RECOVERY_LIMIT`];
//! - every grant that is not marked as the fallback's was charged, and no call ran twice;
//! - a key that the instances share gave no more than its burst;
//! - every wait has ended, and the waiters of both instances got no more than their key's rate;
//! - `failures()` has counted exactly the answers that the fallback gave.
//!
//! A round has each fault twice: with callers that wait for their answers, and with callers that
//! give up early. `FAULT_ROUNDS=40` runs for about ten minutes, and `FAULT_SEED=7` picks the seed of
//! the first round. A seed fixes the schedule, but not how calls and faults interleave.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;
use futures_util::future::join_all;
use tickbucket::redis::{Fallback, Grant};
use tickbucket::{Denied, WaitOptions};
use tokio::task::block_in_place;
use tokio::time::{Instant, sleep, timeout};

use super::proxy::Proxy;
use super::*;

const DEADLINE: Duration = Duration::from_millis(300);
/// The manual promises two deadlines, a rest of 100 ms and 2 s until the next attempt to connect,
/// which come to 2.7 s. The remainder is for connecting, and for the call itself.
const RECOVERY_LIMIT: Duration = Duration::from_secs(4);
const CALLERS_PER_INSTANCE: usize = 3;
/// Each key's burst. It earns one permit a day, so what it lacks is exactly what it was charged.
const BURST: u64 = 100;
/// Less than half of the smallest take, so that two refunds cannot be mistaken for anything else.
const REFUND_PERMITS: u64 = 3;
const WAITERS_PER_INSTANCE: usize = 4;
/// The first quota makes callers wait. The second earns nothing in a test, and so counts the charges.
const PACED_PLAN: &str = "100/s burst 3; 1/day burst 30000";
const MAX_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
enum Fault {
    /// The open connections lose everything for good, and new ones work.
    SilentConnections,
    /// As above, and so do all connections that are made while the fault lasts.
    SilentNetwork,
    /// The server stops, and then runs all that it was sent meanwhile.
    StalledServer,
    /// Connections are closed again and again, at any point of a call.
    Resets,
    /// Connections are closed after the server has run a command, and before its reply.
    LostReplies,
    SlowReplies {
        delay_millis: u64,
    },
    /// The server is killed, and comes back with its data.
    Restart,
}

#[derive(Clone, Copy, Debug)]
struct Step {
    fault: Fault,
    lasts_millis: u64,
    /// Whether every call is cancelled within half a deadline, until service is back.
    callers_give_up: bool,
}

fn schedule(rng: &mut Rng) -> Vec<Step> {
    let mut steps = Vec::new();
    for callers_give_up in [false, true] {
        for fault in [
            Fault::SilentConnections,
            Fault::SilentNetwork,
            Fault::StalledServer,
            Fault::Resets,
            Fault::LostReplies,
            Fault::SlowReplies { delay_millis: rng.u64(50..500) },
            Fault::Restart,
        ] {
            steps.push(Step { fault, lasts_millis: rng.u64(100..900), callers_give_up });
        }
    }
    rng.shuffle(&mut steps);
    steps
}

enum EitherLimiter {
    Quota(RedisLimiter),
    Plan(RedisPlanLimiter, Plan),
}

impl EitherLimiter {
    fn new(url: &str, has_plan: bool, fallback: Fallback) -> Self {
        let text = format!("1/day burst {BURST}");
        if has_plan {
            let limiter = RedisPlanLimiter::new(url, "test").unwrap().with_deadline(DEADLINE);
            Self::Plan(limiter.with_fallback(fallback).unwrap(), plan(&text))
        } else {
            let limiter = RedisLimiter::new(url, "test", quota(&text)).unwrap();
            Self::Quota(limiter.with_deadline(DEADLINE).with_fallback(fallback).unwrap())
        }
    }

    async fn take(&self, key: &str, permits: u64) -> Result<Grant, Denied> {
        match self {
            Self::Quota(limiter) => limiter.try_acquire_n(key, permits).await,
            Self::Plan(limiter, plan) => limiter.try_acquire_n(key, plan, permits).await,
        }
    }

    async fn refund(&self, key: &str) -> Result<(), Denied> {
        match self {
            Self::Quota(limiter) => limiter.refund(key, REFUND_PERMITS).await,
            Self::Plan(limiter, plan) => limiter.refund(key, plan, REFUND_PERMITS).await,
        }
    }

    fn failures(&self) -> (u64, Option<String>) {
        match self {
            Self::Quota(limiter) => (limiter.failures(), limiter.last_failure()),
            Self::Plan(limiter, _) => (limiter.failures(), limiter.last_failure()),
        }
    }
}

/// A limiter behind the proxy, and what its callers have seen.
struct Instance {
    limiter: EitherLimiter,
    fallback: Fallback,
    fallback_answers: Cell<u64>,
    /// Whether the server has granted a call that began after the fault ended.
    is_served: Cell<bool>,
    /// The limiter that callers wait on, and whether it has been served likewise.
    paced: RedisPlanLimiter,
    is_wait_served: Cell<bool>,
}

/// What the callers and the fault share during one step.
struct Scene {
    step: Step,
    shared_key: String,
    shared_granted_permits: Cell<u64>,
    paced_key: String,
    /// The permits that the server granted to waiters.
    waited_permits: Cell<u64>,
    /// The permits of waits that fell back or were given up, each of which may have been charged once.
    doubtful_permits: Cell<u64>,
    has_fault_ended: Cell<bool>,
    is_over: Cell<bool>,
}

/// A take and perhaps a refund, on a key that nothing else uses. So a call that was charged without
/// being granted cannot hide another that was granted without being charged.
#[derive(Debug)]
struct Visit {
    key: String,
    permits: u64,
    is_granted: bool,
    /// The permits that a refund may have given back, given what its caller heard.
    possible_refunds: &'static [u64],
}

impl Instance {
    /// The server's answer. `None` if the fallback answered, or the caller gave up.
    async fn call<T>(
        &self,
        patience: Duration,
        call: impl Future<Output = Result<T, Denied>>,
        is_fallback: impl Fn(&T) -> bool,
    ) -> Option<Result<T, Denied>> {
        let answer = timeout(patience, call).await.ok()?;
        if answer.as_ref().map_or_else(|denied| denied.reason() == Reason::Unavailable, is_fallback)
        {
            self.fallback_answers.set(self.fallback_answers.get() + 1);
            return None;
        }
        Some(answer)
    }

    async fn run_caller(&self, scene: &Scene, mut rng: Rng) -> Vec<Visit> {
        let mut visits = Vec::new();
        while !scene.is_over.get() {
            sleep(Duration::from_millis(rng.u64(1..20))).await;
            let patience = match scene.step.callers_give_up {
                true => DEADLINE / 2 / (1 << rng.u32(0..8)),
                false => HOUR,
            };
            let permits = rng.u64(10..20);
            if rng.u8(..4) == 0 {
                let take = self.limiter.take(&scene.shared_key, permits);
                if let Some(Ok(_)) = self.call(patience, take, Grant::is_fallback).await {
                    scene.shared_granted_permits.set(scene.shared_granted_permits.get() + permits);
                }
                continue;
            }
            let (key, is_after_fault) = (rng.u64(..).to_string(), scene.has_fault_ended.get());
            let take = self.limiter.take(&key, permits);
            let answer = self.call(patience, take, Grant::is_fallback).await;
            let is_granted = answer.map(|answer| answer.expect("a new key is full")).is_some();
            self.is_served.set(self.is_served.get() || (is_granted && is_after_fault));
            let mut possible_refunds = &[0][..];
            // Under `Allow`, a caller cannot tell who answered a refund.
            if is_granted && self.fallback == Fallback::Refuse {
                possible_refunds =
                    match self.call(patience, self.limiter.refund(&key), |()| false).await {
                        Some(answer) => answer.map(|()| &[REFUND_PERMITS]).unwrap(),
                        None => &[0, REFUND_PERMITS],
                    };
            }
            visits.push(Visit { key, permits, is_granted, possible_refunds });
        }
        visits
    }

    async fn run_waiter(&self, scene: &Scene, mut rng: Rng) {
        let plan = plan(PACED_PLAN);
        while !scene.is_over.get() {
            sleep(Duration::from_millis(rng.u64(1..20))).await;
            let (permits, is_after_fault) = (rng.u64(1..=3), scene.has_fault_ended.get());
            let options = WaitOptions::new().with_max_wait(MAX_WAIT).with_tenant(rng.u64(..2));
            let wait = self.paced.acquire_async_with(&scene.paced_key, &plan, permits, options);
            let gives_up = scene.step.callers_give_up && rng.bool();
            let patience = if gives_up { DEADLINE / (1 << rng.u32(0..8)) } else { PATIENT };
            let tally = match timeout(patience, wait).await {
                Ok(Ok(grant)) if !grant.is_fallback() => {
                    self.is_wait_served.set(self.is_wait_served.get() || is_after_fault);
                    &scene.waited_permits
                }
                Ok(Err(denied)) if denied.reason() == Reason::NotYet => continue,
                Ok(Err(denied)) if denied.reason() != Reason::Unavailable => panic!("{denied}"),
                Err(_) if !gives_up => panic!("a wait has hung"),
                _ => &scene.doubtful_permits,
            };
            tally.set(tally.get() + permits);
        }
    }
}

/// Brings the fault about, and ends it when its time is up.
async fn inflict(step: Step, server: &mut Server, proxy: &Proxy) {
    let lasts = Duration::from_millis(step.lasts_millis);
    let again_and_again = async |act: &dyn Fn()| {
        for _ in 0..step.lasts_millis / 20 {
            act();
            sleep(Duration::from_millis(20)).await;
        }
    };
    match step.fault {
        Fault::SilentConnections => proxy.silence_open_connections(),
        Fault::SilentNetwork => {
            proxy.silent_below.store(u64::MAX, Relaxed);
            // Long enough for the limiters to connect again, so that their attempts hang.
            sleep(lasts.max(2 * DEADLINE)).await;
            proxy.silence_open_connections();
        }
        Fault::StalledServer => {
            server.signal("STOP");
            sleep(lasts).await;
            server.signal("CONT");
        }
        Fault::Resets => again_and_again(&|| proxy.reset_connections()).await,
        Fault::LostReplies => {
            again_and_again(&|| proxy.cuts_next_reply.store(true, Relaxed)).await;
            proxy.cuts_next_reply.store(false, Relaxed);
        }
        Fault::SlowReplies { delay_millis } => {
            proxy.delay_millis.store(delay_millis, Relaxed);
            sleep(lasts).await;
            proxy.delay_millis.store(0, Relaxed);
        }
        Fault::Restart => {
            block_in_place(|| server.stop());
            sleep(lasts).await;
            block_in_place(|| server.restart());
        }
    }
}

/// Waits until both instances are served. Time is counted in turns of a 10 ms sleep and a trip to
/// the server, so that it passes more slowly on a machine that is too busy to run the test.
async fn await_recovery(instances: &[Instance], auditor: &RedisLimiter) {
    let (turn, mut waited) = (Duration::from_millis(10), Duration::ZERO);
    while let Some(unserved) =
        instances.iter().find(|it| !(it.is_served.get() && it.is_wait_served.get()))
    {
        assert!(waited < RECOVERY_LIMIT, "no service: {:?}", unserved.limiter.failures());
        sleep(turn).await;
        waited += turn * u32::from(auditor.available("any").await.is_ok());
    }
    println!("  service was back after {waited:?}");
}

async fn run_round(seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let steps = schedule(&mut rng);
    // The test harness shows what was printed if the test fails.
    println!("FAULT_SEED={seed}");
    steps.iter().enumerate().for_each(|(index, step)| println!("{index:2}: {step:?}"));

    // The server writes each change to its log before it replies, so a kill loses no charge.
    let mut server = Server::start_with(&["--appendonly", "yes", "--appendfsync", "no"]);
    let (proxy, url) = Proxy::to(&server).await;
    let mut fallbacks = [Fallback::Allow, Fallback::Refuse];
    fallbacks.rotate_left((seed % 2) as usize);
    let instances = [false, true].map(|has_plan| {
        let fallback = fallbacks[usize::from(has_plan)];
        let limiter = EitherLimiter::new(&url, has_plan, fallback);
        let paced = RedisPlanLimiter::new(&url, "test").unwrap().with_deadline(DEADLINE);
        Instance {
            limiter,
            fallback,
            fallback_answers: 0.into(),
            is_served: false.into(),
            paced: paced.with_fallback(fallback).unwrap(),
            is_wait_served: false.into(),
        }
    });
    // It goes round the proxy, and reads what the server holds.
    let auditor = limiter(&server, &format!("1/day burst {BURST}"));
    let charged_permits = async |key: &str| BURST - auditor.available(key).await.unwrap();

    for (index, step) in steps.into_iter().enumerate() {
        println!("step {index}");
        let scene = Scene {
            step,
            shared_key: format!("shared {index}"),
            shared_granted_permits: 0.into(),
            paced_key: format!("paced {index}"),
            waited_permits: 0.into(),
            doubtful_permits: 0.into(),
            has_fault_ended: false.into(),
            is_over: false.into(),
        };
        for instance in &instances {
            instance.is_served.set(false);
            instance.is_wait_served.set(false);
        }
        let start = Instant::now();
        let waiters = instances.iter().flat_map(|instance| [instance; WAITERS_PER_INSTANCE]);
        let waiters: Vec<_> = waiters.map(|it| it.run_waiter(&scene, rng.fork())).collect();
        let callers = instances.iter().flat_map(|instance| [instance; CALLERS_PER_INSTANCE]);
        let callers = join_all(callers.map(|instance| instance.run_caller(&scene, rng.fork())));
        let (visits, _, ()) = tokio::join!(callers, join_all(waiters), async {
            // So that the fault meets calls that are under way.
            sleep(Duration::from_millis(50)).await;
            inflict(step, &mut server, &proxy).await;
            scene.has_fault_ended.set(true);
            await_recovery(&instances, &auditor).await;
            scene.is_over.set(true);
        });

        for visit in visits.iter().flatten() {
            let charged = charged_permits(&visit.key).await;
            let is_explained = (u64::from(visit.is_granted)..=1).any(|charges| {
                let mut refunds = visit.possible_refunds.iter();
                refunds.any(|refund| charged + refund == charges * visit.permits)
            });
            assert!(is_explained, "the server has charged {charged} for {visit:?}");
        }
        assert!(scene.shared_granted_permits.get() <= charged_permits(&scene.shared_key).await);
        let (waited, doubtful) = (scene.waited_permits.get(), scene.doubtful_permits.get());
        assert!(
            waited as f64 <= 3.0 + 100.0 * start.elapsed().as_secs_f64(),
            "{waited} is too many"
        );
        let balances = plan_limiter(&server).balances(&scene.paced_key, &plan(PACED_PLAN)).await;
        let charged = balances.unwrap()[1].used();
        println!("  waiters got {waited}, with {doubtful} in doubt, and were charged {charged}");
        assert!((waited..=waited + doubtful).contains(&charged));
        for instance in &instances {
            let (failures, cause) = instance.limiter.failures();
            assert_eq!(failures, instance.fallback_answers.get(), "{cause:?}");
            assert_eq!(cause.is_some(), failures > 0);
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs redis-server"]
async fn under_any_fault_grants_are_charged_fallbacks_are_counted_and_service_returns() {
    let setting = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let first_seed = setting("FAULT_SEED").unwrap_or(0);
    for round in 0..setting("FAULT_ROUNDS").unwrap_or(1) {
        run_round(first_seed + round).await;
    }
}
