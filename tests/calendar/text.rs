//! Calendar quotas as text.

use std::collections::HashSet;

use tickbucket::Plan;

use super::*;

#[test]
fn text_reads_as_people_type_it_and_is_written_one_way() {
    let billed = "5000/month fixed from 2027-01-31T09:30 in America/New_York";
    let cases: [(&str, &[&str]); 8] = [
        (
            "5000/month fixed",
            &[
                "5k/mo fixed",
                "5000 per 1 months, fixed window",
                "5000 requests a month fixed in UTC",
                "5000 monthly fixed from 1970-01-01",
            ],
        ),
        ("9/year fixed", &["9/yr fixed", "9/12 months fixed", "9 annually fixed"]),
        ("9/3month fixed", &["9 every 3 months fixed", "9/quarter fixed", "9/0.25y fixed"]),
        (
            billed,
            &[
                "5000/month in America/New_York from 2027-01-31 09:30 fixed",
                "5000/month, fixed, from: 2027-1-31 at 9:30:00, in=America/New York",
                "5000/month; fixed; from 2027-01-31 T 09:30; in America/New_York;",
            ],
        ),
        (
            "7/week fixed from 2027-01-04",
            &["7/7d fixed from 2027-01-04T00:00", "7 weekly from 2027-01-04 fixed"],
        ),
        ("7/day fixed from 2027-01-04T00:00:01 in Etc/GMT+5", &[]),
        ("7/day fixed in America/Argentina/La_Rioja counts calls", &[]),
        ("1000/day fixed", &["1000/day fixed in UTC", "1000 daily fixed from 1970-01-01"]),
    ];
    for (written, others) in cases {
        for text in others.iter().chain([&written]) {
            let spaced =
                format!("\u{feff} {} \r\n", text.replace('/', " / ").replace(' ', "\u{a0} "));
            for typed in [text.to_string(), text.to_lowercase(), text.to_uppercase(), spaced] {
                assert_eq!(quota(&typed), quota(written), "{typed:?}");
                assert_eq!(quota(&typed).to_string(), written);
            }
        }
    }
}

#[test]
fn a_plan_keeps_a_date_and_a_zone_with_their_quota() {
    let written = "5/month fixed from 2027-01-31; 10/s; 9/day fixed in Europe/Berlin; unlimited";
    for text in [
        written,
        &written.replace("; ", "\r\n"),
        "5/month; fixed; from 2027-01-31; 10/s; 9/day fixed\nin europe/berlin\nunlimited",
    ] {
        assert_eq!(text.parse::<Plan>().unwrap().to_string(), written);
    }
    let message = "10/s; 9/day fixed in Europe/Berlim".parse::<Plan>().unwrap_err().to_string();
    assert!(message.contains("part 2") && message.contains("unknown time zone"), "{message}");
}

#[test]
fn unreadable_text_gets_a_message_that_names_the_cause() {
    for (text, cause) in [
        ("5/month", "\"5000/month fixed\""),
        ("5/year burst 2", "no fixed length"),
        ("at most 5/month burst 2", "no fixed length"),
        ("5/s slack 1 month", "no fixed length"),
        ("5/month fixed burst 2", "no burst"),
        ("5.5/month fixed", "whole number"),
        ("5/1.5 months fixed", "whole number of months"),
        ("5/0 months fixed", "from 1 month"),
        ("5/-1 months fixed", "from 1 month"),
        ("5M/101 years fixed", "to 100 years"),
        ("5/0 days fixed in Europe/Berlin", "period 0ns"),
        ("5/day in Europe/Berlin", "need a fixed window"),
        ("unlimited in UTC", "need a fixed window"),
        ("5/24h fixed in Europe/Berlin", "whole days"),
        ("5/1.5 days fixed from 2027-01-01", "whole days"),
        ("5/day fixed in", "a time zone such as"),
        ("5/day fixed in Berlin", "unknown time zone \"Berlin\""),
        ("5/day fixed in Asia/Nowhere", "tzdata-legacy"),
        ("5/day fixed in +05:30", "IANA name"),
        ("5/day fixed in Etc/Unknown", "unknown time zone"),
        ("5/day fixed in Europe/", "unknown time zone"),
        ("5/day fixed in UTC in UTC", "twice"),
        ("5/day fixed in Europe/Berlin and 10/s", "a plan"),
        ("5/day fixed from", "a date such as"),
        ("5/week fixed from monday", "a date such as"),
        ("5/month fixed from 2027-02-30", "\"2027-02-30\" is not a date"),
        ("5/month fixed from 31/01/2027", "not a date"),
        ("5/month fixed from 2027-01-31T24:00", "not a date"),
        ("5/month fixed from 2027-01-31T", "not a date"),
        ("5/month fixed from 2027-01-31T09:30Z", "zone after \"in\""),
        ("5/month fixed from 2027-01-31 09:30+01:00", "zone after \"in\""),
        ("5/month fixed from 2027-01-31 9:30 pm", "found \"pm\""),
        ("5/month fixed from 27-01-31", "from 1900 to 2399"),
        ("5/month fixed from 2400-01-01", "from 1900 to 2399"),
    ] {
        let message = text.parse::<Quota>().unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn an_old_name_of_a_zone_is_read_or_its_package_is_named() {
    if let Err(error) = "5/day fixed in Asia/Calcutta".parse::<Quota>() {
        assert!(error.to_string().contains("tzdata-legacy"), "{error}");
    }
}

#[test]
fn only_days_and_weeks_have_a_period() {
    let texts = [
        "5/day fixed in Asia/Tokyo",
        "5/2 weeks fixed from 2027-01-04",
        "5/month fixed",
        "5/year fixed",
    ];
    assert_eq!(texts.map(|text| quota(text).period()), [Some(DAY), Some(DAY * 14), None, None]);
}

/// Far more than the table of zones has slots.
#[test]
fn every_customer_can_have_a_billing_time_of_their_own() {
    let quotas = (0..28 * 24 * 60).step_by(2).map(|minute| {
        let (day, hour, minute) = (minute / 1440 + 1, minute / 60 % 24, minute % 60);
        quota(&format!("5/month fixed from 2027-02-{day} {hour}:{minute:02} in Europe/Paris"))
    });
    assert_eq!(quotas.collect::<HashSet<_>>().len(), 20_160);
}

#[test]
fn threads_that_name_zones_in_different_orders_get_equal_quotas() {
    let zones = ["Africa/Cairo", "Asia/Seoul", "Europe/Riga", "America/Lima", "Asia/Dubai"];
    let read = |zone: &&str| quota(&format!("5/day fixed in {zone}"));
    let (forwards, mut backwards) = std::thread::scope(|scope| {
        let backwards = scope.spawn(|| zones.iter().rev().map(read).collect::<Vec<_>>());
        (zones.iter().map(read).collect::<Vec<_>>(), backwards.join().unwrap())
    });
    backwards.reverse();
    assert_eq!(forwards, backwards);
    assert_eq!(forwards.iter().collect::<HashSet<_>>().len(), zones.len());
}
