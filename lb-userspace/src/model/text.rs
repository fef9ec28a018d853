//! Names, addresses and durations, read as Kubernetes reads them.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    time::Duration,
};

use ipnet::IpNet;

/// Whether `name` can name an object: a DNS subdomain in lower case.
pub fn is_dns_name(name: &str) -> bool {
    name.len() <= 253 && name.split('.').all(|part| is_word(part, "-") && !part.contains(char::is_uppercase))
}

/// Whether `key` can name a label: an optional DNS subdomain and a slash, then a name of up to 63 characters.
pub fn is_label_key(key: &str) -> bool {
    let (prefix, name) = key.split_once('/').map_or((None, key), |(prefix, name)| (Some(prefix), name));
    prefix.is_none_or(is_dns_name) && is_name(name, 63)
}

/// Whether `name` is spelt as a label's value is, in at most `longest` characters.
pub(crate) fn is_name(name: &str, longest: usize) -> bool {
    name.len() <= longest && is_word(name, "-_.")
}

/// Letters and digits, with any of `inner` between them.
fn is_word(text: &str, inner: &str) -> bool {
    let edge = |c: char| c.is_ascii_alphanumeric();
    text.starts_with(edge) && text.ends_with(edge) && text.chars().all(|c| edge(c) || inner.contains(c))
}

/// Cuts the middle out of a message that quotes a very long value. Its start names the field, and its end the remedy.
pub(crate) fn shorten(message: &mut String) {
    const KEPT: usize = 400;
    if message.len() > 2 * KEPT + 100 {
        let middle = message.floor_char_boundary(KEPT)..message.ceil_char_boundary(message.len() - KEPT);
        let note = format!("[… {} bytes …]", middle.len());
        message.replace_range(middle, &note);
        message.shrink_to_fit();
    }
}

/// Reads an address leniently: leading zeros are decimal, and an IPv4-mapped address is IPv4.
pub fn parse_ip(text: &str) -> Option<IpAddr> {
    parse_as_written(text).map(|address| address.to_canonical())
}

fn parse_as_written(text: &str) -> Option<IpAddr> {
    text.parse().ok().or_else(|| match text.contains(':') {
        true => lenient_v6(text).map(IpAddr::V6),
        false => lenient_v4(text).map(IpAddr::V4),
    })
}

fn decimal(text: &str) -> Option<u8> {
    text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse().ok())?
}

fn lenient_v4(text: &str) -> Option<Ipv4Addr> {
    let octets: Vec<u8> = text.split('.').map(decimal).collect::<Option<_>>()?;
    <[u8; 4]>::try_from(octets).ok().map(Ipv4Addr::from)
}

fn lenient_v6(text: &str) -> Option<Ipv6Addr> {
    let group = |group: &str| match (group.contains('.'), group.trim_start_matches('0')) {
        (true, _) => lenient_v4(group).map(|address| address.to_string()),
        (false, "") if !group.is_empty() => Some("0".to_owned()),
        (false, digits) => Some(digits.to_owned()),
    };
    text.split(':').map(group).collect::<Option<Vec<_>>>()?.join(":").parse().ok()
}

/// Reads a CIDR as leniently as [`parse_ip`], ignoring space around it and masking off its host bits.
pub fn parse_cidr(text: &str) -> Option<IpNet> {
    let (address, length) = text.trim().split_once('/')?;
    let (address, length) = (parse_as_written(address)?, decimal(length)?);
    let network = match address.to_canonical() {
        mapped @ IpAddr::V4(_) if address.is_ipv6() && length >= 96 => IpNet::new(mapped, length - 96),
        _ => IpNet::new(address, length),
    };
    network.ok().map(|network| network.trunc())
}

/// Reads a duration in Go's syntax (`90s`, `1m30s`, `1.5h`, `500ms`). None is negative, or longer than Go allows.
pub fn parse_duration(text: &str) -> Option<Duration> {
    // kube takes an empty text, or a sign alone, for zero.
    let parsed: kube::core::Duration = text.parse().ok().filter(|_| text.contains(|c: char| c.is_ascii_digit()))?;
    Some(Duration::from(parsed)).filter(|duration| !parsed.is_negative() && i64::try_from(duration.as_nanos()).is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_leniently() {
        for (text, want) in [
            ("010.001.000.0099", "10.1.0.99"),
            ("::ffff:1.2.3.4", "1.2.3.4"),
            ("::FFFF:001.2.3.04", "1.2.3.4"),
            ("FD00:0000:0:0::00001", "fd00::1"),
        ] {
            assert_eq!(parse_ip(text), Some(want.parse().unwrap()), "{text}");
        }
        for text in ["", "None", "1.2.3", "1.2.3.4.5", "1.2.3.256", "1.2.3.+4", "1..3.4", "fd00::1%eth0", ":::"] {
            assert_eq!(parse_ip(text), None, "{text}");
        }
    }

    #[test]
    fn cidrs_lose_their_space_and_host_bits() {
        for (text, want) in
            [(" 010.1.2.3/08 ", "10.0.0.0/8"), ("::ffff:1.2.3.4/120", "1.2.3.0/24"), ("fd00::1/64", "fd00::/64")]
        {
            assert_eq!(parse_cidr(text), Some(want.parse().unwrap()), "{text}");
        }
        for text in ["10.0.0.1", "10.0.0.0/33", "10.0.0.0/", "10.0.0.0/-1"] {
            assert_eq!(parse_cidr(text), None, "{text}");
        }
    }

    #[test]
    fn durations_are_exact() {
        for (text, millis) in
            [("90s", 90_000), ("1m30s", 90_000), ("500ms", 500), ("1.5h", 5_400_000), (".25s", 250), ("0", 0)]
        {
            assert_eq!(parse_duration(text), Some(Duration::from_millis(millis)), "{text}");
        }
        assert_eq!(parse_duration("1µs1ns"), Some(Duration::from_nanos(1001)));
        for text in ["", "30", "s", ".s", "1d", "-1s", "1m30", "1 s", "1.2.3s", "9999999999h"] {
            assert_eq!(parse_duration(text), None, "{text}");
        }
    }
}
