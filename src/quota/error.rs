//! The error for a quota or a plan that cannot be used.

use core::error::Error;
use core::fmt::{self, Debug, Display, Write};

#[cfg(target_os = "none")]
use super::inline_text::InlineText as ErrorText;
#[cfg(not(target_os = "none"))]
use std::string::String as ErrorText;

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
    message: ErrorText,
}

impl QuotaError {
    pub(crate) fn new(cause: impl Display) -> Self {
        let mut message = ErrorText::default();
        // Writing fails only where there is no allocator and the text is too long. Its start is then kept.
        let _cut_short = write!(message, "{cause}");
        Self { message }
    }

    pub(crate) fn out_of_range(setting: &str, value: impl Debug, range: impl Display) -> Self {
        Self::new(format_args!("{setting} {value:?} is out of range: it must be {range}"))
    }
}

impl Display for QuotaError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.message.as_str())
    }
}

impl Error for QuotaError {}
