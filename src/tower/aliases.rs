//! Short names for the trait objects that both layers use.

use std::error::Error;
use std::pin::Pin;

pub(super) type BoxError = Box<dyn Error + Send + Sync>;
pub(super) type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;
pub(super) type FunctionOf<In, Out> = dyn Fn(&In) -> Out + Send + Sync;
