//! A client under two limits, requests and tokens, that settles each call's true cost from the
//! response, and backs off when told to. Twenty batch jobs queue up at once. Two interactive jobs come
//! later with a higher priority, and go first. The API is a mock in this process.
//!
//! `cargo run --release --features tokio --example api_client`

use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tickbucket::{Denied, Quota, RateLimiter, WaitOptions, acquire_all_async_with};
use tokio::task::JoinSet;

/// What a call is expected to use. Only the response says whether it was more or less.
const ESTIMATED_TOKENS: u64 = 250;

const BATCH_JOBS: u64 = 20;
/// When each interactive job comes.
const INTERACTIVE_AFTER: [Duration; 2] = [Duration::from_millis(400), Duration::from_millis(3000)];

enum Response {
    Done { used_tokens: u64 },
    TooManyRequests { retry_after: Duration },
}

/// Has a stricter limit than the client was told of, as real ones sometimes do.
struct MockApi {
    hidden_limit: RateLimiter,
}

impl MockApi {
    async fn call(&self, job: u64) -> Response {
        tokio::time::sleep(Duration::from_millis(20)).await;
        match self.hidden_limit.try_acquire() {
            Ok(()) => Response::Done { used_tokens: 50 + job * 137 % 500 },
            Err(_) => Response::TooManyRequests { retry_after: Duration::from_secs(1) },
        }
    }
}

struct Client {
    api: MockApi,
    requests: RateLimiter,
    tokens: RateLimiter,
    start: Instant,
}

impl Client {
    async fn wait_for_turn(&self, job: u64) -> Result<(), Denied> {
        let is_interactive = job > BATCH_JOBS;
        let options = WaitOptions::new().with_priority(is_interactive.into());
        // Both at one moment: tokens that were held through a pause would all be spent as it ends.
        let costs = [(&self.requests, 1), (&self.tokens, ESTIMATED_TOKENS)];
        let wait = acquire_all_async_with(costs, options).await?;
        if is_interactive {
            let at = self.start.elapsed().as_secs_f64();
            println!(
                "{at:5.2} s  job {job:2} is interactive: it passed the batch, and waited {wait:.0?}"
            );
        }
        Ok(())
    }

    async fn run(&self, job: u64) -> Result<u64, Denied> {
        loop {
            self.wait_for_turn(job).await?;
            let response = self.api.call(job).await;
            let at = self.start.elapsed().as_secs_f64();
            match response {
                Response::Done { used_tokens } => {
                    let (extra, unused) = (
                        used_tokens.saturating_sub(ESTIMATED_TOKENS),
                        ESTIMATED_TOKENS.saturating_sub(used_tokens),
                    );
                    self.tokens.charge(extra)?;
                    self.tokens.refund(unused);
                    let settled = if extra > 0 {
                        format!("charged {extra} more")
                    } else {
                        format!("refunded {unused}")
                    };
                    println!("{at:5.2} s  job {job:2} used {used_tokens} tokens, {settled}");
                    return Ok(used_tokens);
                }
                Response::TooManyRequests { retry_after } => {
                    self.tokens.refund(ESTIMATED_TOKENS);
                    self.requests.pause_for(retry_after)?;
                    println!("{at:5.2} s  job {job:2} got 429, so all pause for {retry_after:?}");
                }
            }
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let client = Arc::new(Client {
        api: MockApi { hidden_limit: RateLimiter::new(Quota::per_second(4).with_burst(6)) },
        requests: RateLimiter::new(Quota::per_second(10).with_burst(3)),
        tokens: RateLimiter::new(Quota::per_second(1500)),
        start: Instant::now(),
    });
    let mut jobs = JoinSet::new();
    let delays = [Duration::ZERO; BATCH_JOBS as usize].into_iter().chain(INTERACTIVE_AFTER);
    for (job, delay) in (1..).zip(delays) {
        let client = Arc::clone(&client);
        jobs.spawn(async move {
            if !delay.is_zero() {
                tokio::time::sleep(delay).await;
            }
            client.run(job).await
        });
    }
    let job_count = jobs.len();
    let used_tokens = jobs.join_all().await.into_iter().sum::<Result<u64, Denied>>()?;
    println!("{job_count} jobs used {used_tokens} tokens in {:.1?}", client.start.elapsed());
    Ok(())
}
