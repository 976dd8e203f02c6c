//! Random calls on both kinds of bare bucket, with timestamps in any order. Each answer is held
//! against the exact model, and must equal that of a limiter with no slack.

use std::time::Duration;

use tickbucket::{AtomicBucket, Bucket, ManualClock, RateLimiter, Reason, Timestamp};

use super::exact::{Model, Policy, exact};
use super::settings::{Choices, Settings, float};

const CENTURY_NANOS: u64 = 36_525 * 86_400 * 1_000_000_000;
const UNIX_NANOS: u64 = 1_800_000_000_000_000_000;

/// Panics if a call breaks the contract. Returns how many were granted, and how many told to wait.
pub fn run(choices: &mut impl Choices, calls: usize) -> (u64, u64) {
    let Some(settings) = Settings::choose(choices, false) else { return (0, 0) };
    let (limit, quota) = (&settings.limit, settings.quota.prepare().unwrap());
    let (interval_nanos, refill_nanos) = (float(&limit.interval), float(&limit.refill_time()));
    // As far from the last change as the docs allow.
    let reach_nanos = CENTURY_NANOS.min((interval_nanos * 2_f64.powi(62)) as u64);

    let start_nanos = [0, UNIX_NANOS, u64::MAX - UNIX_NANOS][choices.below(3) as usize];
    let (clock, mut changed_nanos) = (ManualClock::new(), start_nanos);
    clock.set(Duration::from_nanos(start_nanos));
    let limiter = RateLimiter::with_clock(settings.quota.with_slack(Duration::ZERO), clock.clone());
    let mut plain: Bucket = quota.bucket(Timestamp::from_nanos(start_nanos));
    let atomic = AtomicBucket::from(plain);
    let mut model = Model::new(limit.clone(), settings.initial.clone(), &exact(start_nanos));
    let (mut latest_nanos, mut grants, mut waits) = (start_nanos, 0, 0);
    let mut log = format!("{} at {start_nanos}", settings.quota);

    for _ in 0..calls {
        let scale_nanos = [interval_nanos * 4.0, interval_nanos, refill_nanos * 2.0, f64::MAX]
            [choices.below(4) as usize];
        let step_nanos = choices.up_to((scale_nanos as u64).clamp(4, reach_nanos));
        let now_nanos = if choices.one_in(4) {
            changed_nanos.saturating_sub(step_nanos)
        } else {
            changed_nanos.saturating_add(step_nanos)
        };
        let now = Timestamp::from_nanos(now_nanos);
        clock.set(Duration::from_nanos(now_nanos));
        let permits =
            if choices.one_in(2) { 1 } else { 1 + choices.up_to(float(&limit.burst) as u64 + 2) };
        let verb = choices.below(8);
        log += &format!("\nverb {verb} for {permits} at {now_nanos}");

        let answers = match verb {
            // The model's time never goes back, and a refund fills a bucket as of its timestamp.
            0 if now_nanos >= latest_nanos => {
                plain.refund(&quota, permits, now);
                atomic.refund(&quota, permits, now);
                limiter.refund(permits);
                model.refund(permits, &exact(now_nanos));
                (changed_nanos, latest_nanos) = (now_nanos, now_nanos);
                continue;
            }
            0 | 1 => {
                let counts = [plain.available(&quota, now), atomic.available(&quota, now)];
                assert_eq!(counts, [limiter.available(); 2], "{log}");
                continue;
            }
            2 => [
                plain.charge(&quota, permits, now),
                atomic.charge(&quota, permits, now),
                limiter.charge(permits),
            ],
            _ => [
                plain.try_acquire_n(&quota, permits, now),
                atomic.try_acquire_n(&quota, permits, now),
                limiter.try_acquire_n(permits),
            ],
        };
        assert_eq!(answers, [answers[2]; 3], "{log}");

        let upfront = exact(if limit.policy == Policy::PayFirst { permits } else { 0 });
        let short_nanos = (model.rested_at() - exact(now_nanos)).max(exact(0));
        let exact_wait_nanos =
            float(&(short_nanos + (upfront - &limit.burst) * &limit.interval)).max(0.0);
        // Two units of time, and the rate's last digits over all the time that is involved.
        let span_nanos = now_nanos.max(latest_nanos).abs_diff(start_nanos) as f64
            + exact_wait_nanos
            + refill_nanos;
        let tolerance_nanos = 1.0
            + settings.unit_nanos * (2.0 + span_nanos / 2_f64.powi(63))
            + span_nanos / 2_f64.powi(50);
        match answers[0].map_err(|denied| (denied.reason(), denied.retry_after())) {
            Ok(()) => {
                assert!(
                    verb == 2 || exact_wait_nanos <= tolerance_nanos,
                    "{exact_wait_nanos} ns early: {log}"
                );
                (changed_nanos, latest_nanos) = (now_nanos, latest_nanos.max(now_nanos));
                model.take(permits, &exact(latest_nanos));
                grants += 1;
            }
            Err((Reason::NotYet, Some(wait))) => {
                let error_nanos = (wait.as_nanos() as f64 - exact_wait_nanos).abs();
                assert!(
                    error_nanos <= tolerance_nanos,
                    "{wait:?} is not {exact_wait_nanos} ns: {log}"
                );
                waits += 1;
            }
            // Refusals for size or for the horizon are the limiter's, which its own trials check.
            Err(_) => {}
        }
    }
    (grants, waits)
}
