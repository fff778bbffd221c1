//! A caller's own quotas, for the page at `usage_path`.

use bytes::Bytes;
use http::Response;
use tokio::sync::Semaphore;

use super::{Request, Snapshot};
use crate::http::refusal::Refusal;
use crate::http::usage;
use crate::policy::Body;

/// The page has no limit, so this bounds what a flood of it asks of a shared store.
static READERS: Semaphore = Semaphore::const_new(8);

impl Snapshot {
    pub(super) fn is_usage_page(&self, request: Request<'_>) -> bool {
        self.config.settings.usage_path.as_ref().is_some_and(|path| path.as_str() == request.uri.path())
    }

    pub(super) async fn usage_page(&self, request: Request<'_>) -> Result<Response<Bytes>, Refusal<'_>> {
        if let Some(response) = usage::unless_read(request.method, request.headers) {
            return Ok(response);
        }
        let quotas = self.asking(request, Body::Whole(b""), |request| self.rules.policies.quotas(request));
        let quotas = quotas.await.map_err(Refusal::ByPolicy)?;
        let _turn = READERS.acquire().await;
        let mut statuses = Vec::new();
        for charge in &quotas.charges {
            let status = self.limiter.status_of(charge).await;
            statuses.push(status.map_err(|_| Refusal::Unavailable("the rate limiter cannot reach its store"))?);
        }
        Ok(usage::page(&quotas, &statuses))
    }
}
