//! What one Service may ask for. Work and memory grow with these products, and not with the size of its objects.

use super::Notice;
use crate::model::shorten;

const FRONTENDS: usize = 65_536;
const BACKENDS: usize = 1_000_000;
const CHOICES: usize = 10_000_000;
const NOTICES: usize = 100;

/// A Service's size, as it is counted.
#[derive(Default)]
pub(super) struct Size {
    frontends: usize,
    backends: usize,
    choices: usize,
}

impl Size {
    /// For one port in one family.
    pub fn add(&mut self, addresses: usize, endpoints: usize) {
        self.frontends += addresses;
        self.backends += endpoints;
        self.choices += addresses * endpoints;
    }

    pub fn refusal(&self) -> Option<Notice> {
        let products = [
            ("ports × addresses", self.frontends, FRONTENDS),
            ("ports × endpoints", self.backends, BACKENDS),
            ("ports × addresses × endpoints", self.choices, CHOICES),
        ];
        let (what, size, limit) = products.into_iter().find(|&(_, size, limit)| size > limit)?;
        let message = format!(
            "it is not served: its {what} come to {size}, over the limit of {limit}; split it into several Services"
        );
        Some(Notice { reason: "TooLarge", message })
    }
}

/// Cuts short both the list and each message.
pub(super) fn bound(notices: &mut Vec<Notice>) {
    if notices.len() > NOTICES {
        let more = notices.len() - (NOTICES - 1);
        notices.truncate(NOTICES - 1);
        notices.push(Notice { reason: "MoreWarnings", message: format!("{more} more warnings are left out") });
    }
    notices.iter_mut().for_each(|notice| shorten(&mut notice.message));
}
