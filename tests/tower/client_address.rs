//! Finding a request's client: its peer, and the proxies before it.

use super::*;

fn client(address: &ClientAddress, peer: &str, headers: &[(&str, &[u8])]) -> String {
    address.of(&request(peer, headers).into_parts().0).to_string()
}

fn behind(header: &str) -> ClientAddress {
    ClientAddress::new()
        .with_proxies(header, ["10.0.0.0/8", " ::1\n", "::ffff:172.16.0.0/112"])
        .unwrap()
}

#[test]
fn a_peer_is_its_network_and_a_mapped_one_its_ipv4_address() {
    let (default, wide) =
        (ClientAddress::new(), ClientAddress::new().with_ipv6_prefix(48).unwrap());
    assert_eq!(client(&default, "2001:db8:1:2:3::9", &[]), "2001:db8:1:2::");
    assert_eq!(client(&wide, "2001:db8:1:2:3::9", &[]), "2001:db8:1::");
    assert_eq!(client(&wide, "::ffff:192.0.2.1", &[]), "192.0.2.1");
}

#[test]
fn a_header_counts_only_if_named_and_from_a_named_proxy() {
    let headers: [(_, &[u8]); 2] =
        [("x-forwarded-for", b"192.0.2.1"), ("forwarded", b"for=192.0.2.2")];
    assert_eq!(client(&ClientAddress::new(), "10.0.0.1", &headers), "10.0.0.1");
    assert_eq!(client(&behind("X-Forwarded-For"), "198.51.100.1", &headers), "198.51.100.1");
    assert_eq!(client(&behind("X-Real-IP"), "10.0.0.1", &headers), "10.0.0.1");
    for proxy in ["10.0.0.1", "::ffff:10.0.0.1", "::1", "172.16.3.4"] {
        assert_eq!(client(&behind(" FORWARDED "), proxy, &headers), "192.0.2.2");
    }
    // A neighbour in the proxy's /64 is not the proxy.
    assert_eq!(client(&behind("forwarded"), "::2", &headers), "::");
}

#[test]
fn a_list_is_read_from_the_right_and_a_bad_entry_stops_at_the_proxy() {
    let cases: [(&[&[u8]], &str); 10] = [
        (&[b"6.6.6.6, 192.0.2.1 ,10.0.0.2"], "192.0.2.1"),
        (&[b"6.6.6.6", b"192.0.2.1", b"10.0.0.2,"], "192.0.2.1"),
        (&[b"\xff\xfe \"open, 192.0.2.1:4711"], "192.0.2.1"),
        (&[b"[2001:DB8::7]:443"], "2001:db8::"),
        (&[b"2001:db8::7"], "2001:db8::"),
        (&[b"::ffff:192.0.2.1"], "192.0.2.1"),
        (&[b"6.6.6.6, unknown"], "10.0.0.1"),
        (&[b"6.6.6.6, 1.2.3, 10.0.0.2"], "10.0.0.2"),
        (&[b"10.0.0.3, 10.0.0.2"], "10.0.0.3"),
        (&[b""], "10.0.0.1"),
    ];
    for (lines, expected) in cases {
        let headers: Vec<_> = lines.iter().map(|line| ("x-forwarded-for", *line)).collect();
        assert_eq!(client(&behind("x-forwarded-for"), "10.0.0.1", &headers), expected, "{lines:?}");
    }
}

#[test]
fn forwarded_is_read_in_all_its_forms_and_quoted_text_stays_text() {
    for (line, expected) in [
        ("for=6.6.6.6, proto=https; For=192.0.2.1;by=10.0.0.1", "192.0.2.1"),
        ("for=\"[2001:db8::7]:_port\", for=\"10.0.0.2:80\"", "2001:db8::"),
        ("for=\"6.6.6.6, for=192.0.2.1", "192.0.2.1"),
        ("for=192.0.2.1;host=\"a,for=6.6.6.6;for=6.6.6.7\"", "192.0.2.1"),
        ("for=192.0.2.1;host=\"a\\\",for=6.6.6.6;b=\\\"\"", "10.0.0.1"),
        ("for=192.0.2.1;host=a;for=6.6.6.6", "10.0.0.1"),
        ("for=6.6.6.6, for=_hidden", "10.0.0.1"),
        ("for=6.6.6.6, proto=https", "10.0.0.1"),
    ] {
        let found = client(&behind("forwarded"), "10.0.0.1", &[("forwarded", line.as_bytes())]);
        assert_eq!(found, expected, "{line}");
    }
}

#[test]
fn bad_settings_are_named() {
    let error =
        |result: Result<ClientAddress, tickbucket::SetupError>| result.unwrap_err().to_string();
    assert!(error(ClientAddress::new().with_ipv6_prefix(129)).contains("at most 128"));
    assert!(error(ClientAddress::new().with_proxies("a b", ["::1"])).contains("\"a b\""));
    assert!(
        error(ClientAddress::new().with_proxies("forwarded", ["10.0.0.0/33"]))
            .contains("10.0.0.0/33")
    );
}

#[tokio::test]
async fn no_way_of_varying_a_request_gets_a_client_a_new_budget() {
    let ways: [fn(u8) -> Request<()>; 4] = [
        |n| request("10.0.0.1", &[("x-forwarded-for", format!("6.6.6.{n}, 192.0.2.1").as_bytes())]),
        |n| request("10.0.0.1", &[("x-forwarded-for", format!("nonsense-{n}").as_bytes())]),
        |n| request("192.0.2.2", &[("x-forwarded-for", format!("6.6.6.{n}").as_bytes())]),
        |n| request(&format!("2001:db8::{n}"), &[]),
    ];
    let service = per_client("2/h", behind("x-forwarded-for")).layer(handler());
    for way in ways {
        let mut passed = 0;
        for n in 0..50 {
            passed += u32::from(send(&service, way(n)).await.status() == 200);
        }
        assert_eq!(passed, 2);
    }
}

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

#[test]
fn proxies_add_up_under_one_header() {
    let add =
        |address: ClientAddress, proxy| address.with_proxies("X-Forwarded-For", [proxy]).unwrap();
    let address =
        ["10.0.0.0/8", "unix", "172.16.0.0/12"].into_iter().fold(ClientAddress::new(), add);
    let mut request =
        request("10.0.0.1", &[("x-forwarded-for", b"192.0.2.1, 172.16.0.1")]).into_parts().0;
    assert_eq!(address.of(&request).to_string(), "192.0.2.1");
    request.extensions.clear();
    assert_eq!(address.of(&request).to_string(), "192.0.2.1");

    let error = address.with_proxies("Forwarded", ["::1"]).unwrap_err().to_string();
    assert!(error.contains("both x-forwarded-for and forwarded"), "{error}");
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
