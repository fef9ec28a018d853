//! Services past a stated limit.

use super::*;

/// `web` and its slice. Its ClusterIP and its VIP are two of the addresses.
fn sized(ports: u32, addresses: u32, endpoints: u32) -> [Value; 2] {
    let ports = Vec::from_iter((1..=ports).map(|port| json!({"name": format!("p{port}"), "port": port})));
    let from = |first: u32, count| (first..first + count).map(std::net::Ipv4Addr::from_bits);
    let spec =
        json!({"type": "ClusterIP", "ports": ports, "externalIPs": Vec::from_iter(from(0xc612_0000, addresses - 2))});
    let endpoints = from(0x0af4_0000, endpoints).map(|address| json!({"addresses": [address]}));
    [web(json!({"spec": spec})), merged(slice("web-1", endpoints), json!({"ports": ports}))]
}

#[test]
fn a_service_past_a_limit_gets_no_frontend_and_is_told_which() {
    for (at_the_limit, past_it, words) in [
        ((256, 256, 1), (256, 257, 1), "ports × addresses come to 65792, over the limit of 65536"),
        ((1000, 2, 1000), (1001, 2, 1000), "ports × endpoints come to 1001000, over the limit of 1000000"),
        ((10, 1000, 1000), (10, 1001, 1000), "endpoints come to 10010000, over the limit of 10000000"),
    ] {
        let mut cluster = Cluster::new();
        cluster.apply(sized(past_it.0, past_it.1, past_it.2));
        let notices = cluster.notices("web");
        assert!(
            notices.len() == 1 && notices[0].starts_with("TooLarge: ") && notices[0].contains(words),
            "{notices:?}"
        );
        assert!(cluster.plan("web").frontends.is_empty());

        let (ports, addresses, endpoints) = at_the_limit;
        cluster.apply(sized(ports, addresses, endpoints));
        assert_eq!((cluster.plan("web").frontends.len() as u32, cluster.notices("web").len()), (ports * addresses, 0));
    }
}

#[test]
fn notices_are_few_and_short() {
    let mut cluster = Cluster::new();
    cluster.apply([web(annotated(&[("forwarding", &"x".repeat(250_000))]))]);
    let notices = cluster.notices("web");
    assert!(notices.len() == 1 && notices[0].len() < 1100 && notices[0].contains("forwarding"), "{notices:?}");

    let mut notices = vec![cluster.plan("web").notices[0].clone(); 500];
    crate::plan::limits::bound(&mut notices);
    assert_eq!((notices.len(), &*notices[99].message), (100, "401 more warnings are left out"));
}

#[test]
fn a_files_warnings_are_few_and_short() {
    let document = format!("kind: Service\nmetadata: {{name: web}}\nspec: {{type: {}}}\n---\n", "x".repeat(5000));
    for text in ["{}\n".repeat(10_000), document.repeat(200)] {
        let manifest = Manifest::parse(Path::new("test"), text.as_bytes()).unwrap();
        let said = [manifest.errors, manifest.warnings].concat();
        assert!(said.len() == 101 && said.iter().all(|message| message.len() < 1100), "{said:?}");
        assert!(said[100].ends_with("00 more warnings are left out"), "{}", said[100]);
    }
}
