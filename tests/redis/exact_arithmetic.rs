//! The script's verdicts against the exact model. Each call is a new instance's, so no copy answers it.

use num_traits::ToPrimitive;
use tokio::time::{Instant, advance};

use super::exact::{Limit, Model, Policy, exact};
use super::mock_time::{MockTime, START};
use super::*;

fn up_to(random: &mut fastrand::Rng, most: u64) -> u64 {
    (random.u64(..=most) >> random.u32(..=most.max(1).ilog2())).max(1)
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_permit_is_granted_from_the_exact_microsecond_and_the_key_lives_until_it_is_full() {
    let (server, mut ties) = (Server::start(), 0);
    for seed in 0..80 {
        let random = &mut fastrand::Rng::with_seed(seed);
        let period_millis = random.choice([1, 1000, 60_000, 86_400_000]).unwrap();
        // Tenths of a permit, so that half of the rates are no whole number and no binary fraction.
        let tenths = (9 + up_to(random, 10_000)) * if seed % 2 == 0 { 10 } else { 1 };
        let burst = up_to(random, (tenths * 2).min((1 << 51) / (period_millis * 1000)));
        let rate = format!("{}.{}/{period_millis}ms", tenths / 10, tenths % 10);
        let (policy, text) = match seed % 3 {
            0 => (Policy::PayLater, format!("{rate} smooth burst {burst} initial {burst}")),
            _ => (Policy::PayFirst, format!("{rate} burst {burst}")),
        };
        let interval = exact(period_millis * 10_000) / exact(tenths);
        let interval_micros = interval.ceil().to_u64().unwrap();
        let mut model =
            Model::new(Limit { policy, interval, burst: exact(burst) }, exact(burst), &exact(0));
        let (time, start) = (MockTime::new(&server), Instant::now());
        let now = || exact(start.elapsed().as_micros() as u64);

        for step in 0..20 {
            let span_micros = interval_micros * if random.bool() { 3 } else { burst };
            advance(Duration::from_micros(up_to(random, span_micros) - 1)).await;
            let request = up_to(random, burst);
            let wait_micros = model.wait(request, &now()).ceil().to_u64().unwrap();
            if wait_micros > 1 {
                // A rate with a fraction is high by one part in 2⁴⁰, which shows only after days.
                let early = Duration::from_micros(
                    1 + if !tenths.is_multiple_of(10) {
                        1 + ((interval_micros * burst * 20) >> 39)
                    } else {
                        0
                    },
                );
                advance(Duration::from_micros(wait_micros).saturating_sub(early)).await;
                let denied = time.limiter(&text).try_acquire_n("k", request).await.unwrap_err();
                assert!(denied.retry_after() <= Some(early), "{text}, step {step}: {denied}");
                ties += 1;
            }
            advance(Duration::from_micros(model.wait(request, &now()).ceil().to_u64().unwrap()))
                .await;
            assert!(
                time.limiter(&text).try_acquire_n("k", request).await.is_ok(),
                "{text}, step {step}"
            );
            model.take(request, &now());

            let full_at =
                START + Duration::from_micros(model.rested_at().to_integer().to_u64().unwrap());
            let expiry = millis(server.query(&["GET", "tickbucket:test:k expiry"]));
            assert!((full_at..full_at + millis(1005)).contains(&expiry), "{text}, step {step}");
        }
    }
    assert!(ties > 300, "{ties}");
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn instances_that_disagree_stay_within_the_larger_burst_and_rate() {
    let server = Server::start();
    for seed in 0..40 {
        let random = &mut fastrand::Rng::with_seed(seed);
        let texts = [(); 2].map(|()| {
            let period_millis = random.choice([100, 1000, 7000]).unwrap();
            format!("{}/{period_millis}ms burst {}", up_to(random, 100), up_to(random, 100))
        });
        let (time, start, mut released) = (MockTime::new(&server), Instant::now(), Vec::new());
        for _ in 0..100 {
            if random.u8(..4) == 0 {
                advance(Duration::from_micros(up_to(random, 2_000_000))).await;
            }
            let limiter = time.limiter(&texts[random.usize(..2)]);
            let permits = up_to(random, limiter.quota().burst() as u64);
            if limiter.try_acquire_n("k", permits).await.is_ok() {
                released.push((start.elapsed().as_secs_f64(), permits));
            }
        }
        let [first, second] = [0, 1].map(|index| quota(&texts[index]));
        let (burst, rate) = (first.burst().max(second.burst()), first.rate().max(second.rate()));
        assert!(!released.is_empty());
        for (index, (start, _)) in released.iter().enumerate() {
            let mut total = 0;
            for (end, permits) in &released[index..] {
                total += permits;
                let most = burst + rate * (end - start + 1e-6);
                assert!(total as f64 <= most, "{texts:?}: {total} from {start} to {end}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_clock_that_steps_back_delays_and_opens_no_window_again() {
    let server = Server::start();
    for (text, wait) in [("1/h", HOUR + SECOND * 2), ("1/s fixed", SECOND * 3)] {
        let time = MockTime::new(&server);
        advance(SECOND * 2).await;
        time.limiter(text).try_acquire("k").await.unwrap();
        let value = stored(&server);
        let earlier = MockTime::new(&server);
        store(&server, &value);
        assert_eq!(retry_after(&earlier.limiter(text), 1).await, wait);
    }
}
