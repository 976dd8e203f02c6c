//! Peers that stand for another address, and requests with no peer at all.

use std::env;
use std::process::Command;

use axum::{Router, routing::get};
use tokio::net::TcpListener;

use super::*;

#[test]
fn an_ipv6_address_that_stands_for_an_ipv4_one_is_that_client() {
    for (peer, expected) in [
        ("64:ff9b::203.0.113.9", "203.0.113.9"),
        ("64:ff9b::198.51.100.7", "198.51.100.7"),
        ("64:ff9b:1::198.51.100.7", "64:ff9b:1::c633:6407"),
        ("2002:c000:201:77::1", "192.0.2.1"),
        ("2001:0:c633:6401:8000:63bf:3fff:fdd2", "192.0.2.45"),
        ("64:ff9b:0:1::198.51.100.7", "64:ff9b:0:1::"),
    ] {
        let found = ClientAddress::new().of(&request(peer, &[]).into_parts().0);
        assert_eq!(found.to_string(), expected);
    }
}

#[test]
fn a_header_of_one_address_counts_only_from_the_named_networks() {
    let address =
        ClientAddress::new().with_proxies("CF-Connecting-IP", ["198.51.100.0/24"]).unwrap();
    let headers: [(_, &[u8]); 2] =
        [("cf-connecting-ip", b"192.0.2.1"), ("x-forwarded-for", b"192.0.2.2")];
    for (peer, expected) in [("198.51.100.7", "192.0.2.1"), ("203.0.113.9", "203.0.113.9")] {
        assert_eq!(address.of(&request(peer, &headers).into_parts().0).to_string(), expected);
    }
}

#[tokio::test]
async fn axum_without_connect_info_has_one_budget() {
    let layer = per_client("2/h", ClientAddress::new());
    let app = Router::new().route("/", get(|| async {})).layer(layer);
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, app).into_future());
    for status in [200, 200, 429] {
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        assert_eq!(client.get(&url).send().await.unwrap().status(), status);
    }
}

/// The warning comes once in a process, so each case runs in one of its own.
#[test]
fn the_operator_is_told_once_of_a_missing_peer() {
    for (test, warnings) in [
        ("peers::axum_without_connect_info_has_one_budget", 1),
        ("servers::axum_gives_the_peer_so_that_a_proxy_is_known", 0),
    ] {
        let run =
            Command::new(env::current_exe().unwrap()).args(["--exact", test]).output().unwrap();
        assert!(String::from_utf8_lossy(&run.stdout).contains("1 passed"), "{run:?}");
        let told = String::from_utf8_lossy(&run.stderr);
        assert_eq!(told.matches("into_make_service_with_connect_info").count(), warnings, "{told}");
    }
}

#[test]
fn a_proxy_on_a_unix_socket_is_believed_only_if_it_is_named() {
    let from_socket = |forwarded_for| {
        Request::builder().header("x-forwarded-for", forwarded_for).body(()).unwrap().into_parts().0
    };
    let trusting = |proxy| {
        ClientAddress::new().with_proxies("X-Forwarded-For", [proxy, "10.0.0.0/8"]).unwrap()
    };
    for (proxy, forwarded_for, expected) in [
        ("unix", "198.51.100.7, 192.0.2.1", "192.0.2.1"),
        (" Unix:\n", "192.0.2.1, 10.0.0.9", "192.0.2.1"),
        ("unix", "2001:db8::1", "2001:db8::"),
        ("unix", "nobody", "0.0.0.0"),
        ("::1", "192.0.2.1", "0.0.0.0"),
    ] {
        assert_eq!(trusting(proxy).of(&from_socket(forwarded_for)).to_string(), expected);
    }
    let over_tcp = request("203.0.113.9", &[("x-forwarded-for", b"192.0.2.1")]).into_parts().0;
    assert_eq!(trusting("unix").of(&over_tcp).to_string(), "203.0.113.9");
}
