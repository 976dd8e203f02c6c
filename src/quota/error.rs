use std::error::Error;
use std::fmt;

/// A quota that cannot be built, read or applied. Its message names the cause.
///
/// ```
/// use tickbucket::Quota;
///
/// assert_eq!(
///     Quota::from_rate(-1.0).unwrap_err().to_string(),
///     "rate -1.0 is out of range: it must be 0, or from 1e-8 to 1e12 permits a second",
/// );
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QuotaError {
    message: String,
}

impl QuotaError {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self { message: message.into() }
    }

    pub(crate) fn out_of_range(
        setting: &str,
        value: impl fmt::Debug,
        range: impl fmt::Display,
    ) -> Self {
        Self::new(format!("{setting} {value:?} is out of range: it must be {range}"))
    }
}

impl fmt::Display for QuotaError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl Error for QuotaError {}
