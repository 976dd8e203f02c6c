//! Any of the `redis` crate's async connections, behind one type.

use redis::aio::ConnectionLike;
use redis::{Cmd, RedisFuture, Value};

pub(super) trait Connection: Send + Sync {
    /// The reply, with an error from the server as an `Err`. The future borrows nothing, so that it
    /// can outlive the call that sent the command.
    ///
    /// `is_asking` puts `ASKING` before the command. A cluster's node that is still taking over a
    /// slot serves the slot's keys only after that word.
    fn send(&self, command: Cmd, is_asking: bool) -> RedisFuture<'static, Value>;

    /// Sends a command that changes nothing, to learn whether the connection works. It is `TIME`,
    /// because the `redis` crate's cluster client would send a `PING` to every master.
    fn probe(&self) -> RedisFuture<'static, Value> {
        self.send(redis::cmd("TIME"), false)
    }
}

impl<C: ConnectionLike + Clone + Send + Sync + 'static> Connection for C {
    fn send(&self, command: Cmd, is_asking: bool) -> RedisFuture<'static, Value> {
        let mut connection = self.clone();
        Box::pin(async move {
            let reply = if is_asking {
                let mut both = redis::pipe();
                both.cmd("ASKING").add_command(command);
                connection.req_packed_commands(&both, 0, 2).await?.pop().unwrap_or(Value::Nil)
            } else {
                connection.req_packed_command(&command).await?
            };
            match reply {
                Value::ServerError(error) => Err(error.into()),
                reply => Ok(reply),
            }
        })
    }
}
