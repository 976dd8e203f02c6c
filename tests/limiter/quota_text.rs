use super::*;

fn per_second(permits: u64) -> Quota {
    Quota::new(permits, SECOND).unwrap()
}

#[test]
fn text_reads_the_same_in_any_case_and_spacing() {
    let cases = [
        ("100/s", Quota::per_second(100)),
        ("100 requests per second", Quota::per_second(100)),
        ("100 req/sec, burst=20", Quota::per_second(100).with_burst(20)),
        ("100rps", Quota::per_second(100)),
        ("2.5/s burst 5", Quota::from_rate(2.5).unwrap().with_burst(5)),
        ("90 per minute", Quota::per_minute(90)),
        ("10/5min", Quota::new(10, SECOND * 300).unwrap()),
        ("10 every 1.5 hours", Quota::new(10, SECOND * 5400).unwrap()),
        ("1_000/h", Quota::per_hour(1000)),
        ("1e3 a day", Quota::per_day(1000)),
        ("5/100ms", Quota::new(5, ms(100)).unwrap()),
        ("10k/s", Quota::per_second(10_000)),
        ("2 Gbytes / s", per_second(2_000_000_000)),
        ("500 bytes/s", per_second(500)),
        ("-0/s", Quota::per_second(0)),
        ("unlimited", Quota::unlimited()),
        ("5/s burst 3 smooth", Quota::smooth(5.0).unwrap().with_burst(3)),
        ("5/s leaky queue 10", Quota::leaky(5.0, 10).unwrap()),
        (
            "5/s cold 4 warm-up 2s",
            Quota::warming_up(5.0, SECOND * 2).unwrap().with_cold_factor(4.0).unwrap(),
        ),
        (
            "5/s window 2s initial 1 slack 50us",
            per_second(5)
                .with_burst_window(SECOND * 2)
                .unwrap()
                .with_initial(1)
                .with_slack(ms(1) / 20),
        ),
    ];
    for (text, expected) in cases {
        let spaced = format!("\t {} \r\n", text.replace('/', " / ").replace(' ', "\u{a0} "));
        for typed in [text.to_owned(), text.to_lowercase(), text.to_uppercase(), spaced] {
            assert_eq!(typed.parse(), Ok(expected), "{typed:?}");
        }
    }
}

#[test]
fn unreadable_text_gets_a_message_that_names_the_cause() {
    let too_long = "1".repeat(1 << 20);
    let cases = [
        ("", "expected a rate"),
        ("fast", "found \"fast\""),
        ("100", "expected a period"),
        ("1,5/s", "comma"),
        ("1,000/s", "comma"),
        ("5/s burst 1,000", "comma"),
        ("1.2.3/s", "not a number"),
        ("150Mb/s", "bits"),
        ("150Mib/s", "bits"),
        ("150 mbit/s", "bits"),
        ("150Mbps", "bits"),
        ("-5/s", "rate -5.0"),
        ("1e999/s", "rate inf"),
        ("5/0s", "period 0ns"),
        ("5/-1s", "period -1s"),
        ("5/month", "no fixed length"),
        ("5/fortnight", "unit of time"),
        ("5/s burst", "number after \"burst\""),
        ("5/s burst 2.5", "whole number"),
        ("5/s burst 1 burst 2", "twice"),
        ("5/s burst 1 window 1s", "choose one"),
        ("5/s smooth warmup 1s", "choose one"),
        ("5/s leaky", "needs a queue"),
        ("5/s leaky queue 5000000000", "to 4294967295"),
        ("5/s warmup 1s burst 2", "no burst"),
        ("5/s cold 2", "needs a warm-up"),
        ("infinity", "\"unlimited\""),
        ("10/s 1000/day", "\";\""),
        ("10/1h30m 1000 per day", "\";\""),
        ("5/s brust 2", "found \"brust 2\""),
        ("unlimited smooth", "no policy"),
        (&too_long, "at most 256 bytes"),
    ];
    for (text, cause) in cases {
        let message = text.parse::<Quota>().unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

/// Users store this text, so it must never change.
#[test]
fn display_writes_the_canonical_form() {
    let texts = [
        "100/s",
        "10/5min",
        "2.5/s burst 5",
        "1/1500ms window 2h initial 0 slack 0s",
        "5/s smooth burst 0",
        "5/s leaky queue 10",
        "5/s warmup 0s",
        "5/day warmup 2week cold 2.5 slack 1ns",
        "unlimited burst 3",
    ];
    assert_eq!(texts.map(|text| quota(text).to_string()), texts);
}

#[test]
fn display_round_trips_awkward_quotas() {
    let (changed, _) = limiter("60/min");
    changed.set_rate(1.0 / 3.0).unwrap();
    let quotas = [
        changed.quota(),
        Quota::at_most(60, SECOND * 60, 10).unwrap(),
        Quota::at_most(0, SECOND, 0).unwrap(),
        Quota::at_most(0, SECOND, 5).unwrap(),
        Quota::at_most(1 << 60, YEAR, 1).unwrap(),
        Quota::new(7, YEAR * 20 + Duration::from_nanos(1)).unwrap().with_slack(Duration::MAX),
        Quota::from_rate(1e-8).unwrap().with_burst(u32::MAX),
        Quota::leaky(1e12, u32::MAX).unwrap(),
        Quota::unlimited().with_burst_window(DAY).unwrap(),
    ];
    assert_eq!(quotas.map(|original| quota(&original.to_string())), quotas);
}

#[cfg(feature = "serde")]
#[test]
fn serde_reads_and_writes_the_text() {
    let quota: Quota = serde_json::from_str(r#"" 100 Per Second burst 20\n""#).unwrap();
    assert_eq!(serde_json::to_string(&quota).unwrap(), r#""100/s burst 20""#);
    assert!(serde_json::from_str::<Quota>(r#""1,5/s""#).unwrap_err().to_string().contains("comma"));
}

#[test]
fn a_capital_b_before_ps_is_bytes_a_second() {
    for (text, same) in [
        ("16 kBps", "16kB/s"),
        ("1.1MBps burst 2KiB", "1.1MB/s burst 2KiB"),
        ("2 MiBps", "2MiB/s"),
        ("300 Bps", "300/s"),
        ("at most 16 KBps burst 1k", "at most 16kB/s burst 1k"),
    ] {
        assert_eq!(text.parse(), Ok(quota(same)));
    }
    for text in ["16 kbps", "16 Kbps", "16 KBPS", "16 bps"] {
        assert!(text.parse::<Quota>().unwrap_err().to_string().contains("bits"), "{text}");
    }
}

#[test]
fn ambiguous_text_is_refused_with_the_cause_and_the_spelling_to_use() {
    let cases: [(&[&str], &[&str]); 9] = [
        (
            &["1B tokens/month fixed", "1B tokens/s", "1B/day", "2 B tps", "1b/s", "9M/s burst 1B"],
            &["billions", "\"bytes\"", "\"G\""],
        ),
        (&["50 t/min", "50t/min", "50 T/min"], &["trillions", "\"tokens\""]),
        (&["500m/s", "5/s burst 2m", "3m tokens/day"], &["thousandths", "\"M\""]),
        (&["10.000/day fixed", "5/10.000s"], &["thousands", "write 10_000 or 10"]),
        (&["5/s burst 1.500", "1.500MB/s", "+1.500/s"], &["thousands", "1_500 or", "1.5"]),
        (
            &["1000/M", "25M/50M", "5 per M", "5/s warmup 2M"],
            &["a million", "\"min\" or \"month\""],
        ),
        (&["10kb/s", "10mb/s", "10mib/s", "10Mb/s", "1MB/s burst 2kb"], &["bits", "\"MB/s\""]),
        (&["10,000/day", "5/s burst 1,5"], &["comma", "1_500"]),
        (&["inf", "none", "no limit", "∞"], &["\"unlimited\""]),
    ];
    for (texts, parts) in cases {
        for text in texts {
            let message = text.parse::<Quota>().unwrap_err().to_string();
            assert!(parts.iter().all(|part| message.contains(part)), "{message}");
        }
    }
}

#[test]
fn clear_text_beside_the_ambiguous_keeps_its_meaning() {
    for (text, written) in [
        ("1B/s", "1/s"),
        ("1MB/min burst 512B", "1000000/min burst 512"),
        ("1G tokens/day", "1000000000/day"),
        ("50T/min", "50000000000000/min"),
        ("500M/s", "500000000/s"),
        ("40k/min", "40000/min"),
        ("1.1MB/s burst 64KiB", "1100000/s burst 65536"),
        ("10 MIB/S", "10485760/s"),
        ("2.125/s", "2.125/s"),
        ("0.500/s", "0.5/s"),
        ("1.50/s", "1.5/s"),
        ("1000.000/s", "1000/s"),
        ("5r/m", "5/min"),
        ("10/5m", "10/5min"),
        ("1/1h30m", "1/90min"),
        ("0/ns", "0/ns"),
    ] {
        assert_eq!(quota(text).to_string(), written);
    }
}

#[test]
fn every_kind_of_quota_can_count_calls() {
    for text in [
        "60/min",
        "60/min burst 5 initial 5 slack 1ms",
        "60/min window 2s",
        "at most 60/min burst 10",
        "60/min fixed",
        "5/s smooth",
        "5/s leaky queue 3",
        "5/s warmup 1s cold 2",
        "0/s",
        "unlimited",
    ] {
        let (written, counting) = (format!("{text} counts calls"), quota(text).counting_calls());
        assert_eq!(counting.to_string(), written);
        assert_eq!(counting.period(), quota(text).period());
        for typed in
            [written, format!("{text}, Counting  Requests\n"), format!("{text} COUNTS_CALLS")]
        {
            assert_eq!(typed.parse(), Ok(counting), "{typed:?}");
        }
    }
    for (text, cause) in [
        ("5/s counts", "\"calls\" after \"counts\""),
        ("5/s counts tokens", "found \"tokens\""),
        ("5/s counts calls counts calls", "twice"),
    ] {
        let message = text.parse::<Quota>().unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn modifiers_keep_counting_calls() {
    let counting = Quota::per_second(5).counting_calls();
    let modified = counting.with_burst(2).with_initial(1).with_slack(ms(1)).try_with_burst(3);
    assert_eq!(
        [
            modified,
            counting.with_burst_window(DAY),
            quota("5/s counts calls warmup 1s").with_cold_factor(2.0),
            quota("at most 7/s burst 2 counts calls").try_with_burst(3),
        ]
        .map(|quota| quota.unwrap().to_string()),
        [
            "5/s burst 3 initial 1 slack 1ms counts calls",
            "5/s window 1day counts calls",
            "5/s warmup 1s cold 2 counts calls",
            "at most 7/s burst 3 counts calls",
        ]
    );
}

#[cfg(not(feature = "calendar"))]
#[test]
fn calendar_text_names_the_feature_that_it_needs() {
    for text in ["5/month fixed", "5/day fixed in Europe/Berlin", "5/week fixed from 2027-01-04"] {
        let message = text.parse::<Quota>().unwrap_err().to_string();
        assert!(message.contains("\"calendar\" feature"), "{message}");
    }
}

/// Tries each word in the manual's table of spellings, in the place that its row names.
#[test]
fn each_spelling_in_the_manual_is_read() {
    let manual = include_str!("../../docs/quotas.md");
    for (row, before, after) in [
        ("| Number |", "", "/s"),
        ("| Multiple |", "2", "/h"),
        ("| Bytes |", "2", "/s"),
        ("| Noun |", "2 ", "/s"),
        ("| Per |", "2 ", " s"),
        ("| Unit of time |", "2/", ""),
        ("| Calendar unit |", "20/", " fixed"),
        ("| Whole period |", "20 ", " fixed"),
    ] {
        let line = manual.lines().find(|line| line.starts_with(row)).expect(row);
        let words: Vec<_> = line.split('|').nth(2).unwrap().split('`').skip(1).step_by(2).collect();
        assert!(words.len() > 2, "{row}");
        for word in words {
            if let Err(error) = format!("{before}{word}{after}").parse::<Quota>() {
                let lacks_feature = error.to_string().contains("\"calendar\" feature");
                assert!(lacks_feature && !cfg!(feature = "calendar"), "{error}");
            }
        }
    }
}
