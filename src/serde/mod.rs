//! Quotas and plans in serde, as their text.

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
