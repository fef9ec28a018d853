//! The one rule behind every "did you mean".

/// The known name that `written` is a slip for, if any. Each candidate is a spelling and the name that it stands for.
///
/// Case and punctuation do not count. A short name may be one edit away, and a long one up to three: any more, and
/// TLSRoute would pass for a misspelt TCPRoute.
pub(crate) fn nearest<'a, T>(written: &str, candidates: impl IntoIterator<Item = (&'a str, T)>) -> Option<T> {
    let written = letters(written);
    let close = |(spelling, name)| {
        let spelling = letters(spelling);
        let distance = strsim::osa_distance(&written, &spelling);
        (distance <= (spelling.len().saturating_sub(1) / 4).clamp(1, 3)).then_some((distance, name))
    };
    candidates.into_iter().filter_map(close).min_by_key(|(distance, _)| *distance).map(|(_, name)| name)
}

/// No known name is as long as the cut, which bounds the work.
fn letters(text: &str) -> String {
    text.chars().filter(|c| c.is_alphanumeric()).take(64).flat_map(char::to_lowercase).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slip_finds_its_name_and_another_word_does_not() {
        let find = |written| nearest(written, ["TCPRoute", "clusterIP", "clusterIPs", "port"].map(|name| (name, name)));
        assert_eq!(find("cluster_ips"), Some("clusterIPs"));
        assert_eq!(find("clutserIp"), Some("clusterIP"));
        assert_eq!(find("prot"), Some("port"));
        for other in ["TLSRoute", "HTTPRoute", "host", ""] {
            assert_eq!(find(other), None, "{other}");
        }
    }
}
