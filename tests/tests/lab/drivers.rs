//! XDP and the drivers under it.

use lb_tests::*;
use lb_userspace::dataplane::{
    attach::{Hooks, Programs},
    pins::PinDir,
};

#[test]
fn the_default_keeps_xdp_off_virtio_net_and_native_forces_it() {
    on_linux("6.1", || {
        let small = Lab::builder().agent_flag("--max-endpoints", 1024).agent_flag("--max-flows", 4096);
        let lab = small.agent_flag("--socket-lb", "off").agent_flag("--devices", "nic").without_agents().build();
        let n1 = lab.node(1);
        give_virtio_device(n1, "nic");
        n1.ip_batch("link set nic up\naddress add 192.0.2.1/24 dev nic");

        // This kernel is the floor, and its netfilter and IPsec are modules, of which only some are loaded.
        let report: serde_json::Value = serde_json::from_slice(&n1.cli(&["doctor", "-o", "json"]).stdout).unwrap();
        for check in report["checks"].as_array().unwrap() {
            assert!(check["status"] == "ok" || (check["name"] != "kernel" && check["name"] != "firewall"), "{check}");
        }

        // The driver takes the offloads from the hypervisor when it gets its first program, and at no other time.
        n1.start_agent(&["--xdp=auto"]);
        let status = n1.device_status("nic");
        assert!(status["tc"] == true && status["reason"].to_string().contains("skips virtio_net"), "{status}");
        assert!(n1.link("nic")["xdp"].is_null());

        n1.restart_agent(&["--xdp=native"]);
        assert_eq!(n1.device_status("nic")["xdp"], "native");
        assert!(n1.link("nic")["xdp"].is_object());
    });
}

#[test]
fn a_driver_that_refused_xdp_is_not_asked_again_until_a_fact_changes() {
    let lab = Lab::with_nodes(1);
    let n1 = lab.node(1);
    n1.agent().kill();
    // veth refuses a program while it has fewer queues than its peer.
    n1.ip_batch("link add nic up numrxqueues 1 type veth peer name peer numtxqueues 2");
    n1.exec("ethtool -L peer tx 2");
    let (pins, index) = (PinDir::open(&n1.pin_dir()).unwrap(), n1.ifindex("nic"));
    let programs = Programs::open(&pins.current().unwrap()).unwrap();
    let mut hooks = n1.run(|| Hooks::open(&pins)).unwrap();
    let mut attach = || n1.run(|| hooks.attach_xdp(index, &programs)).map_err(|error| error.raw_os_error());
    assert_eq!(attach(), Err(Some(libc::ENOSPC)));

    // The driver would now agree, if it were asked.
    n1.exec("ethtool -L peer tx 1");
    assert_eq!(attach(), Err(Some(libc::ENOSPC)));
    n1.ip_batch("link set nic mtu 1400");
    assert_eq!(attach(), Ok(()));
}
