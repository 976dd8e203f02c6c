//! What each customer has used, in a file that outlives the process.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};
use tickbucket::{Clock, PlanLimiter, Timestamp, Usage};

use crate::Error;

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct UsageFile {
    usage: Vec<Row>,
}

#[derive(Deserialize, Serialize)]
struct Row {
    customer: String,
    quota: String,
    permits: u64,
    at_unix_nanos: u64,
}

/// Replaces the file in one step, so that a crash leaves the old one or the new.
pub fn save(limiter: &PlanLimiter<String, impl Clock>, path: &Path) -> Result<(), Error> {
    let rows = limiter.usage().into_iter().map(|(customer, used)| Row {
        customer,
        quota: used.quota().to_string(),
        permits: used.permits(),
        at_unix_nanos: used.at().as_nanos(),
    });
    let mut draft_path = path.as_os_str().to_owned();
    draft_path.push(".new");
    let mut draft = File::create(&draft_path)?;
    draft.write_all(toml::to_string(&UsageFile { usage: rows.collect() })?.as_bytes())?;
    draft.sync_all()?;
    Ok(fs::rename(draft_path, path)?)
}

/// No file means a first start. A damaged one is an error, since it would give the month away.
pub fn restore(limiter: &PlanLimiter<String, impl Clock>, path: &Path) -> Result<(), Error> {
    let text = match fs::read_to_string(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        text => text?,
    };
    for row in toml::from_str::<UsageFile>(&text)?.usage {
        let at = Timestamp::from_nanos(row.at_unix_nanos);
        limiter.restore(&row.customer, &Usage::new(row.quota.parse()?, row.permits, at)?)?;
    }
    Ok(())
}
