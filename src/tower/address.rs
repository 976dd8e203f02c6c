//! Finding the address of the client that sent a request.

use std::cell::Cell;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str;

use axum::extract::ConnectInfo;
use axum::extract::connect_info::MockConnectInfo;
use http::header::FORWARDED;
use http::request::Parts;
use http::{Extensions, HeaderName};
use ipnet::{IpNet, Ipv6Net};

use crate::SetupError;

/// The client of a request that has no peer address, and no header that is believed.
const UNKNOWN_PEER: IpAddr = IpAddr::V4(Ipv4Addr::UNSPECIFIED);

thread_local! {
    /// Whether [`ClientAddress::of`] has missed a peer address since [`needing_peer`] began.
    static IS_PEER_MISSED: Cell<bool> = const { Cell::new(false) };
}

/// How to find a request's client. By default it is the peer, and no header counts.
///
/// The peer is read from the request's extensions: axum's `ConnectInfo<SocketAddr>`, tonic's
/// `TcpConnectInfo` (with the `tonic` feature), or a plain `SocketAddr`. **A layer answers a request
/// that has none of these with a 500**, so serve an axum router through
/// `into_make_service_with_connect_info::<SocketAddr>()`.
///
/// All IPv6 addresses in one /64 count as one client. An IPv6 address that stands for an IPv4 address
/// (mapped, NAT64, 6to4 or Teredo) counts as that IPv4 address.
///
/// ```
/// use tickbucket::tower::ClientAddress;
///
/// let behind_a_proxy = ClientAddress::new().with_proxies("X-Forwarded-For", ["10.0.0.0/8", "::1"])?;
/// # Ok::<(), tickbucket::SetupError>(())
/// ```
#[derive(Clone, Debug)]
pub struct ClientAddress {
    ipv6_prefix_bits: u8,
    proxies: Option<(HeaderName, Vec<IpNet>)>,
    /// Whether a peer with no address is a proxy.
    trusts_unix_socket: bool,
}

impl ClientAddress {
    /// The peer's address.
    #[must_use]
    pub fn new() -> Self {
        Self { ipv6_prefix_bits: 64, proxies: None, trusts_unix_socket: false }
    }

    /// Counts IPv6 addresses that share their first `bits` as one client.
    ///
    /// # Errors
    /// `bits` is over 128.
    pub fn with_ipv6_prefix(self, bits: u8) -> Result<Self, SetupError> {
        if bits > 128 {
            return Err(SetupError::new(format!(
                "IPv6 prefix {bits} is out of range: it must be at most 128"
            )));
        }
        Ok(Self { ipv6_prefix_bits: bits, ..self })
    }

    /// Believes `header` from the proxies at these addresses or networks, and from nobody else.
    ///
    /// Name the header that your proxies write: `Forwarded`, or one that holds a list of addresses,
    /// such as `X-Forwarded-For` or `X-Real-IP`. It is read from the right, and the client is the
    /// first address that is not a named proxy. If the list ends first, or has an entry that is no
    /// address, the request counts against the last proxy reached.
    ///
    /// The word `unix` names a proxy on a Unix socket. Such a peer has no address, so this believes the
    /// header of **every** request that has no peer address. Use it only if that socket is the server's
    /// one listener, or the others give their peers' addresses.
    ///
    /// A second call adds its proxies to those of the first.
    ///
    /// # Errors
    /// The header's name, or one of the addresses, cannot be read. Or an earlier call named another header.
    pub fn with_proxies(
        mut self,
        header: &str,
        proxies: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, SetupError> {
        let header: HeaderName = header
            .trim()
            .parse()
            .map_err(|_| SetupError::new(format!("{header:?} is not a header's name")))?;
        let (first_header, mut networks) = self.proxies.unwrap_or((header.clone(), Vec::new()));
        if first_header != header {
            return Err(SetupError::new(format!(
                "proxies were named for both {first_header} and {header}, and only one header can be \
                believed: name the one that the nearest proxy writes"
            )));
        }
        let network = |text: &str| {
            text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)).map_err(|_| {
                SetupError::new(format!(
                    "proxy {text:?} is not an address or a network such as 10.0.0.0/8"
                ))
            })
        };
        for proxy in proxies {
            match proxy.as_ref().trim() {
                text if text.trim_end_matches(':').eq_ignore_ascii_case("unix") => {
                    self.trusts_unix_socket = true
                }
                text => networks.push(network(text)?),
            }
        }
        Ok(Self { proxies: Some((header, networks)), ..self })
    }

    /// The request's client, for use in a key of your own. It is `0.0.0.0` if the peer is not known.
    /// A layer whose key function meets such a request answers it with a 500, and uses no key.
    #[inline]
    #[must_use]
    pub fn of(&self, request: &Parts) -> IpAddr {
        match peer(&request.extensions) {
            Some(peer @ IpAddr::V4(_)) if self.proxies.is_none() => peer,
            peer => self.client_of(peer.map(|peer| peer.to_canonical()), request),
        }
    }

    fn client_of(&self, peer: Option<IpAddr>, request: &Parts) -> IpAddr {
        if peer.is_none() && !self.trusts_unix_socket {
            IS_PEER_MISSED.set(true);
            return UNKNOWN_PEER;
        }
        match self.behind_proxies(peer, request).unwrap_or(UNKNOWN_PEER) {
            IpAddr::V6(address) => self.holder_of(address),
            address => address,
        }
    }

    /// The client that holds an IPv6 address, which is usually the address's prefix. A prefix would be
    /// wrong where IPv6 stands in for IPv4: one NAT64 prefix holds every IPv4 client, and one 6to4 client
    /// holds 65,536 prefixes.
    fn holder_of(&self, address: Ipv6Addr) -> IpAddr {
        let ipv4 = |high: u16, low: u16| Ipv4Addr::from(u32::from(high) << 16 | u32::from(low));
        match address.segments() {
            // NAT64's well-known prefix (RFC 6052), and 6to4 (RFC 3056).
            [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
                ipv4(high, low).into()
            }
            // NAT64 for local use (RFC 8215), which does not say where the IPv4 address lies.
            [0x64, 0xff9b, 1, ..] => address.into(),
            // Teredo (RFC 4380).
            [0x2001, 0, .., high, low] => ipv4(!high, !low).into(),
            _ => Ipv6Net::new(address, self.ipv6_prefix_bits)
                .map_or(address, |net| net.network())
                .into(),
        }
    }

    /// Follows the header from the peer back to the first address that is not a named proxy. `client`
    /// starts as the peer, which is `None` for a proxy on a Unix socket.
    fn behind_proxies(&self, mut client: Option<IpAddr>, request: &Parts) -> Option<IpAddr> {
        let Some((header, networks)) = &self.proxies else { return client };
        let is_proxy = |address: IpAddr| {
            let mapped = match address {
                IpAddr::V4(address) => address.to_ipv6_mapped().into(),
                IpAddr::V6(_) => address,
            };
            // Only a network that is itself written as mapped addresses stands for IPv4 ones.
            networks.iter().any(|net| {
                net.contains(&address) || (net.prefix_len() >= 96 && net.contains(&mapped))
            })
        };
        // The header is read as bytes and from the right, so that nothing which a client wrote further
        // left can spoil an entry that a proxy added.
        let lines = request.headers.get_all(header).into_iter().rev();
        let mut hops = lines.flat_map(|line| split_from_right(line.as_bytes(), b','));
        while client.is_none_or(is_proxy) {
            let node = hops
                .next()
                .and_then(|hop| if header == FORWARDED { forwarded_for(hop) } else { Some(hop) });
            let Some(address) = node.and_then(address) else { break };
            client = Some(address.to_canonical());
        }
        client
    }
}

impl Default for ClientAddress {
    fn default() -> Self {
        Self::new()
    }
}

#[inline]
fn peer(extensions: &Extensions) -> Option<IpAddr> {
    #[cfg(feature = "tonic")]
    if let Some(info) = extensions.get::<tonic::transport::server::TcpConnectInfo>() {
        return info.remote_addr().map(|peer| peer.ip());
    }
    (extensions.get::<ConnectInfo<SocketAddr>>().map(|info| info.0.ip()))
        .or_else(|| extensions.get::<MockConnectInfo<SocketAddr>>().map(|info| info.0.ip()))
        .or_else(|| extensions.get::<SocketAddr>().map(SocketAddr::ip))
}

/// Runs a layer's key function, and says whether the function needed a peer address and found none. The
/// user's function cannot fail, so [`ClientAddress::of`] tells of that through the thread.
#[inline]
pub(super) fn needing_peer<K>(pick_key: impl FnOnce() -> K) -> (K, bool) {
    IS_PEER_MISSED.set(false);
    (pick_key(), IS_PEER_MISSED.get())
}

/// The parts between separators that are not in quotes, last first, trimmed, and none empty.
fn split_from_right(text: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let mut in_quotes = false;
    let parts = text.rsplit(move |byte| {
        in_quotes ^= *byte == b'"';
        *byte == separator && !in_quotes
    });
    parts.map(<[u8]>::trim_ascii).filter(|part| !part.is_empty())
}

/// The value of `for` in an element of `Forwarded` (RFC 7239). `None` if there are several, since a proxy
/// may have copied a client's text into another parameter, and so let the client add a `for` of its own.
fn forwarded_for(element: &[u8]) -> Option<&[u8]> {
    // An escaped quote would put the splitting out of step.
    if element.contains(&b'\\') {
        return None;
    }
    let mut nodes = split_from_right(element, b';').filter_map(|pair| {
        pair.split_at_checked(4).filter(|(name, _)| name.eq_ignore_ascii_case(b"for="))
    });
    nodes.next().filter(|_| nodes.next().is_none()).map(|(_, node)| node)
}

/// An address, which may be in quotes or brackets and have a port.
fn address(node: &[u8]) -> Option<IpAddr> {
    let node = str::from_utf8(node).ok()?.trim_matches('"');
    match node.strip_prefix('[') {
        Some(bracketed) => bracketed.split_once(']')?.0.parse::<Ipv6Addr>().ok().map(IpAddr::V6),
        None => node.parse().ok().or_else(|| node.split_once(':')?.0.parse().ok().map(IpAddr::V4)),
    }
}
