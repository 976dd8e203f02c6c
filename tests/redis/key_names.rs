//! Which calls share a key on the server.

use super::*;

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_quota_and_a_plan_that_holds_it_share_one_limit() {
    let server = Server::start();
    for text in ["10/h", "1/h burst 10", "at most 60/h burst 10"] {
        let (lone, plans) = (limiter(&server, text), plan_limiter(&server));
        let (plan, mut passed) = (plan(&format!("{text}; 1000/day")), 0);
        for _ in 0..10 {
            passed += passes(&lone, text, 1).await;
            passed += usize::from(plans.try_acquire(text, &plan).await.is_ok());
        }
        assert_eq!((passed, plans.failures()), (10, 0), "{text}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn names_and_keys_are_data() {
    let server = Server::start();
    let pairs: [(&str, &[u8]); 7] = [
        ("a", b"b:c"),
        ("a:b", b"c"),
        ("a", b"{x}"),
        ("a", b"%7Bx%7D"),
        ("a", b""),
        ("a", b"\xff \r\nFLUSHALL"),
        ("{a}", b""),
    ];
    for expected in [true, false] {
        for (name, key) in pairs {
            let limiter =
                RedisLimiter::new(&format!(" {}\n", server.url()), name, quota("1/h")).unwrap();
            assert_eq!(
                limiter.with_deadline(PATIENT).try_acquire(key).await.is_ok(),
                expected,
                "{name} {key:?}"
            );
        }
    }
    assert!(server.query::<bool>(&["EXISTS", "tickbucket:a:%7Bx%7D"]));
}
