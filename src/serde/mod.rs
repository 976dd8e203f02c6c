//! Quotas and plans in serde, as their text, and rows of usage as their three values.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::plan::Plan;
use crate::quota::Quota;

macro_rules! as_text {
    ($type:ty) => {
        /// Writes the text that `Display` does.
        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        /// Reads the text that `FromStr` does.
        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
            }
        }
    };
}

as_text!(Quota);
as_text!(Plan);

/// Writes a tuple of the quota's text, the permits, and the time in nanoseconds.
#[cfg(feature = "keyed")]
impl Serialize for crate::Usage {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.quota(), self.permits(), self.at().as_nanos()).serialize(serializer)
    }
}

#[cfg(feature = "keyed")]
impl<'de> Deserialize<'de> for crate::Usage {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (quota, permits, at_nanos) = Deserialize::deserialize(deserializer)?;
        Self::new(quota, permits, crate::Timestamp::from_nanos(at_nanos)).map_err(de::Error::custom)
    }
}
