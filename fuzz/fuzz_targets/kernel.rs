//! What the kernel says of devices, addresses, routes, neighbours, connections and firewall rules.

#![no_main]
#![allow(dead_code, reason = "only the parsers of the included files are used here")]

#[path = "../../lb-userspace/src/sys"]
mod sys {
    pub mod netlink;
}

#[path = "../../lb-userspace/src/host"]
mod host {
    mod connections;
    mod view;

    use crate::sys::netlink;

    pub fn read(bytes: &[u8]) {
        assert!(netlink::messages(bytes).map(|message| message.payload().len()).sum::<usize>() <= bytes.len());
        connections::parse(bytes);
        view::Link::parse(bytes);
        view::parse_neighbour(bytes);
        view::add_route(&mut Default::default(), bytes);
        assert!(view::parse_address(bytes).is_none_or(|address| !address.net.addr().is_loopback()));
    }
}

#[path = "../../lb-userspace/src/doctor/firewall"]
mod firewall {
    mod legacy;
    mod nftables;
    mod rule;

    pub fn read(bytes: &[u8]) {
        nftables::parse(bytes);
        let Some((info, block)) = bytes.split_at_checked(legacy::INFO_LEN) else { return };
        for family in &legacy::FAMILIES {
            let mut rules = Vec::new();
            legacy::parse(family, "filter", info, block, &mut rules);
            assert!(rules.len() <= block.len());
        }
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    host::read(bytes);
    firewall::read(bytes);
});
