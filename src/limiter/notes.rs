//! Notes on whichever store is in use, so that replicas share them. `local/notes.rs` has the contracts.

use super::local::{Local, Note, Topic};
use super::{Limiter, StoreError};
use crate::zset::Millis;

impl Limiter {
    pub(super) async fn notes(&self, topic: Topic, time: Millis) -> Result<Vec<Note>, StoreError> {
        #[cfg(feature = "store")]
        if let Some(shared) = &self.shared {
            let range = [format!("({time}").into_bytes(), b"+inf".into(), b"withscores".into()];
            let notes: Vec<(String, f64)> =
                read(shared.forward(&["zrangebyscore"], &topic.key(), &range, false).await?)?;
            return Ok(notes.into_iter().map(|(text, ends)| Note { text, ends: ends as Millis }).collect());
        }
        self.off_thread(move |local| local.notes(&topic, time)).await
    }

    pub(super) async fn add_note(&self, topic: Topic, note: Note, drop_through: Millis) -> Result<bool, StoreError> {
        #[cfg(feature = "store")]
        if let Some(shared) = &self.shared {
            let key = topic.key();
            let number = |number: Millis| number.to_string().into_bytes();
            let lasts = note.ends.saturating_sub(self.local.keyspace().clock().now()).max(1);
            let addition = [b"nx".into(), number(note.ends), note.text.into()];
            shared.forward(&["zremrangebyscore"], &key, &[b"-inf".into(), number(drop_through)], false).await?;
            let is_new = read(shared.forward(&["zadd"], &key, &addition, false).await?)?;
            shared.forward(&["pexpire"], &key, &[number(lasts)], false).await?;
            return Ok(is_new);
        }
        self.off_thread(move |local| local.add_note(&topic, &note, drop_through)).await
    }

    async fn off_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Local) -> T + Send + 'static,
    ) -> Result<T, StoreError> {
        let local = self.local.clone();
        tokio::task::spawn_blocking(move || work(&local)).await.map_err(|error| StoreError::Failed(error.to_string()))
    }
}

#[cfg(feature = "store")]
fn read<T: redis::FromRedisValue>(value: redis::Value) -> Result<T, StoreError> {
    redis::from_redis_value(value).map_err(|error| StoreError::Failed(error.to_string()))
}
