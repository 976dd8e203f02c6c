//! Text that release 0.1.2 wrote opens with the meaning that it had there.

use tickbucket::Plan;

use super::*;

/// What a quota does, in the columns of the data file.
fn meaning(quota: Quota) -> String {
    let text = quota.to_string();
    let mut meaning = format!("{:e} {:e} {:?}", quota.rate(), quota.burst(), quota.period());
    if quota == quota.counting_calls() {
        return meaning + " calls";
    }
    let clock = ManualClock::new();
    clock.set(Duration::from_secs(1_800_000_000));
    let limiter = RateLimiter::with_clock(quota, clock);
    let stored = limiter.available();
    meaning += &format!(" {stored}");
    if text.contains(" fixed") {
        limiter.try_acquire_n(stored).unwrap();
        meaning += &format!(" {:?}", limiter.try_acquire().unwrap_err().retry_after());
    }
    meaning
}

fn needs_calendar(text: &str) -> bool {
    ["month", "year", " from ", " in "].iter().any(|word| text.contains(word))
}

#[test]
fn released_text_keeps_its_meaning_and_is_written_the_same() {
    let lines = include_str!("released_text.txt").lines().filter(|line| !line.starts_with('#'));
    let cases: Vec<_> = lines.map(|line| line.split_once(" | ").unwrap()).collect();
    assert_eq!(cases.len(), 750);
    for (text, expected) in cases {
        if needs_calendar(text) && !cfg!(feature = "calendar") {
            continue;
        }
        let (quotas, written) = match text.contains(';') {
            true => text.parse().map(|plan: Plan| (plan.quotas().to_vec(), plan.to_string())),
            false => text.parse().map(|quota: Quota| (vec![quota], quota.to_string())),
        }
        .unwrap();
        let meanings: Vec<_> = quotas.into_iter().map(meaning).collect();
        assert_eq!((written.as_str(), meanings.join("; ").as_str()), (text, expected));
    }
}
