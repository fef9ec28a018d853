//! Making the key that agents authenticate membership messages with, so that an install needs none.

use http::Method;
use k8s_openapi::ByteString;
use kube::Client;
use serde::de::IgnoredAny;
use serde_json::json;
use tracing::{info, warn};

use super::{Context, api::send};
use crate::{
    kube::{Mirror, Resource},
    pools::MEMBERSHIP_SECRET,
};

pub struct MembershipSecret {
    pub mirror: Mirror<IgnoredAny>,
    client: Client,
}

fn collection(client: &Client) -> String {
    format!("/api/v1/namespaces/{}/secrets", client.default_namespace())
}

impl MembershipSecret {
    pub fn start(context: &Context) -> Self {
        let secret = Resource::new(collection(&context.client)).fields(format!("metadata.name={MEMBERSHIP_SECRET}"));
        Self { mirror: context.mirror(secret.metadata_only()), client: context.client.clone() }
    }

    /// Returns false to be called again soon.
    pub async fn ensure(&self) -> bool {
        if !self.mirror.listed || !self.mirror.objects.is_empty() {
            return true;
        }
        let key = ByteString(rand::random::<[u8; 32]>().to_vec());
        let secret = json!({"metadata": {"name": MEMBERSHIP_SECRET}, "data": {"key": key}});
        let outcome = send(&self.client, Method::POST, &collection(&self.client), &secret).await;
        match &outcome {
            Ok(Some(_)) => info!("made the Secret {MEMBERSHIP_SECRET}"),
            Ok(None) => {}
            Err(error) => warn!("cannot make the Secret {MEMBERSHIP_SECRET}, which L2 failover needs: {error}"),
        }
        outcome.is_ok()
    }
}
