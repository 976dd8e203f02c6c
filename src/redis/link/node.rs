//! One server: when its connection is replaced, and when a call may go on the new one.

use std::time::Duration;

use redis::aio::ConnectionLike;
use redis::{Cmd, RedisResult, Value};

use super::connection::{Connection, is_broken, was_turned_away};
use super::deadline::{Deadline, cannot_connect};
use super::keeper::{Keeper, REST};

pub(in crate::redis) struct Node(Keeper<Connection>);

impl Node {
    pub(super) fn new<C, F>(connect: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        C: ConnectionLike + Clone + Send + Sync + 'static,
        F: Future<Output = RedisResult<C>> + Send + 'static,
    {
        Self(Keeper::new(move |_, is_down| {
            let connecting = connect();
            Box::pin(async move {
                let connection = Connection::new(connecting.await.map_err(cannot_connect)?);
                // A stalled server still accepts connections.
                if is_down {
                    connection.probe().await?;
                }
                Ok(connection)
            })
        }))
    }

    /// Sends the command. It goes on a second connection only if it is sure not to have run on the
    /// first: that was closed before the sending, or the server turned the command away.
    pub(super) async fn send(
        &self,
        command: &Cmd,
        is_asking: bool,
        deadline: Deadline,
    ) -> RedisResult<Value> {
        let mut is_first_try = true;
        loop {
            let connection = self.0.get(deadline).await?;
            let (error, was_sent) = match connection.check_open(deadline).await {
                Err(error) => (error, false),
                Ok(()) => match connection.send(command, is_asking, deadline).await {
                    Err(error) if is_broken(&error) => (error, true),
                    reply => return reply,
                },
            };
            // A connection that has worked, or that closed while idle, says little about the server.
            // One that fails from the start shows that the server is sick.
            let is_sick = (was_sent || !is_first_try) && !connection.has_served();
            self.0.discard(&connection, &error, if is_sick { REST } else { Duration::ZERO });
            if !is_first_try || (was_sent && !was_turned_away(&error)) {
                return Err(error);
            }
            is_first_try = false;
        }
    }
}
