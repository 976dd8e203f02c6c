//! Callers of several limiters, with tenants, whose lines disagree on who is first. Each must end, and no
//! two may keep waking each other.

use tickbucket::{WaitOptions, acquire_all_async_with};
use tokio::time::{sleep, timeout};

use super::*;

const QUOTAS: [&str; 5] =
    ["100/s burst 10", "1000/s burst 10", "50/s burst 40", "20/s fixed", "100/s smooth"];
const CALLERS: usize = 40;

#[tokio::test(start_paused = true)]
async fn every_caller_ends_after_few_polls() {
    for seed in 0..40 {
        let (mut random, polls) = (fastrand::Rng::with_seed(seed), Polls::default());
        let limiters = [(); 3].map(|()| limiter(QUOTAS[random.usize(..QUOTAS.len())]));
        let mut tasks = Vec::new();
        for _ in 0..CALLERS {
            let costs = limiters.clone().map(|limiter| (limiter, random.u64(0..6)));
            let options = WaitOptions::new().with_tenant(random.u64(..4));
            let mut wait = Box::pin(polls.of(async move {
                acquire_all_async_with(costs.each_ref().map(|(it, cost)| (&**it, *cost)), options)
                    .await
            }));
            let polls = polls.clone();
            tasks.push(tokio::spawn(std::future::poll_fn(move |context| {
                // Paused time stands still while tasks wake each other, so no timeout would end that.
                assert!(polls.count() < 30 * CALLERS, "seed {seed}");
                wait.as_mut().poll(context)
            })));
            match random.u8(..8) {
                0 => limiters[random.usize(..3)].pause_for(ms(random.u64(..200))).unwrap(),
                1 => limiters[random.usize(..3)].refund(3),
                2 => _ = limiters[random.usize(..3)].try_acquire_n(3),
                _ => sleep(ms(random.u64(..20))).await,
            }
        }
        for task in tasks {
            timeout(ms(100_000), task).await.expect("it ends").unwrap().unwrap();
        }
    }
}
