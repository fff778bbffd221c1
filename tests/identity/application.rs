//! An application that says whose a key is.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};
use serde_json::{Value, json};

use super::common::Origin;

#[derive(Default)]
struct State {
    owners: HashMap<String, Value>,
    asked: Vec<String>,
    is_broken: bool,
    is_held: bool,
}

pub struct Application {
    origin: Origin,
    state: Arc<(Mutex<State>, Condvar)>,
}

impl Application {
    pub fn start() -> Self {
        let state = Arc::<(Mutex<State>, Condvar)>::default();
        let shared = state.clone();
        let origin = Origin::scripted(move |mut wire, _| {
            while let Ok(question) = wire.read() {
                assert_eq!(question.line, "POST /internal/whose-key HTTP/1.1");
                assert_eq!(question.header("content-type"), Some("application/json"));
                let key = question.json()["key"].as_str().unwrap().to_owned();
                let (state, released) = &*shared;
                let mut state = state.lock();
                let (status, body) = match state.owners.get(&key) {
                    _ if question.header("authorization") != Some("Bearer s3cret") => ("401", String::new()),
                    _ if state.is_broken => ("500", String::new()),
                    Some(owner) => ("200", owner.to_string()),
                    None => ("404", String::new()),
                };
                state.asked.push(key);
                released.wait_while(&mut state, |state| state.is_held);
                drop(state);
                wire.reply(status, &[], body.as_bytes());
            }
        });
        Self { origin, state }
    }

    /// The `[accounts]` section, to which more lines can be added.
    pub fn section(&self) -> String {
        format!(
            "[accounts]\nlookup_url = 'http://{}/internal/whose-key'\nlookup_secret = 's3cret'",
            self.origin.address
        )
    }

    pub fn set(&self, key: &str, account: &str, plan: &str) {
        self.state.0.lock().owners.insert(key.into(), json!({ "account": account, "plan": plan }));
    }

    pub fn revoke(&self, key: &str) {
        self.state.0.lock().owners.remove(key);
    }

    pub fn questions(&self) -> usize {
        self.state.0.lock().asked.len()
    }

    pub fn was_asked(&self, key: &str) -> bool {
        self.state.0.lock().asked.iter().any(|asked| asked == key)
    }

    pub fn set_broken(&self, is_broken: bool) {
        self.state.0.lock().is_broken = is_broken;
    }

    /// While held, it works out its answers and does not send them.
    pub fn set_held(&self, is_held: bool) {
        self.state.0.lock().is_held = is_held;
        self.state.1.notify_all();
    }
}
