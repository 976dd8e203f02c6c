use tickbucket::Plan;

use super::*;

#[test]
fn more_ways_of_writing_a_quota_read_as_the_plain_one() {
    let at_most = Quota::at_most(60, SECOND * 60, 10).unwrap();
    for (text, expected) in [
        ("\u{feff}100/s\r\n", quota("100/s")),
        ("9/day Fixed Window", quota("9/day fixed")),
        ("9/day fixed-window", quota("9/day fixed")),
        ("40000 tpm", quota("40000/min")),
        ("40k TPD", quota("40000/day")),
        ("100 per 1h30m", quota("100/90min")),
        ("100/1 h 30 min burst 3 slack 1s500ms", quota("100/90min burst 3 slack 1500ms")),
        ("At Most 60 per minute, burst 10", at_most),
        // What the first release wrote for it.
        ("51/60000060002ns burst 10", at_most),
    ] {
        assert_eq!(text.parse(), Ok(expected), "{text:?}");
    }
    for text in [
        "at most 60/min burst 10",
        "at most 5/1500ms burst 5 initial 0 slack 1s",
        "10/2000s burst 3",
    ] {
        assert_eq!(quota(text).to_string(), text);
    }
    for (text, cause) in [
        ("at most 60/min", "needs a burst"),
        ("at most 6.5/min burst 1", "whole"),
        ("at most 6/min burst 7", "from 1 to the 6"),
        ("at most 6/min burst 2 smooth", "no other policy"),
        ("10/s, 1000/day", "\";\" between"),
        ("10/s burst 2 and 1000 per day", "a plan"),
        ("5/30m1h", "larger to smaller"),
        ("5/36525d1s", "100 years"),
    ] {
        let message = text.parse::<Quota>().unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_plan_reads_as_people_type_it_and_writes_one_form() {
    let plan = Plan::new(["10/s burst 5", "1000/day fixed"].map(quota)).unwrap();
    assert_eq!(plan.to_string(), "10/s burst 5; 1000/day fixed");
    for text in [
        &plan.to_string(),
        "10/S;BURST 5;1000 per Day FIXED;",
        "10/s burst 5\r1000/day fixed\r",
        "10/s\u{2028}burst 5\u{85}1000/day fixed",
        "\u{feff}\n10/s burst 5\r\n\r\n1k/day fixed\n",
    ] {
        assert_eq!(text.parse().as_ref(), Ok(&plan), "{text:?}");
    }
    assert_eq!("10/s; burst; 5".parse::<Plan>().unwrap().quotas(), [quota("10/s burst 5")]);
    #[cfg(feature = "serde")]
    assert_eq!(serde_json::from_str::<Plan>(&serde_json::to_string(&plan).unwrap()).unwrap(), plan);
}

#[test]
fn a_typo_in_a_plan_names_its_part() {
    for (text, causes) in [
        ("10/s; 1000/dya fixed", ["part 2", "1000/dya fixed"]),
        ("10/x; 1000/day", ["part 1", "10/x"]),
        ("10/min; 5s", ["part 2", "5s"]),
        ("10/s; 5/min; brust 5", ["part 3", "brust 5"]),
        ("10/s; 5/min warmup 1s", ["part 2", "warm-up"]),
        ("5/s smooth", ["5/s smooth", "initial 5"]),
        ("10/s 1000/day", ["second rate", "\";\""]),
        (" ; ", ["expected", "a rate"]),
        (&"1/s;".repeat(9), ["1 to 8", "quotas"]),
        (&"1/s;".repeat(1 << 20), ["at most", "4096 bytes"]),
    ] {
        let message = text.parse::<Plan>().unwrap_err().to_string();
        assert!(causes.iter().all(|cause| message.contains(cause)), "{message}");
    }
    assert!(Plan::new([]).is_err() && Plan::new(std::iter::repeat(quota("1/s"))).is_err());
}

#[test]
fn a_plan_that_names_requests_and_a_cost_counts_calls_in_the_first() {
    let (calls, tokens) = (Quota::per_minute(60), Quota::per_minute(40_000));
    for (text, first) in [
        ("60/min counts calls; 40k/min", calls.counting_calls()),
        ("60 rpm; Counts Calls\n40000 tpm\n", calls.counting_calls()),
        ("60 rpm; 40000 tpm", calls.counting_calls()),
        ("60 requests/min; 40k tokens/min", calls.counting_calls()),
        ("60 msgs/min; 40kB/min", calls.counting_calls()),
        ("60 rpm; 40k requests/min", calls),
        ("60 tpm; 40k tokens/min", calls),
        ("60/min; 40k/min", calls),
    ] {
        let plan: Plan = text.parse().unwrap();
        assert_eq!(plan.quotas(), [first, tokens], "{text:?}");
        assert_eq!(plan.to_string().parse(), Ok(plan));
    }
    let plan: Plan = "1M tpd; 3 qps; 9 permits/s; 200 rpd".parse().unwrap();
    assert_eq!(plan.to_string(), "1000000/day; 3/s counts calls; 9/s; 200/day counts calls");
}
