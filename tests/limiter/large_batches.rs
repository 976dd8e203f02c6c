use super::*;

/// Handles may have 499,872 permits between them, in batches of up to 31,242.
const BYTES: &str = "10GB/s burst 100MB slack 100us";

#[test]
fn a_batch_is_sized_for_the_requests_and_grows_with_them() {
    let (limiter, _) = limiter(BYTES);
    let (mut local, mut spent) = (limiter.local(), 0);
    for (permits, batch) in [(1, 1024), (1500, 31_242), (40_000, 31_242)] {
        local.try_acquire_n(permits).unwrap();
        spent += permits;
        assert_eq!(limiter.available(), 100_000_000 - spent - batch, "{permits}");
    }
    drop(local);
    assert_eq!(limiter.available(), 100_000_000 - spent);
}

#[test]
fn packets_through_handles_get_the_burst_and_no_more_and_follow_a_pause_after_one_batch() {
    let (limiter, clock) = limiter(BYTES);
    let mut locals = [(); 3].map(|()| limiter.local());
    let mut drain = || -> u64 {
        locals
            .iter_mut()
            .map(|local| {
                1500 * std::iter::from_fn(|| local.try_acquire_n(1500).ok()).count() as u64
            })
            .sum()
    };
    assert_eq!(drain(), 99_999_000);
    clock.advance(DAY);
    (0..100).for_each(|_| locals[0].try_acquire_n(1500).unwrap());
    limiter.pause_for(DAY).unwrap();
    assert!(std::iter::from_fn(|| locals[0].try_acquire_n(1500).ok()).count() <= 31_242 / 1500);
}
