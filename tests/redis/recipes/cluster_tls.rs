use redis::{AsyncConnectionConfig, Client, RedisFuture, RedisResult, TlsCertificates};
use redis::{aio::MultiplexedConnection, io::AsyncDNSResolver};

type Addresses<'a> = Box<dyn Iterator<Item = std::net::SocketAddr> + Send + 'a>;

/// Leads any name to one node.
struct ToNode(String);

impl AsyncDNSResolver for ToNode {
    fn resolve<'a, 'b: 'a>(&'a self, _: &'b str, port: u16) -> RedisFuture<'a, Addresses<'a>> {
        let lookup = tokio::net::lookup_host((self.0.as_str(), port));
        Box::pin(async { Ok(Box::new(lookup.await?) as Addresses<'a>) })
    }
}

pub async fn connect_to_node(
    host: String,
    port: u16,
    roots_pem: Vec<u8>,
) -> RedisResult<MultiplexedConnection> {
    let url = format!("rediss://limiter:PASSWORD@nodes.test:{port}");
    let roots = TlsCertificates { client_tls: None, root_cert: Some(roots_pem) };
    let config = AsyncConnectionConfig::new().set_dns_resolver(ToNode(host));
    Client::build_with_tls(url, roots)?.get_multiplexed_async_connection_with_config(&config).await
}
