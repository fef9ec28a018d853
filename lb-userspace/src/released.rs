//! Public paths whose items live elsewhere, or under another name.
//!
//! Each module here is re-exported by the folder of its name. They are for users of the library: code in this crate
//! imports an item from where it lives.

pub mod agent {
    /// The reasons to refuse before anything is touched.
    pub mod preflight {
        pub use crate::dataplane::preflight::{hooks, is_foreign, ownership, privileges};
    }

    /// The agent's report on itself.
    pub mod status {
        pub use crate::status::{AgentStatus as Status, DeviceStatus};
    }
}

pub mod announce {
    pub use crate::status::{AddressStatus, Announcements as Status, Member};
}

pub mod doctor {
    pub use crate::doctor::Severity as Status;
}

pub mod host {
    pub use crate::sys::{netlink, sysctl};
}

pub mod plan {
    pub use crate::model::{Family, Key, Protocol, is_dns_name, is_label_key, parse_cidr, parse_duration, parse_ip};
}

pub mod source {
    pub use crate::{
        agent::feed::{Batch, Feed, NodeFacts},
        files::{FileWatch, documents},
        kube::{API_THREAD_NAME, ApiThread, Change, Counts, Health, Mirror, Resource, Watch, connect},
    };
}
