use tickbucket::try_acquire_all;

use super::*;

#[test]
fn a_refused_user_costs_the_global_limit_nothing() {
    let (global, user) = (limiter("1/s burst 10").0, limiter("1/s burst 1").0);
    assert_eq!((0..10).filter(|_| try_acquire_all([(&global, 1), (&user, 1)]).is_ok()).count(), 1);
    assert_eq!(global.available(), 9);
}

#[test]
fn the_longest_wait_is_reported() {
    let (requests, tokens) = (limiter("1/s initial 0").0, limiter("100/s burst 1000 initial 0").0);
    assert_eq!(
        refusal(try_acquire_all([(&requests, 1), (&tokens, 500)])),
        (Reason::NotYet, Some(SECOND * 5))
    );
    assert_eq!(
        refusal(try_acquire_all([(&requests, 1), (&tokens, 5)])),
        (Reason::NotYet, Some(SECOND))
    );
    assert_eq!(
        refusal(try_acquire_all([(&tokens, 5000), (&requests, 1)])),
        (Reason::ExceedsBurst, None)
    );
    assert_eq!(try_acquire_all([(&requests, 0), (&tokens, 0)]), Ok(()));
}

#[test]
fn a_limiter_listed_twice_is_charged_the_sum() {
    let (limiter, _) = limiter("1/s burst 5");
    assert_eq!(try_acquire_all([(&limiter, 1), (&limiter, 2)]), Ok(()));
    assert_eq!(
        refusal(try_acquire_all([(&limiter, 2), (&limiter, 2)])),
        (Reason::NotYet, Some(SECOND * 2))
    );
    assert_eq!(limiter.available(), 2);
}
