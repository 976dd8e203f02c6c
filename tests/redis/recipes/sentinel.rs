use redis::sentinel::{SentinelClient, SentinelNodeConnectionInfo, SentinelServerType};
use redis::{RedisConnectionInfo, RedisResult, aio::MultiplexedConnection};

pub async fn connect_to_master(sentinels: Vec<String>) -> RedisResult<MultiplexedConnection> {
    let login = RedisConnectionInfo::default().set_username("limiter").set_password("PASSWORD");
    let master = SentinelNodeConnectionInfo::default().set_redis_connection_info(login);
    SentinelClient::build(sentinels, "main", Some(master), SentinelServerType::Master)?
        .get_async_connection()
        .await
}
