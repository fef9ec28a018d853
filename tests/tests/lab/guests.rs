//! Clients that come in by devices other than an uplink or a pod's veth.

use std::{
    fs::File,
    io::{Read, Write},
    os::fd::{AsFd, AsRawFd},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use lb_tests::{Protocol::*, *};
use nix::poll::{PollFd, PollFlags, poll};

fn open_tap(host: &Host, name: &str) -> File {
    let tap = host.run(|| File::options().read(true).write(true).open("/dev/net/tun")).expect("open /dev/net/tun");
    // SAFETY: `ifreq` is plain data, for which zero is a valid value.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(to, from)| *to = from as libc::c_char);
    request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI) as i16;
    // SAFETY: the request outlives the call.
    assert_eq!(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETIFF, &mut request) }, 0, "make the tap {name}");
    host.link_up(name);
    tap
}

/// Runs `work` with a virtual machine, whose `eth0` is joined to the node's `tap0` as a hypervisor would join them.
fn with_guest(node: &Node, addresses: Dual<std::net::IpAddr>, work: impl FnOnce(&Host)) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let guest = Host::new(node.sandbox(), node.cgroup().clone(), "guest", addresses);
    let (taps, stopped) = (&[open_tap(node, "tap0"), open_tap(&guest, "eth0")], &AtomicBool::new(false));
    thread::scope(|scope| {
        let _stop = Stop(stopped);
        for (mut from, mut to) in [(&taps[0], &taps[1]), (&taps[1], &taps[0])] {
            scope.spawn(move || {
                let mut frame = [0; 2048];
                while !stopped.load(Relaxed) {
                    if poll(&mut [PollFd::new(from.as_fd(), PollFlags::POLLIN)], 50u8) == Ok(1) {
                        let length = from.read(&mut frame).unwrap();
                        _ = to.write(&frame[..length]);
                    }
                }
            });
        }
        work(&guest);
    });
}

#[test]
fn a_virtual_machine_reaches_services_however_its_tap_is_wired() {
    let private = Dual { v4: "192.168.122.0/24", v6: "fd00:122::/64" };
    let among_pods = Dual { v4: "10.244.1.64/26", v6: "fd00:10:244:1:2::/80" };
    for (subnet, lengths, holder, hooked) in [
        (private, Dual { v4: 24, v6: 64 }, "virbr0", "virbr0"),
        (private, Dual { v4: 24, v6: 64 }, "tap0", "tap0"),
        (among_pods, Dual { v4: 26, v6: 80 }, "virbr0", "tap0"),
        (among_pods, Dual { v4: 26, v6: 80 }, "tap0", "tap0"),
    ] {
        let lab = Lab::with_nodes(2);
        let n1 = lab.node(1);
        let pods = [n1.pod("near"), lab.node(2).pod("far")];
        let services = pods.each_ref().map(|pod| lab.service(pod.name()).tcp(80).udp(80).backends([pod]).apply());
        let gateway = Dual::nth(subnet, 1);
        with_guest(n1, Dual::nth(subnet, 2), |guest| {
            if holder != "tap0" {
                n1.ip_batch("link add virbr0 type bridge mcast_snooping 0\nlink set tap0 master virbr0");
                n1.link_up("virbr0");
            }
            n1.configure(holder, gateway, lengths, None);
            guest.configure("eth0", guest.addresses(), lengths, Some(gateway));
            n1.wait_attached(hooked);
            for (service, pod) in services.iter().zip(&pods) {
                for (family, protocol) in Family::BOTH.into_iter().flat_map(|family| [(family, Tcp), (family, Udp)]) {
                    for to in [service.cluster_ip(family), service.vip(family), service.node_port(n1, family)] {
                        // The agent may still be following the wiring.
                        let answer = eventually(&format!("{protocol} to {to} with {hooked} hooked"), || {
                            guest.dial(to).timeout(std::time::Duration::from_secs(1)).try_open(protocol)?.try_ask()
                        });
                        assert_eq!(answer.name, pod.name());
                    }
                }
            }
        });
    }
}

#[test]
fn a_device_whose_name_and_alias_are_not_utf8_is_hooked() {
    use std::{ffi::OsStr, os::unix::ffi::OsStrExt};

    let lab = Lab::with_nodes(1);
    let n1 = lab.node(1);
    let web = lab.service("web").tcp(80).backends([&n1.pod("a")]).apply();
    n1.agent().kill();
    let pod = n1.plug_pod("odd", Wiring::Routed);
    let [name, alias] = [b"veth\xff", b"note\xfe"].map(|bytes| OsStr::from_bytes(bytes));
    let mut rename = n1.command("ip");
    assert!(
        rename
            .args(["link", "set", &pod.device(), "name"])
            .arg(name)
            .arg("alias")
            .arg(alias)
            .status()
            .unwrap()
            .success()
    );
    n1.start_agent(&[]);
    assert_eq!(pod.ask(Tcp, web.cluster_ip(Family::V4)).name, "a");
}
