//! The ports' open connections, which must not use up the agent's descriptors.

use std::{
    collections::VecDeque,
    net::IpAddr,
    sync::{Arc, Mutex},
};

use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::Semaphore,
    task::{self, JoinHandle},
};

use super::{Shared, Site, http, lock};

/// A client is answered at once, so only idle ones come near this.
const MOST_IN_A_POOL: usize = 1024;
const PERMITS: u32 = 1 << 20;

pub(super) struct Clients {
    shared: Arc<Shared>,
    /// Those of the health port, of the metrics port, and of all Services' ports, each oldest first.
    pools: [Mutex<VecDeque<JoinHandle<()>>>; 3],
    pool_size: usize,
    /// One permit for each connection, so that all can be waited for.
    open: Arc<Semaphore>,
}

impl Clients {
    pub fn new(shared: Arc<Shared>, pool_size: usize) -> Self {
        let open = Arc::new(Semaphore::new(PERMITS as usize));
        Self { shared, pools: <_>::default(), pool_size: pool_size.clamp(1, MOST_IN_A_POOL), open }
    }

    /// In a full pool the oldest connection makes room, so idle clients cannot shut probes out.
    pub async fn answer(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        site: Site,
        local: IpAddr,
    ) {
        let pool = match site {
            Site::Health => &self.pools[0],
            Site::Metrics => &self.pools[1],
            Site::Service(_) => &self.pools[2],
        };
        let (shared, permit) = (self.shared.clone(), self.open.clone().try_acquire_owned());
        {
            let mut pool = lock(pool);
            pool.retain(|task| !task.is_finished());
            if pool.len() >= self.pool_size {
                pool.pop_front().iter().for_each(JoinHandle::abort);
            }
            pool.push_back(tokio::spawn(async move {
                http::answer(stream, site, local, shared).await;
                drop(permit);
            }));
        }
        // The oldest closes only once its task has run.
        task::yield_now().await;
    }

    pub async fn gone(&self) {
        drop(self.open.acquire_many(PERMITS).await);
    }
}
