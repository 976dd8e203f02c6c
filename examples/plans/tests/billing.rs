//! The monthly allowance, the usage page and refunds.

use serde_json::{Value, json};

use super::*;

/// 28 February 2027, at midnight in New York. February has no 31st.
const BILLING_DATE: Duration = Duration::from_secs(1_803_790_800);

impl Running {
    pub(super) async fn get(&self, path: &str, api_key: &str) -> Response {
        send(self.client.get(format!("{}{path}", self.url)).header("x-api-key", api_key)).await
    }

    pub(super) async fn usage(&self, api_key: &str) -> Value {
        serde_json::from_str(&self.get("/usage", api_key).await.text().await.unwrap()).unwrap()
    }
}

/// An hour before the studio's billing date, with no limit on its rate and 70 requests a month.
fn at_the_end_of_a_month(name: &str) -> Machine {
    let machine = Machine::new(name);
    machine.write("plans.toml", &PLANS.replace("20/s; 5000/month", "unlimited; 70/month"));
    machine.clock.set(BILLING_DATE - HOUR);
    machine
}

#[tokio::test]
async fn the_month_survives_a_restart_and_ends_on_the_billing_date() {
    let machine = at_the_end_of_a_month("month");
    let first = machine.start().await;
    assert_eq!(first.served("studio-key").await, 60);
    first.server.save().unwrap();

    let second = machine.start().await;
    assert_eq!(second.served("studio-key").await, 10);
    assert_eq!(second.data("studio-key").await.headers()["retry-after"], "3600");
    let quota = "70/month fixed from 2027-01-31 in America/New_York";
    let page = json!([{
        "quota": quota,
        "used": 70,
        "remaining": 0,
        "full_after_seconds": 3600,
        "window_ends_after_seconds": 3600,
    }]);
    assert_eq!(second.usage("studio-key").await, page);

    machine.clock.set(BILLING_DATE);
    // Until 31 March, less the hour that summer time skips. The end shows before anything is used.
    let month = &second.usage("studio-key").await[0];
    assert_eq!(month["window_ends_after_seconds"], (31 * 24 - 1) * 3600);
    assert_eq!(month["used"], 0);
    assert_eq!(second.served("studio-key").await, 60);
}

#[tokio::test]
async fn the_usage_page_shows_all_that_was_used_after_a_downgrade() {
    let machine = at_the_end_of_a_month("downgrade");
    let api = machine.start().await;
    assert_eq!(api.served("studio-key").await, 60);
    machine.write("plans.toml", &PLANS.replace("20/s; 5000/month", "10/month"));
    api.server.reload().unwrap();
    let month = &api.usage("studio-key").await[0];
    assert_eq!([&month["used"], &month["remaining"]], [60, 0]);
}

#[tokio::test]
async fn the_usage_page_is_free_and_a_failed_request_is_refunded() {
    let machine = Machine::new("page");
    let api = machine.start().await;
    assert_eq!(api.data("hobby-key").await.status(), 200);
    let page = json!([
        {
            "quota": "2/s",
            "used": 1,
            "remaining": 1,
            "full_after_seconds": 1,
            "window_ends_after_seconds": null,
        },
        {
            "quota": "100/day fixed",
            "used": 1,
            "remaining": 99,
            "full_after_seconds": 86_400,
            "window_ends_after_seconds": 86_400,
        },
    ]);
    for _ in 0..3 {
        assert_eq!(api.get("/broken", "hobby-key").await.status(), 500);
        assert_eq!(api.usage("hobby-key").await, page);
    }
    assert_eq!(api.get("/usage", "no-such-key").await.status(), 401);
}

#[tokio::test]
async fn a_new_billing_date_is_checked_and_gives_no_second_allowance() {
    let machine = at_the_end_of_a_month("date");
    let plans = fs::read_to_string(machine.folder.join("plans.toml")).unwrap();
    let api = machine.start().await;
    assert_eq!(api.served("studio-key").await, 60);
    for (good, bad, cause) in [("01-31", "02-31", "not a date"), ("York", "Yrok", "unknown time")] {
        machine.write("plans.toml", &plans.replace(good, bad));
        let error = api.server.reload().unwrap_err().to_string();
        assert!(error.contains("studio.billed_from") && error.contains(cause), "{error}");
    }
    machine.write("plans.toml", &plans.replace("01-31", "01-27"));
    api.server.reload().unwrap();
    assert_eq!(api.served("studio-key").await, 10);
}

#[tokio::test]
async fn files_from_before_monthly_billing_still_open() {
    let machine = Machine::new("older");
    let plans = r#"
        failed_logins = "5/15min"
        plans = { free = "100/day fixed" }
        customers.hobby = { plan = "free", api_key = "hobby-key", password = "hobby-password" }"#;
    let usage = r#"
        [[usage]]
        customer = "hobby"
        quota = "100/day fixed"
        permits = 93
        at_unix_nanos = 0"#;
    machine.write("plans.toml", plans);
    machine.write("usage.toml", usage);
    assert_eq!(machine.start().await.served("hobby-key").await, 7);
}
