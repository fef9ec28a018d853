//! One copy of each name: a node's name recurs in thousands of endpoints, a namespace in thousands of objects.

use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use rustc_hash::FxHashSet;

#[derive(Default)]
struct Names {
    known: FxHashSet<Arc<str>>,
    sweep_at: usize,
}

static NAMES: LazyLock<Mutex<Names>> = LazyLock::new(Mutex::default);

/// The shared copy of `text`. Names that nobody holds are dropped each time the table has doubled.
pub(crate) fn intern(text: &str) -> Arc<str> {
    let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(name) = names.known.get(text) {
        return name.clone();
    }
    if names.known.len() >= names.sweep_at {
        names.known.retain(|name| Arc::strong_count(name) > 1);
        names.sweep_at = (2 * names.known.len()).max(1024);
    }
    let name = Arc::<str>::from(text);
    names.known.insert(name.clone());
    name
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_held_name_stays_shared_and_a_dropped_one_is_freed() {
        let held = intern("held");
        let dropped = Arc::downgrade(&intern("dropped"));
        let freed = (0..1_000_000).any(|n| {
            intern(&format!("passing-{n}"));
            dropped.strong_count() == 0
        });
        assert!(freed);
        assert!(Arc::ptr_eq(&held, &intern("held")));
    }
}
