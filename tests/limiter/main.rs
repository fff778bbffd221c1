//! The limiter on a virtual clock. Whatever both stores must do runs on both.
#![allow(clippy::unwrap_used)]

/// Makes two tests of `async fn name(store: Store)`.
macro_rules! on_both_stores {
    ($($name:ident),* $(,)?) => {
        mod embedded {$(
            #[tokio::test]
            async fn $name() {
                super::$name(&crate::bench::Store::Embedded).await;
            }
        )*}

        mod shared {$(
            #[tokio::test]
            #[ignore = "needs redis-server"]
            async fn $name() {
                super::$name(&crate::bench::Store::shared()).await;
            }
        )*}
    };
}

mod adjusting;
mod arithmetic;
mod bench;
mod calendar;
#[path = "../common/mod.rs"]
mod common;
mod eviction;
mod large;
mod memory;
mod model;
mod properties;
mod waiting;
