//! Old values on the server's own clock, and values that cannot be read. `tests/stored` has the old
//! values that the releases wrote.

use super::mock_time::MockTime;
use super::*;

/// A `tb2` value with the quota `20/day fixed`, of which 1 was used in 1970.
fn second_format() -> Vec<u8> {
    let (day_micros, allowance) = (86_400e6, 20.0);
    let terms = [day_micros, 1.0, allowance / day_micros, allowance, 730_500.0];
    let [at, used] = [1e6, 1.0].map(f64::to_le_bytes);
    [&b"tb2 "[..], &at, &[1, 2], terms.map(f64::to_le_bytes).as_flattened(), &used].concat()
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_value_that_cannot_be_read_fails_every_verb_and_is_left_until_a_reset() {
    let server = Server::start();
    let (limiter, plan) = (plan_limiter(&server), plan("10/h; 20/day fixed"));
    let good = second_format();
    store(&server, &good);
    assert_eq!(limiter.available("k", &plan).await, Ok(10));
    let with =
        |at: usize, number: f64| [&good[..at], &number.to_le_bytes()[..], &good[at + 8..]].concat();
    for (value, reason) in [
        (b"hello".to_vec(), Reason::DamagedState),
        (b"tb1 1 2 3".to_vec(), Reason::DamagedState),
        (b"tb1 1 nan 3 4".to_vec(), Reason::DamagedState),
        (with(4, f64::NAN), Reason::DamagedState),
        (with(22, 0.0), Reason::DamagedState),
        (with(good.len() - 8, -1.0), Reason::DamagedState),
        (good[..good.len() - 1].to_vec(), Reason::DamagedState),
        ([&b"tb1 1 "[..], &[b'9'; 10_000]].concat(), Reason::DamagedState),
        ([&b"tb2 "[..], &vec![1; 2 << 20]].concat(), Reason::DamagedState),
        (b"tb3 x".to_vec(), Reason::DamagedState),
        (b"tb4 ".to_vec(), Reason::DamagedState),
        (b"tb4 \x01".to_vec(), Reason::DamagedState),
        (b"tb5 x".to_vec(), Reason::UnknownFormat),
    ] {
        store(&server, &value);
        let refusals = [
            limiter.try_acquire("k", &plan).await.unwrap_err(),
            limiter.charge("k", &plan, 1).await.unwrap_err(),
            limiter.refund("k", &plan, 1).await.unwrap_err(),
            limiter.available("k", &plan).await.unwrap_err(),
            limiter.pause_for("k", HOUR).await.unwrap_err(),
        ];
        assert_eq!(refusals.map(|denied| denied.reason()), [reason; 5], "{value:?}");
        assert_eq!(stored(&server), value);
    }
    limiter.reset("k").await.unwrap();
    assert_eq!((limiter.available("k", &plan).await, limiter.failures()), (Ok(10), 0));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_first_format_opens_and_anything_else_is_an_error_that_changes_nothing() {
    let server = Server::start();
    let (limiter, name) = (limiter(&server, "1/h burst 10"), "tickbucket:test:k");
    let [seconds, _]: [u64; 2] = server.query(&["TIME"]);
    // Seven permits short, as written under 24 a day.
    server.query::<()>(&["SET", name, &format!("tb1 {seconds}000000 604800000000 86400000000 24")]);
    assert_eq!(limiter.try_acquire("k").await.unwrap().remaining(), Some(2));

    let damaged = [
        "",
        "hello",
        "tb1 1 2 3",
        "tb1 1 nan 3 4",
        "tb1 1 -2 3 4",
        "tb1 1 2 0 4",
        "tb1 1 2 3 inf",
        "tb1 1 1e300 3 4",
        "tb1 99999999999999999 2 3 4",
    ];
    for (value, reason) in damaged
        .map(|value| (value, Reason::DamagedState))
        .into_iter()
        .chain([("tb12 x", Reason::UnknownFormat)])
    {
        server.query::<()>(&["SET", name, value]);
        let denied = limiter.try_acquire("k").await.unwrap_err();
        assert_eq!((denied.reason(), denied.retry_after()), (reason, None), "{value}");
        assert_eq!(server.query::<String>(&["GET", name]), value);
    }
    server.query::<()>(&["LPUSH", "tickbucket:test:list", "x"]);
    assert_eq!(
        (limiter.try_acquire("list").await.unwrap_err().reason(), limiter.failures()),
        (Reason::DamagedState, 0)
    );
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_flipped_bit_is_found_unless_it_is_too_small_to_change_an_answer() {
    let server = Server::start();
    let (time, plan) = (MockTime::new(&server), plan("10/h; 20/day fixed"));
    time.plan_limiter().pause_for("k", SECOND).await.unwrap();
    tokio::time::advance(SECOND).await;
    time.plan_limiter().try_acquire_n("k", &plan, 7).await.unwrap();
    let (good, mut found) = (stored(&server), 0);
    for bit in 0..good.len() * 8 {
        let (limiter, mut value) = (time.plan_limiter(), good.clone());
        value[bit / 8] ^= 1 << (bit % 8);
        store(&server, &value);
        match limiter.try_acquire("k", &plan).await.map_err(|denied| denied.reason()) {
            Ok(grant) => assert_eq!(grant.remaining(), Some(2), "bit {bit}"),
            Err(Reason::UnknownFormat) => assert_eq!(bit / 8, 2, "only the version's digit"),
            Err(reason) => {
                assert_eq!((reason, stored(&server)), (Reason::DamagedState, value), "bit {bit}");
                found += 1;
            }
        }
    }
    assert!(found > good.len() * 6, "{found}");
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_flipped_bit_in_an_old_value_never_reaches_the_fallback() {
    let server = Server::start();
    let time = MockTime::new(&server);
    for good in [second_format(), b"tb1 1814400000000000 420000000 60000000 10".to_vec()] {
        for bit in 0..good.len() * 8 {
            let (limiter, mut value) = (time.limiter("20/day fixed"), good.clone());
            value[bit / 8] ^= 1 << (bit % 8);
            store(&server, &value);
            server.query::<()>(&["DEL", "tickbucket:test:k expiry"]);
            _ = limiter.try_acquire("k").await;
            assert_eq!(limiter.last_failure(), None, "bit {bit} of {good:?}");
        }
    }
}
