//! Today's binary beside the released one. Run these with `cargo xtask compat`, which builds that.

mod interface;
mod upgrade;

use std::path::PathBuf;

use lb_tests::{fairlead_bin, provided_file};

#[derive(Clone, Copy, Debug)]
enum Version {
    Released,
    Today,
}

impl Version {
    fn binary(self) -> PathBuf {
        match self {
            Self::Released => provided_file("FAIRLEAD_RELEASED_BIN"),
            Self::Today => fairlead_bin(),
        }
    }
}
