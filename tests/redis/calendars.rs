//! Calendar windows on the server's clock. Paused time starts on 1 July 2027 at midnight UTC, which
//! the limiter cannot guess from this machine's clock.

use tokio::time::advance;

use super::mock_time::MockTime;
use super::*;

const DAY: Duration = Duration::from_secs(86_400);

async fn retry_after(limiter: &RedisPlanLimiter, plan: &Plan) -> Duration {
    limiter.try_acquire("k", plan).await.unwrap_err().retry_after().unwrap()
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn each_month_has_its_own_length_for_five_years() {
    let server = Server::start();
    let time = MockTime::new(&server);
    let (lone, plans, plan) =
        (time.limiter("2/month fixed"), time.plan_limiter(), plan("2/month fixed"));
    for month in 6..66 {
        let february = if (2027 + month / 12) % 4 == 0 { 29 } else { 28 };
        let days = [31, february, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31][month % 12];
        assert_eq!(passes(&lone, "lone", 3).await, 2);
        plans.try_acquire_n("k", &plan, 2).await.unwrap();
        assert_eq!(retry_after(&plans, &plan).await, DAY * days);
        advance(DAY * days - SECOND).await;
        assert_eq!(retry_after(&plans, &plan).await, SECOND);
        advance(SECOND).await;
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_day_of_25_hours_is_one_window() {
    let server = Server::start();
    let (limiter, plan) =
        (MockTime::new(&server).plan_limiter(), plan("1/day fixed in Europe/Berlin"));
    // 31 October begins at 22:00 UTC on the 30th.
    advance(DAY * 121 + HOUR * 22).await;
    limiter.try_acquire("k", &plan).await.unwrap();
    assert_eq!(retry_after(&limiter, &plan).await, HOUR * 25);
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_debt_may_span_many_months() {
    let server = Server::start();
    let (limiter, plan) = (MockTime::new(&server).plan_limiter(), plan("10/month fixed"));
    // Twenty months and 3 permits: the next permit is on 1 March 2029.
    let until_march = DAY * (366 + 243);
    for key in ["k", "idle"] {
        limiter.charge(key, &plan, 203).await.unwrap();
    }
    assert_eq!(retry_after(&limiter, &plan).await, until_march);
    advance(until_march - SECOND).await;
    assert_eq!(limiter.acquire_async("k", &plan, 2).await.unwrap().waited(), SECOND);
    assert_eq!(
        (limiter.available("k", &plan).await, limiter.available("idle", &plan).await),
        (Ok(5), Ok(7))
    );
    assert_eq!(limiter.failures(), 0);
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_move_to_another_date_gives_no_second_allowance() {
    let server = Server::start();
    let (first, third) = ("10/month fixed", "10/month fixed from 2027-01-03");
    let time = MockTime::new(&server);
    let (lone, plans) = (time.limiter(first), time.plan_limiter());
    plans.try_acquire_n("k", &plan(first), 8).await.unwrap();
    plans.try_acquire("k", &plan(third)).await.unwrap();
    lone.try_acquire_n("lone", 8).await.unwrap();
    lone.set_quota(quota(third)).unwrap();
    lone.try_acquire("lone").await.unwrap();
    advance(DAY * 2).await;
    assert_eq!(passes(&lone, "lone", 10).await, 2);
    let balance = plans.spend("k", &plan(third), 2).await.balances()[0];
    assert_eq!((balance.remaining(), balance.next_after()), (0, DAY * 29));
    assert_eq!(retry_after(&plans, &plan(third)).await, DAY * 29);
    advance(DAY * 29).await;
    assert_eq!(plans.available("k", &plan(third)).await, Ok(8));
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_spent_key_that_goes_to_and_fro_between_two_zones_is_not_shut_out_for_ever() {
    let server = Server::start();
    let limiter = MockTime::new(&server).plan_limiter();
    let plans = ["10/day fixed", "10/day fixed in Europe/Berlin"].map(plan);
    limiter.try_acquire_n("k", &plans[0], 10).await.unwrap();
    let mut hours = 0;
    while limiter.try_acquire("k", &plans[hours % 2]).await.is_err() && hours < 100 {
        advance(HOUR).await;
        hours += 1;
    }
    assert_eq!(hours, 24);
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_long_pause_ends_in_the_right_month() {
    let server = Server::start();
    let (limiter, plan) = (MockTime::new(&server).plan_limiter(), plan("10/month fixed"));
    limiter.try_acquire_n("k", &plan, 10).await.unwrap();
    // Until 29 February 2032.
    let pause = DAY * 1704;
    limiter.pause_for("k", pause).await.unwrap();
    advance(pause - SECOND).await;
    assert_eq!(limiter.acquire_async("k", &plan, 10).await.unwrap().waited(), SECOND);
    assert_eq!(retry_after(&limiter, &plan).await, DAY);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn with_clocks_that_agree_a_calendar_costs_one_trip() {
    let server = Server::start();
    let (limiter, plan) =
        (plan_limiter(&server), plan("9/year fixed; 9/day fixed in Asia/Kathmandu"));
    for _ in 0..3 {
        limiter.try_acquire("k", &plan).await.unwrap();
    }
    assert_eq!(server.round_trips(), 3);
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn each_use_comes_back_with_its_own_window_and_a_debt_is_a_number_of_permits() {
    let server = Server::start();
    let (limiter, moved) =
        (MockTime::new(&server).plan_limiter(), plan("5000/month fixed from 2027-01-11"));
    advance(DAY * 4).await;
    limiter.try_acquire_n("moved", &plan("5000/month fixed"), 4000).await.unwrap();
    let receipt = limiter.spend("owing", &plan("1M/month fixed"), 1_000_000).await;
    limiter.settle("owing", receipt, 1_000_001).await.unwrap();
    advance(DAY * 7).await;
    limiter.try_acquire("moved", &moved).await.unwrap();
    limiter.try_acquire("owing", &plan("1000/month fixed")).await.unwrap_err();
    advance(DAY * 20).await;
    assert_eq!(limiter.available("moved", &moved).await, Ok(4999));
    assert_eq!(limiter.available("owing", &plan("1000/month fixed")).await, Ok(999));
}

/// Moves the end of the key's one window, as an instance with another zone database would have written it.
fn move_the_end(server: &Server, hours: f64) {
    let mut value = stored(server);
    let number = |at: usize| f64::from_le_bytes(value[at..at + 8].try_into().unwrap());
    let whole = |at: usize| f64::from(u32::from_le_bytes(value[at..at + 4].try_into().unwrap()));
    let end = number(26) + hours * 3600e6;
    let id = (f64::from(value[5]) + 1.0) * number(6) * whole(14);
    let check = id * (number(18) + 1.0) * end * number(34) * (whole(50) + whole(54) + 1.0);
    value[26..34].copy_from_slice(&end.to_le_bytes());
    value[58..].copy_from_slice(&check.to_le_bytes());
    store(server, &value);
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn instances_that_place_a_boundary_an_hour_apart_give_the_allowance_once() {
    let (server, text) = (Server::start(), "10/day fixed in Africa/Casablanca");
    for hours in [-1.0, 1.0] {
        let time = MockTime::new(&server);
        assert_eq!(passes(&time.limiter(text), "k", 11).await, 10);
        let until_boundary = super::retry_after(&time.limiter(text), 1).await;
        let expiry = millis(server.query(&["GET", "tickbucket:test:k expiry"]));
        assert!(expiry >= mock_time::START + until_boundary + DAY);
        move_the_end(&server, hours);
        let mut passed = Vec::new();
        for step in [until_boundary - HOUR / 2, HOUR, HOUR] {
            advance(step).await;
            passed.push(passes(&time.limiter(text), "k", 11).await);
        }
        assert_eq!(passed, [0, 10, 0], "{hours}");
    }

    // The other instance has begun the next day already, and has used 6 of it.
    let time = MockTime::new(&server);
    assert_eq!(passes(&time.limiter(text), "k", 6).await, 6);
    move_the_end(&server, 23.0);
    assert_eq!(passes(&time.limiter(text), "k", 11).await, 4);
    advance(DAY).await;
    assert_eq!(passes(&time.limiter(text), "k", 11).await, 0);
}

#[tokio::test(start_paused = true)]
#[ignore = "needs redis-server"]
async fn a_new_billing_date_with_each_call_mints_nothing_and_leaves_few_counts() {
    let server = Server::start();
    let (time, mut granted) = (MockTime::new(&server), 0);
    for call in 0..150 {
        let plan =
            plan(&format!("100/month fixed from 2027-01-{:02}T{:02}:00", 2 + call % 25, call / 25));
        granted += u32::from(time.plan_limiter().try_acquire("k", &plan).await.is_ok());
        assert!(stored(&server).len() <= 5 + 8 * 61);
    }
    assert_eq!(granted, 100);
}
