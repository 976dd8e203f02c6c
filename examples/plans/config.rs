//! The file of plans and customers.

use std::collections::HashMap;
use std::fs;
use std::path::Path;
use std::sync::{Arc, PoisonError, RwLock};

use serde::Deserialize;
use tickbucket::{Plan, Quota, QuotaError};

use crate::Error;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ConfigFile {
    failed_logins: String,
    plans: HashMap<String, String>,
    customers: HashMap<String, CustomerEntry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CustomerEntry {
    plan: String,
    billed_from: Option<String>,
    api_key: String,
    password: String,
}

/// A file that has been checked from end to end.
pub struct Config {
    text: String,
    pub failed_logins: Plan,
    pub customers_by_api_key: HashMap<String, Arc<Customer>>,
}

pub struct Customer {
    pub name: String,
    pub password: String,
    pub plan: Plan,
}

/// The configuration in force.
pub struct LiveConfig(RwLock<Arc<Config>>);

impl Config {
    fn parse(text: String) -> Result<Self, Error> {
        let file: ConfigFile = toml::from_str(&text)?;
        let plan = |name: &str, text: &str| {
            text.parse::<Plan>().map_err(|error| format!("{name}: {error}"))
        };
        let mut plans = HashMap::new();
        for (name, text) in &file.plans {
            plans.insert(name, plan(&format!("plans.{name}"), text)?);
        }
        let mut customers_by_api_key = HashMap::new();
        for (name, CustomerEntry { plan, billed_from, api_key, password }) in file.customers {
            let Some(mut plan) = plans.get(&plan).cloned() else {
                return Err(format!("customers.{name}: there is no plan {plan:?}").into());
            };
            if let Some(date) = billed_from {
                plan = with_billing_date(&plan, &date)
                    .map_err(|error| format!("customers.{name}.billed_from: {error}"))?;
            }
            if api_key.is_empty() || password.is_empty() {
                return Err(format!("customers.{name}: a secret is empty").into());
            }
            let customer = Arc::new(Customer { name, password, plan });
            if let Some(other) = customers_by_api_key.insert(api_key, customer) {
                return Err(format!("customers.{}: its API key is used twice", other.name).into());
            }
        }
        let failed_logins = plan("failed_logins", &file.failed_logins)?;
        Ok(Self { text, failed_logins, customers_by_api_key })
    }
}

/// Turns `5000/month fixed` into `5000/month fixed from 2027-01-31`, and leaves shorter quotas alone.
fn with_billing_date(plan: &Plan, date: &str) -> Result<Plan, QuotaError> {
    let dated = plan.quotas().iter().map(|quota| {
        let is_in_months = quota.period().is_none() && quota.rate().is_finite();
        if is_in_months { format!("{quota} from {date}").parse() } else { Ok(*quota) }
    });
    Plan::new(dated.collect::<Result<Vec<Quota>, _>>()?)
}

impl LiveConfig {
    pub fn load(path: &Path) -> Result<Self, Error> {
        Ok(Self(RwLock::new(Arc::new(Config::parse(fs::read_to_string(path)?)?))))
    }

    pub fn get(&self) -> Arc<Config> {
        Arc::clone(&self.0.read().unwrap_or_else(PoisonError::into_inner))
    }

    /// The limiters need not be told: a plan comes with each request, and usage carries over.
    pub fn reload(&self, path: &Path) -> Result<(), Error> {
        let text = fs::read_to_string(path)?;
        if text != self.get().text {
            let config = Arc::new(Config::parse(text)?);
            *self.0.write().unwrap_or_else(PoisonError::into_inner) = config;
        }
        Ok(())
    }
}
