//! Any of the `redis` crate's async connections, behind one type.

use redis::aio::ConnectionLike;
use redis::{Cmd, RedisFuture, Value};

pub(in crate::redis) trait Connection: Send + Sync {
    /// The reply, with an error from the server as an `Err`. `is_asking` is for a cluster's node
    /// that is taking over the key's slot, and serves it only to those who say that they were sent.
    fn send<'a>(&'a self, command: &'a Cmd, is_asking: bool) -> RedisFuture<'a, Value>;
}

impl<C: ConnectionLike + Clone + Send + Sync> Connection for C {
    fn send<'a>(&'a self, command: &'a Cmd, is_asking: bool) -> RedisFuture<'a, Value> {
        let mut connection = self.clone();
        Box::pin(async move {
            let reply = if is_asking {
                let mut both = redis::pipe();
                both.cmd("ASKING").add_command(command.clone());
                connection.req_packed_commands(&both, 0, 2).await?.pop().unwrap_or(Value::Nil)
            } else {
                connection.req_packed_command(command).await?
            };
            match reply {
                Value::ServerError(error) => Err(error.into()),
                reply => Ok(reply),
            }
        })
    }
}
