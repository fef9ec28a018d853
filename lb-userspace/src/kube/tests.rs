//! What a watch asks of a server that is in trouble, and when. The server is a script, and the clock is paused.

use std::{convert::Infallible, time::Duration};

use http::{Request, Response, header::RETRY_AFTER};
use kube::{Client, client::Body};
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::{
    sync::{mpsc, oneshot},
    time::Instant,
};

use super::*;

const TIMEOUT: Duration = Duration::from_secs(30);

struct Server {
    requests: mpsc::UnboundedReceiver<(String, oneshot::Sender<Response<Body>>)>,
    watch: Watch<IgnoredAny>,
}

impl Server {
    fn watched_for(resource: Resource) -> Self {
        let (sender, requests) = mpsc::unbounded_channel();
        let service = tower::service_fn(move |request: Request<Body>| {
            let (reply, answer) = oneshot::channel();
            sender.send((request.uri().to_string(), reply)).unwrap();
            async { Ok::<_, Infallible>(answer.await.unwrap()) }
        });
        Self { requests, watch: Watch::start(&Client::new(service, "default"), resource, TIMEOUT, &Health::default()) }
    }

    /// Answers the next request, which must hold `expected`. Returns how long it took to come.
    async fn answer(&mut self, expected: &str, response: Response<Body>) -> Duration {
        let since = Instant::now();
        let (uri, reply) = self.requests.recv().await.unwrap();
        assert!(format!("{uri}$").contains(expected), "{uri} lacks {expected}");
        reply.send(response).unwrap();
        since.elapsed()
    }

    /// The changes up to the end of the next listing.
    async fn listing(&mut self) -> String {
        let mut words = Vec::new();
        loop {
            for change in self.watch.next().await {
                match change {
                    Change::Put(key, _) => words.push(format!("+{key}")),
                    Change::Delete(key) => words.push(format!("-{key}")),
                    Change::Listed => return words.join(" "),
                }
            }
        }
    }
}

fn ok(body: Value) -> Response<Body> {
    Response::new(format!("{body}\n").into_bytes().into())
}

fn page(name: &str, next: &str) -> Response<Body> {
    ok(json!({"metadata": {"resourceVersion": "7", "continue": next}, "items": [{"metadata": {"name": name}}]}))
}

fn event(kind: &str, version: &str) -> Response<Body> {
    ok(json!({"type": kind, "object": {"metadata": {"name": "a", "resourceVersion": version}}}))
}

fn gone() -> Response<Body> {
    ok(json!({"type": "ERROR", "object": {"code": 410}}))
}

fn refusal(code: u16) -> Response<Body> {
    Response::builder().status(code).body(Body::empty()).unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_throttled_page_is_asked_for_again_after_retry_after() {
    let mut server = Server::watched_for(Resource::new("/things"));
    server.answer("?limit=500$", page("a", "2")).await;
    server.answer("continue=2$", page("b", "3")).await;
    let mut throttled = refusal(429);
    throttled.headers_mut().insert(RETRY_AFTER, 30.into());
    server.answer("continue=3$", throttled).await;
    let waited = server.answer("continue=3$", page("c", "")).await;
    assert!((30..=36).contains(&waited.as_secs()), "{waited:?}");
    assert_eq!(server.listing().await, "+a +b +c");
}

#[tokio::test(start_paused = true)]
async fn an_expired_page_starts_the_listing_again() {
    let mut server = Server::watched_for(Resource::new("/things"));
    server.answer("?limit=500$", page("a", "2")).await;
    server.answer("continue=2$", refusal(410)).await;
    server.answer("?limit=500$", page("b", "")).await;
    assert_eq!(server.listing().await, "+a +b -a");
}

#[tokio::test(start_paused = true)]
async fn lost_history_is_listed_from_the_cache_at_a_random_time_and_never_older() {
    let mut waits = Vec::new();
    for _ in 0..200 {
        let mut server = Server::watched_for(Resource::new("/things"));
        server.answer("?limit=500$", page("a", "")).await;
        server.answer("resourceVersion=7&", event("BOOKMARK", "9")).await;
        server.answer("resourceVersion=9&", gone()).await;
        waits.push(server.answer("?resourceVersion=9&resourceVersionMatch=NotOlderThan$", page("b", "")).await);
        assert_eq!([server.listing().await, server.listing().await], ["+a", "+b -a"]);
    }
    for second in 0..6 {
        let share = waits.iter().filter(|wait| wait.as_secs() == second).count();
        assert!((1..100).contains(&share), "{share} of 200 listed in second {second}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_that_never_had_our_version_is_listed_afresh() {
    let mut server = Server::watched_for(Resource::new("/things"));
    server.answer("?limit=500$", page("a", "")).await;
    server.answer("watch=true", gone()).await;
    server.answer("NotOlderThan", refusal(504)).await;
    server.answer("?limit=500$", page("b", "")).await;
    assert_eq!([server.listing().await, server.listing().await], ["+a", "+b -a"]);
}

#[tokio::test(start_paused = true)]
async fn a_failing_server_is_asked_ever_less_often() {
    let mut server = Server::watched_for(Resource::new("/things"));
    let mut waits = Vec::new();
    for _ in 0..20 {
        waits.push(server.answer("?limit=500$", refusal(500)).await);
    }
    assert!(waits[1] <= Duration::from_millis(101), "{waits:?}");
    assert!(waits[10..].iter().all(|wait| (15..=30).contains(&wait.as_secs())), "{waits:?}");
}

#[tokio::test(start_paused = true)]
async fn an_absent_resource_is_awaited_by_its_definition() {
    let definition = "metadata.name%3Dthings.example.com";
    let mut server = Server::watched_for(Resource::new("/apis/example.com/v1/things").optional());
    server.answer("/things?", refusal(404)).await;
    assert_eq!(server.listing().await, "");
    let listed = |items: Value| ok(json!({"metadata": {"resourceVersion": "3"}, "items": items}));
    for watch in [event("BOOKMARK", "3"), gone()] {
        server.answer(definition, listed(json!([]))).await;
        server.answer("resourceVersion=3&", watch).await;
    }
    // A watch that fails could have missed it.
    server.answer("/things?", refusal(404)).await;
    server.answer(definition, listed(json!([]))).await;
    server.answer(definition, event("ADDED", "4")).await;
    server.answer("/things?", refusal(404)).await;
    server.answer("/things?", page("a", "")).await;
    assert_eq!(server.listing().await, "+a");

    // Later its version is no longer served. The definition that was seen before is no news.
    tokio::time::sleep(Duration::from_secs(20)).await;
    server.answer("/things?watch", refusal(404)).await;
    assert_eq!(server.listing().await, "-a");
    server.answer(definition, listed(json!([{"metadata": {"resourceVersion": "4"}}]))).await;

    // Without the right to watch definitions, it polls.
    server.answer(definition, refusal(403)).await;
    for _ in 0..2 {
        assert!(server.answer("/things?", refusal(404)).await >= Duration::from_secs(7));
    }
}
