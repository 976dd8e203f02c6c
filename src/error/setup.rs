use std::error::Error;
use std::fmt;

use crate::quota::QuotaError;

/// A setting of an adapter that cannot be used, such as a URL, a proxy's address or a quota that
/// the adapter cannot honour. Its message names the cause. Needs the `tower` or `redis` feature.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SetupError {
    message: String,
}

impl SetupError {
    /// An error with this message, for an adapter of your own.
    #[must_use]
    pub fn new(message: String) -> Self {
        Self { message }
    }
}

impl From<QuotaError> for SetupError {
    fn from(error: QuotaError) -> Self {
        Self::new(error.to_string())
    }
}

impl fmt::Display for SetupError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl Error for SetupError {}
