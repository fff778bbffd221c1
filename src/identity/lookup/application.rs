//! One question to the application, and the reading of its answer.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use serde_json::{Value, json};

use crate::identity::answer::Owner;
use crate::identity::http_client::{Connection, HttpClient, HttpError};

/// A framework's page for a 404 can be long.
const LARGEST_BODY: usize = 1 << 20;
const LONGEST_NAME: usize = 256;
/// Below the 2 s after which gunicorn, the quickest of the usual servers, closes an idle connection.
const IDLE_LASTS: Duration = Duration::from_secs(1);

pub(super) struct Application {
    pub client: HttpClient,
    authorization: Option<HeaderValue>,
    /// The most recently used is last.
    idle: RefCell<Vec<(Connection, Instant)>>,
}

impl Application {
    pub fn new(client: HttpClient, authorization: Option<HeaderValue>) -> Self {
        Self { client, authorization, idle: RefCell::default() }
    }

    /// `None` if the application does not know the key. No error quotes the key or the answer.
    pub async fn whose(&self, key: &str) -> Result<Option<Owner>, HttpError> {
        let idle = self.idle.borrow_mut().pop();
        // The server may have closed a kept connection, and a question can safely be repeated.
        if let Some((connection, _)) = idle
            && let Ok(response) = self.exchange(connection, key).await
        {
            return read(&response);
        }
        read(&self.exchange(self.client.connect().await?, key).await?)
    }

    pub fn close_idle(&self) {
        self.idle.borrow_mut().retain(|(_, since)| since.elapsed() < IDLE_LASTS);
    }

    async fn exchange(&self, mut connection: Connection, key: &str) -> Result<Response<Bytes>, HttpError> {
        let response = connection.exchange(self.question(key)?, LARGEST_BODY).await?;
        self.idle.borrow_mut().push((connection, Instant::now()));
        Ok(response)
    }

    fn question(&self, key: &str) -> http::Result<Request<Bytes>> {
        let mut request = (self.client.request(Method::POST))
            .header(header::CONTENT_TYPE, "application/json")
            .header(header::ACCEPT, "application/json");
        if let Some(authorization) = &self.authorization {
            request = request.header(header::AUTHORIZATION, authorization);
        }
        request.body(json!({ "key": key }).to_string().into())
    }
}

fn read(response: &Response<Bytes>) -> Result<Option<Owner>, HttpError> {
    match response.status() {
        StatusCode::OK => {}
        StatusCode::NOT_FOUND => return Ok(None),
        status => return Err(format!("it answered {status}, and not 200 or 404").into()),
    }
    let answer: Value = serde_json::from_slice(response.body()).map_err(|_| "its answer is not JSON")?;
    let account = name(&answer, "account")?.ok_or("its answer has no `account`")?;
    Ok(Some(Owner { account, plan: name(&answer, "plan")? }))
}

/// Databases often name an account by a number.
fn name(answer: &Value, field: &str) -> Result<Option<Box<str>>, String> {
    match &answer[field] {
        Value::Null => Ok(None),
        Value::String(text) if text.len() <= LONGEST_NAME => Ok((!text.is_empty()).then(|| text.as_str().into())),
        Value::Number(number) if !number.is_f64() => Ok(Some(number.to_string().into())),
        _ => Err(format!("`{field}` in its answer is neither a whole number nor text of up to {LONGEST_NAME} bytes")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answer(status: u16, body: &str) -> Result<Option<Owner>, HttpError> {
        read(&Response::builder().status(status).body(body.to_owned().into()).unwrap())
    }

    #[test]
    fn only_200_with_an_account_and_404_are_answers() {
        let owner =
            |account: &str, plan: Option<&str>| Some(Owner { account: account.into(), plan: plan.map(Into::into) });
        assert_eq!(answer(200, r#"{"account":"Ünï","plan":"pro","more":[]}"#).unwrap(), owner("Ünï", Some("pro")));
        assert_eq!(answer(200, r#"{"account":18446744073709551615}"#).unwrap(), owner("18446744073709551615", None));
        assert_eq!(answer(200, r#"{"account":"a","plan":""}"#).unwrap(), owner("a", None));
        assert_eq!(answer(404, "<html>").unwrap(), None);
        let long = json!({ "account": "a".repeat(257) }).to_string();
        let deep = "[".repeat(100_000);
        let bad = ["", "null", "[]", "{}", r#"{"account":""}"#, r#"{"account":1e30}"#, r#"{"account":"a","plan":[]}"#];
        for body in bad.into_iter().chain([&*long, &*deep]) {
            assert!(answer(200, body).is_err(), "{body}");
        }
        for status in [204, 302, 401, 403, 429, 500] {
            assert!(answer(status, r#"{"account":"a"}"#).is_err(), "{status}");
        }
    }
}
