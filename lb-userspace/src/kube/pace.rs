//! When to ask again. Thousands of agents meet each fault at the same moment, so every wait is random.

use std::time::Duration;

/// The least watch timeout: the server is asked for whole seconds, and must end a watch before we do.
pub(super) const SHORTEST_TIMEOUT: Duration = Duration::from_millis(1500);
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// A longer `Retry-After` is taken for a mistake.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);
/// With pings, a watch lasts between this and twice this.
const LONG_WATCH: Duration = Duration::from_secs(20 * 60);

pub(super) struct Backoff {
    next: Duration,
    longest: Duration,
}

impl Backoff {
    /// Whoever sets a short watch timeout wants to be current sooner, so that bounds the waits too.
    pub fn new(watch_timeout: Duration) -> Self {
        Self { next: FIRST_BACKOFF, longest: MAX_BACKOFF.min(watch_timeout) }
    }

    pub fn reset(&mut self) {
        self.next = FIRST_BACKOFF;
    }

    /// The next wait, never shorter than the server asked for.
    pub fn pause(&mut self, retry_after: Option<Duration>) -> Duration {
        let own = self.next.mul_f32(rand::random_range(0.5..1.0));
        self.next = (self.next * 2).min(self.longest);
        own.max(retry_after.unwrap_or_default().min(MAX_RETRY_AFTER).mul_f32(rand::random_range(1.0..1.2)))
    }

    /// The wait before listing again. A restarted server asks that of every agent at once.
    pub fn before_listing(&mut self) -> Duration {
        self.pause(None).max(self.longest.mul_f32(rand::random_range(0.0..0.2)))
    }
}

/// For how many seconds to ask for a watch.
pub(super) fn watch_seconds(pinged: bool, watch_timeout: Duration) -> u64 {
    match pinged {
        true => LONG_WATCH.mul_f32(rand::random_range(1.0..2.0)).as_secs(),
        // Only a watch that the server ends before our deadline tells a quiet cluster from a dead path.
        false => watch_timeout.mul_f32(rand::random_range(0.6..0.8)).as_secs().max(1),
    }
}
